"""The inputs of `decide`. A command brings whatever a pure core cannot make up, such as ids."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from gpuledger.api.requests.admin import (
    AcknowledgeRequest,
    CordonRequest,
    LiftRequest,
    MembersRequest,
    QuotaRequest,
    SetClockRequest,
    TokenRequest,
)
from gpuledger.api.requests.billing import AdjustmentRequest, PriceRequest, WaiverRequest
from gpuledger.api.requests.claims import (
    AssignRequest,
    ClaimRequest,
    ExtendRequest,
    ReleaseRequest,
    ReleaseTaskRequest,
)
from gpuledger.api.requests.jobs import CancelRequest, JobRequest
from gpuledger.api.requests.joining import InvitationRequest
from gpuledger.api.requests.reports import (
    Checkpoint,
    CommandReport,
    ContainerReport,
    IncidentReport,
    Inventory,
    ObservedJob,
    Outside,
    RendezvousReport,
    Report,
    RunningClaim,
    Silence,
    UnreadableClaim,
)
from gpuledger.core.model.access import Caller
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.job import Dependency, JobSpec, Tally
from gpuledger.core.model.money import Statement
from gpuledger.core.model.quota import Account, ProjectRule
from gpuledger.core.model.session import Grant, SessionKind
from gpuledger.core.scheduler.attempt import Proposal


class Command(Struct, frozen=True):
    caller: Caller


class Reserve(Command, frozen=True):
    claim: str
    request: ClaimRequest
    key: str | None = None
    most_steps: int | None = None  # a search that needs more raises Unfinished
    proposal: Proposal | None = None  # from `reserve.search`, which can pause


class Assign(Command, frozen=True):
    claim: str
    request: AssignRequest = AssignRequest()


class Extend(Command, frozen=True):
    claim: str
    request: ExtendRequest


class Release(Command, frozen=True):
    claim: str
    request: ReleaseRequest = ReleaseRequest()


class ReleaseTask(Command, frozen=True):
    claims: list[str]  # all of a task's, or the next few of a large one
    request: ReleaseTaskRequest = ReleaseTaskRequest()


class LiftHold(Command, frozen=True):
    claim: str
    request: LiftRequest


class EndCommand(Command, frozen=True):
    claim: str
    request: CommandReport


class NoteContainer(Command, frozen=True):
    claim: str
    request: ContainerReport


class NoteIncident(Command, frozen=True):
    claim: str
    request: IncidentReport


class NoteRendezvous(Command, frozen=True):
    claim: str
    request: RendezvousReport


class Submit(Command, frozen=True):
    request: JobRequest
    after: Dependency | None = None  # None too if that job has succeeded already


class Cancel(Command, frozen=True):
    job: str  # a live one
    request: CancelRequest = CancelRequest()


class Retry(Command, frozen=True):
    """It brings what the history knows, since the state has no finished job or member."""

    job: str
    spec: JobSpec
    tally: Tally
    failed: dict[int, int]  # index -> its last attempt


class Expire(Command, frozen=True):
    ahead_seconds: float = 0  # how far the ledger's time is ahead, by the other clocks
    claims: list[str] | None = None  # the claims to check; None is all


class ServeQueue(Command, frozen=True):
    """Take a few steps of the scheduler's work. Repeat it while `state.notes.has_urgent_work`."""

    grace: float  # seconds that a preempted lease has left
    sweep: bool = False  # work on the sweep, instead of the urgent work
    turn: int = 0  # which piece of urgent work: 0 is the newest offer


class SetAside(Command, frozen=True):
    claim: str
    reason: str


class Abandon(Command, frozen=True):
    claims: list[str]  # queued claims that no client polls any more


class CheckIdle(Command, frozen=True):
    """Warn or end a claim, if its readings show it idle for longer than its quota allows."""

    claim: str


class SetQuota(Command, frozen=True):
    account: Account
    request: QuotaRequest | None


class ChangeMembers(Command, frozen=True):
    project: str
    request: MembersRequest | None  # None opens the project to everyone


class SetProjectRule(Command, frozen=True):
    rule: ProjectRule


class SetDefaultProject(Command, frozen=True):
    user: str
    project: str | None


class CheckBudgets(Command, frozen=True):
    accounts: Sequence[Account]


class SetPrice(Command, frozen=True):
    request: PriceRequest


class SetZone(Command, frozen=True):
    zone: str


class Adjust(Command, frozen=True):
    month: str
    request: AdjustmentRequest


class Waive(Command, frozen=True):
    month: str
    request: WaiverRequest


class CloseMonth(Command, frozen=True):
    statement: Statement


class RegisterNode(Command, frozen=True):
    node: str
    inventory: Inventory


class SetCordon(Command, frozen=True):
    target: str
    request: CordonRequest
    on: bool


class RemoveNode(Command, frozen=True):
    node: str
    force: bool = False
    reason: str | None = None
    most_ended: int | None = None  # claims and holds to end at once; repeat for the rest


class Heartbeat(Command, frozen=True):
    node: str
    outside: Outside | None = None


class MarkSilent(Command, frozen=True):
    last_heard: dict[str, datetime]


class ReportPart(Struct, frozen=True):
    """The part of a large report that one decision takes: see `recovery.parts`."""

    omitted: tuple[str, ...] = ()  # the node's claims and holds that the report leaves out
    claims: tuple[RunningClaim, ...] = ()
    recovers: bool = False  # whether to record again the `claims` that the log has lost
    unreadable: tuple[UnreadableClaim, ...] = ()


class TakeReport(Command, frozen=True):
    node: str
    report: Report
    finished: dict[str, Claim] = {}  # the reported claims that history knows as released
    unreadable: tuple[UnreadableClaim, ...] = ()
    part: ReportPart | None = None  # None is the whole report


class BeginObservedJob(Command, frozen=True):
    node: str
    job: ObservedJob


class EndObservedJob(Command, frozen=True):
    node: str
    job: ObservedJob


class CloseLostObservedJobs(Command, frozen=True):
    node: str
    known: frozenset[str]
    new: tuple[ObservedJob, ...] = ()  # those that are about to be recorded


class NoteSilences(Command, frozen=True):
    node: str
    silences: tuple[Silence, ...]


class NoteBreak(Command, frozen=True):
    node: str
    seen: Checkpoint  # the agent's checkpoint, which the log does not hold


class AcknowledgeBreaks(Command, frozen=True):
    request: AcknowledgeRequest


class IssueToken(Command, frozen=True):
    request: TokenRequest
    secret_hash: str


class InviteNode(Command, frozen=True):
    node: str
    request: InvitationRequest
    secret_hash: str


class JoinNode(Command, frozen=True):
    node: str
    secret_hash: str  # of the node's own token


class RevokeToken(Command, frozen=True):
    name: str


class RevokeAgain(Command, frozen=True):
    witness: str
    secret_hashes: tuple[str, ...]  # that the witness knows to have been revoked or replaced


class StartSession(Command, frozen=True):
    session: str
    kind: SessionKind
    grant: Grant
    life: timedelta
    projects: dict[str, bool] = {}  # those that the provider decides: whether the person belongs


class RevokeSession(Command, frozen=True):
    session: str


class ForgetIdentity(Command, frozen=True):
    name: str


class EndSession(Command, frozen=True):
    """Void the cookie of a sign-in with a token, whose start is not in the log."""

    session: str
    expires_at: datetime


class MarkClock(Command, frozen=True):
    even_if_idle: bool = False


class DisputeClock(Command, frozen=True):
    offsets: dict[str, float]


class StepClock(Command, frozen=True):
    seconds: float


class SetClockBack(Command, frozen=True):
    seconds: float
    since: datetime
    request: SetClockRequest


class StartLeading(Command, frozen=True):
    version: str
    lost: Checkpoint | None = None  # this process's last commit, if the log lacks it
    url: str | None = None
    boot: str | None = None
    uptime: float | None = None
