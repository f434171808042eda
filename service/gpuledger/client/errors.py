"""The two ways in which a call fails."""

from http import HTTPStatus

import msgspec

from gpuledger.core.protocol import Problem


class CallFailed(Exception):
    pass


class Unreachable(CallFailed):
    """No answer came, so what was asked may or may not have happened."""


class Refused(CallFailed):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem
        self.status = problem.status

    @classmethod
    def parse(cls, status: int, body: bytes) -> "Refused":
        try:
            return cls(msgspec.json.decode(body, type=Problem))
        except (msgspec.DecodeError, UnicodeError):  # a proxy's error page, or another program's
            detail = f"the answer was HTTP {status}, and not from gpuledger; check the URL"
            return cls(Problem.of(HTTPStatus.BAD_GATEWAY, "not-gpuledger", detail))
