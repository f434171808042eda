"""The kinds of value that callers send, with their limits (docs/reference/limits.md lists them)."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
WHOLE = 1000  # shares and resources are counted in thousandths, so that sums are exact
MAX_GPUS_PER_NODE = 256
MAX_DURATION_SECONDS = 366 * 24 * 3600
MAX_CLAIMS_PER_OWNER = 50_000
MAX_WAITING_PER_OWNER = 20_000
MAX_WAITING = 50_000
MAX_GANG = 512
MAX_POSITION = 2**63 - 1

# Each pattern ends in (?!\n) because Python's $ also matches before a final newline.
_TEXT = r"^[^\x00-\x1f\x7f-\x9f]*$(?!\n)"
_NODE = r"^[A-Za-z0-9][A-Za-z0-9._-]*$(?!\n)"
_UUID = r"^[A-Za-z0-9][A-Za-z0-9._:/-]*$(?!\n)"
_HOST = r"^[A-Za-z0-9:][A-Za-z0-9._:-]*$(?!\n)"
_CLAIM = r"^[0-9a-f]{16}$(?!\n)"
_HASH = r"^[0-9a-f]{64}$(?!\n)"

PATTERNS_IN_WORDS = {
    _TEXT: "text without NUL or other control characters",
    _NODE: "a node name: letters, digits, '.', '_' and '-'",
    _UUID: "a GPU UUID: letters, digits, '.', '_', ':', '/' and '-'",
    _HOST: "a host's name or address",
    _CLAIM: "a claim id: 16 hexadecimal digits",
    _HASH: "a hash: 64 hexadecimal digits",
}

Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=_TEXT)]
Note = Annotated[str, Meta(max_length=1000, pattern=_TEXT)]
NodeName = Annotated[str, Meta(max_length=200, pattern=_NODE)]
Uuid = Annotated[str, Meta(max_length=128, pattern=_UUID)]
ClaimId = Annotated[str, Meta(pattern=_CLAIM)]
Hash = Annotated[str, Meta(pattern=_HASH)]
Position = Annotated[int, Meta(ge=0, le=MAX_POSITION)]
Number = Annotated[int, Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_DURATION_SECONDS)]
Share = Annotated[float, Meta(ge=0.001, le=1)]
Priority = Annotated[int, Meta(ge=-(10**6), le=10**6)]
Mebibytes = Annotated[int, Meta(ge=1, lt=2**31)]
Moment = Annotated[datetime, Meta(tz=True)]
ExitStatus = Annotated[int, Meta(ge=0, le=255)]
SignalNumber = Annotated[int, Meta(ge=1, le=127)]
Host = Annotated[str, Meta(min_length=1, max_length=253, pattern=_HOST)]

Role = Literal["admin", "user", "auditor", "agent"]
Enforcement = Literal["cgroup-v2", "cgroup-v1", "none"]
ClaimState = Literal["queued", "reserved", "assigned", "releasing", "released"]
GpuState = Literal["free", "reserved", "assigned", "releasing", "withheld"]
Scheduler = Literal["slurm", "kubernetes"]
# Released clients read a field named `scheduler` as this closed set. `run_by` names any scheduler.
FirstScheduler = Literal["slurm"]
Limited = Literal["cpus", "mem"]
IncidentKind = Literal["stuck", "drift", "overrun", "limit"]
AgentReason = Literal["exited", "not_started", "reboot", "lost"]
CancelReason = Literal["cancelled", "abandoned", "never_fits"]
StopReason = Literal["requested", "expired", "forced", "preempted", "idle"]
ReleaseReason = Literal[StopReason, AgentReason, CancelReason]


def if_first(scheduler: Scheduler | None) -> FirstScheduler | None:
    """The value for a field named `scheduler`: None for one that released clients do not know."""
    return "slurm" if scheduler == "slurm" else None


def thousandths(amount: float) -> int:
    return round(amount * WHOLE)


def from_thousandths(milli: int) -> int | float:
    return milli / WHOLE if milli % WHOLE else milli // WHOLE


def explain(error: Exception) -> str:
    """A validation error's message, with our patterns put into words."""
    message = str(error)
    for pattern, words in PATTERNS_IN_WORDS.items():
        message = message.replace(f"`str` matching regex {pattern!r}", words)
    return message
