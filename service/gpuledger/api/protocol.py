"""The few things about HTTP that the service, the agent and their clients must agree on."""

from http import HTTPStatus

from msgspec import Struct

from gpuledger.api import errors

MAX_BODY_BYTES = 2**20
MAX_URL_BYTES = 2**15  # every filter at its longest, percent-encoded
MAX_HEAD_BYTES = 2**16  # the URL and the headers together
MAX_NESTING = 32  # of a body's arrays and objects
MAX_CONTAINERS = 50_000  # arrays and objects in a body
MAX_WAIT_SECONDS = 300
POLL_REPLY_SECONDS = 7  # how long past its `wait` an agent waits for the reply to a poll
MAX_PAGE = 10_000
PROBLEM_MEDIA_TYPE = "application/problem+json"

LOGIN_PATH, LOGIN_POLL_PATH = "/sign-in/device", "/sign-in/device/poll"

CLOCK_HEADER = "GPULedger-Clock"  # the sender's wall clock, in seconds since 1970
KEY_HEADER = "Idempotency-Key"
NODE_HEADER = "GPULedger-Node"  # act as this node's agent, and no more
USER_HEADER = "GPULedger-User"  # act as this login on that node; percent-encoded

_REFUSALS: dict[type[errors.Refusal], tuple[int, str]] = {
    errors.Malformed: (400, "malformed"),
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not-found"),
    errors.NotLive: (404, "not-found"),
    errors.Conflict: (409, "conflict"),
    errors.NoRoom: (409, "no-room"),
    errors.OverQuota: (409, "over-quota"),
    errors.NodeTaken: (409, "node-taken"),
    errors.TooLarge: (413, "too-large"),
    errors.Invalid: (422, "invalid"),
    errors.Impossible: (422, "never-fits"),
    errors.TooMany: (429, "too-many"),
    errors.Busy: (429, "busy"),
    errors.ProviderFailed: (502, "provider-failed"),
}


class Problem(Struct, frozen=True):
    """An error, in the form of RFC 9457. `code` names the cause more exactly than `type`."""

    type: str
    title: str
    status: int
    detail: str
    code: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(":")[2]

    @classmethod
    def of(cls, status: int, kind: str, detail: str, code: str | None = None) -> "Problem":
        # Details quote what the caller sent, which may be long, and need not even be Unicode.
        safe = detail[:2000].encode(errors="backslashreplace").decode()
        urn, title = f"urn:gpuledger:problem:{kind}", HTTPStatus(status).phrase
        return cls(urn, title, status, safe, code or kind.replace("-", "_"))

    @classmethod
    def of_refusal(cls, refusal: errors.Refusal) -> "Problem":
        return cls.of(*_REFUSALS[type(refusal)], str(refusal), refusal.code)
