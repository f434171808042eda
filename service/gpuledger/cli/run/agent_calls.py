"""The calls that `run` makes to the agent, without the slow imports of the usual client."""

import os

from gpuledger.api.agent_paths import SYSTEM_SOCKET
from gpuledger.cli.run.lean import dumps, loads, socket

START_SECONDS = 30

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Failed(Exception):
    """`run` cannot go on. The message is written for the user."""


class NoAnswer(Failed):
    """The agent could not be reached, or did not reply."""


def find_agent() -> str:
    """Like `paths.agent_socket`, but the usual cases need no further import."""
    if chosen := os.environ.get("GPULEDGER_SOCKET"):
        return chosen
    probe = socket.socket(socket.AF_UNIX)
    error = probe.connect_ex(SYSTEM_SOCKET)
    probe.close()
    if not error:
        return SYSTEM_SOCKET
    from gpuledger.client import connect, paths

    if found := paths.agent_socket():
        return found
    raise NoAnswer(connect.NO_AGENT)


class Request:
    """It is sent at once: a POST, or a GET if `body` is None. Its reply can be read later."""

    def __init__(
        self, agent: str, path: str, body: bytes | None, seconds: float = START_SECONDS
    ) -> None:
        self._agent, self._socket = agent, socket.socket(socket.AF_UNIX)
        self._response: bytes | None = None
        method, body = "GET" if body is None else "POST", body or b""
        # With HTTP/1.0, the reply simply runs to the end of the file.
        head = f"{method} {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        try:
            self._socket.settimeout(seconds)
            self._socket.connect(agent)
            self._socket.sendall(head.encode() + body)
        except OSError as error:
            self._socket.close()
            raise self._no_answer(error) from None

    def status(self) -> int:
        try:
            if self._response is None:
                self._response = b"".join(iter(lambda: self._socket.recv(2**16), b""))
            return int(self._response[9:12])
        except (OSError, ValueError) as error:
            raise self._no_answer(error) from None
        finally:
            self._socket.close()

    def reply(self) -> "Any":
        status, body = self.status(), (self._response or b"").partition(b"\r\n\r\n")[2]
        try:
            answer = loads(body)
        except ValueError as error:
            raise self._no_answer(error) from None
        if status >= 300:
            from gpuledger.cli.output.advice import with_advice
            from gpuledger.client.errors import Refused

            raise Failed(with_advice(Refused.parse(status, body)))
        return answer

    def _no_answer(self, error: Exception) -> NoAnswer:
        from gpuledger.client.endpoint import Endpoint

        cause = error if isinstance(error, OSError) else EOFError("it gave no answer")
        return NoAnswer(str(Endpoint(socket=self._agent).unreachable(cause)))


def call(agent: str, path: str, body: object, seconds: float = START_SECONDS) -> "Any":
    """POST `body` as JSON, or GET if it is None."""
    return Request(agent, path, None if body is None else dumps(body), seconds).reply()
