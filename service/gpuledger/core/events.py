"""What the log records. These shapes are a stored format: see docs/log.md before changing one.

Events carry outcomes, such as which GPUs were picked, so replay never runs a policy.
"""

from datetime import datetime
from typing import ClassVar

from msgspec import Struct

from gpuledger.core.fields import WHOLE, Enforcement, ReleaseReason, Role
from gpuledger.core.records import Gpu

FORMAT_VERSION = 1


class Fact(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `data` of an event."""

    type: ClassVar[str]
    via: str | None = None  # the token that vouched for the actor
    occurred_at: datetime | None = None  # set when the fact is reported late


class Event(Struct, frozen=True):
    v: int
    position: int
    time: datetime
    type: str
    actor: str
    data: Fact

    @property
    def occurred_at(self) -> datetime:
        return self.data.occurred_at or self.time


class LeaderStarted(Fact, frozen=True):
    type = "leader.started"
    version: str


class LogBroken(Fact, frozen=True):
    type = "log.broken"
    witness: str
    position: int
    hash: str
    written_at: datetime | None = None  # the time of the event that is gone


class ClockMarked(Fact, frozen=True):
    """Gives "now" a position, so that a report on open claims can be made again exactly."""

    type = "clock.marked"


class NodeFact(Fact, frozen=True):
    node: str


class NodeRegistered(NodeFact, frozen=True):
    """A node's whole inventory, and how its GPUs differ from the one before."""

    type = "node.registered"
    gpus: tuple[Gpu, ...]
    resources_milli: dict[str, int]
    attributes: dict[str, str | int | float]
    driver: str | None = None
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


class NodeConnected(NodeFact, frozen=True):
    type = "node.connected"
    enforcement: Enforcement | None


class NodeSilent(NodeFact, frozen=True):
    type = "node.silent"


class NodeReturned(NodeFact, frozen=True):
    type = "node.returned"


class GpuDuplicated(NodeFact, frozen=True):
    type = "gpu.duplicated"
    gpu: str
    also_on: tuple[str, ...]


class HoldPlaced(NodeFact, frozen=True):
    type = "hold.placed"
    claim: str
    gpus: tuple[str, ...]
    supervisor: str | None
    reason: str
    forced: bool


class HoldLifted(NodeFact, frozen=True):
    type = "hold.lifted"
    claim: str
    gpus: tuple[str, ...]
    reason: str


class ClaimFact(Fact, frozen=True):
    claim: str


class ClaimReserved(ClaimFact, frozen=True):
    type = "claim.reserved"
    task: str
    owner: str
    node: str
    gpus: tuple[Gpu, ...]
    expires_at: datetime | None
    deadline: datetime | None = None
    worker: str | None = None
    project: str | None = None
    share_milli: int = WHOLE
    transient: bool = False
    key: str | None = None
    fingerprint: str | None = None
    recovered: bool = False  # the log had lost it, and its agent reported it running


class ClaimAssigned(ClaimFact, frozen=True):
    type = "claim.assigned"
    enforcement: Enforcement
    expires_at: datetime | None
    supervisor: str | None = None
    program: str | None = None


class ClaimExtended(ClaimFact, frozen=True):
    type = "claim.extended"
    expires_at: datetime


class ClaimRenumbered(ClaimFact, frozen=True):
    type = "claim.renumbered"
    gpus: tuple[Gpu, ...]


class ClaimCommandEnded(ClaimFact, frozen=True):
    type = "claim.command_ended"
    program: str
    exit_status: int


class ClaimReleasing(ClaimFact, frozen=True):
    type = "claim.releasing"
    reason: ReleaseReason
    note: str | None = None


class ClaimReleased(ClaimFact, frozen=True):
    type = "claim.released"
    reason: ReleaseReason
    note: str | None = None
    exit_status: int | None = None


class TokenIssued(Fact, frozen=True):
    type = "token.issued"
    name: str
    role: Role
    secret_hash: str
    node: str | None = None
    expires_at: datetime | None = None


class TokenRevoked(Fact, frozen=True):
    type = "token.revoked"
    name: str


FACTS: tuple[type[Fact], ...] = (
    LeaderStarted,
    LogBroken,
    ClockMarked,
    NodeRegistered,
    NodeConnected,
    NodeSilent,
    NodeReturned,
    GpuDuplicated,
    HoldPlaced,
    HoldLifted,
    ClaimReserved,
    ClaimAssigned,
    ClaimExtended,
    ClaimRenumbered,
    ClaimCommandEnded,
    ClaimReleasing,
    ClaimReleased,
    TokenIssued,
    TokenRevoked,
)
