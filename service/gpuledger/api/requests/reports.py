"""What an agent reports of its node."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuledger.api.protocol import MAX_WAIT_SECONDS
from gpuledger.api.requests.body import Body, Values, checked_resources
from gpuledger.core.model.attempt import AttemptId
from gpuledger.core.model.claim_spec import Warn
from gpuledger.core.model.fields import (
    MAX_GANG,
    MAX_GPUS_PER_NODE,
    WHOLE,
    AgentReason,
    ClaimId,
    Enforcement,
    ExitStatus,
    Hash,
    Host,
    IncidentKind,
    Limited,
    Mebibytes,
    Moment,
    Name,
    Note,
    Number,
    Position,
    Priority,
    Scheduler,
    Share,
    SignalNumber,
    StopReason,
    Uuid,
)
from gpuledger.core.model.readings import ClaimReading, Reading, Summary

MAX_RUNNING = 2000  # claims in one report
MAX_OBSERVED_JOBS = 300
MAX_SILENCES = 64
MAX_WARNINGS = 64
MAX_REVOKED = 256  # the newest revocations, which witnesses remember

_PER_NODE = Meta(max_length=MAX_GPUS_PER_NODE)
Link = Annotated[str, Meta(pattern="^[A-Z0-9]{1,8}$(?!\n)")]


class IncidentReport(Body, frozen=True):
    """`stuck`: a killed task will not end. `drift`: its rules were changed, and are restored.

    `overrun`: it uses more of a GPU's memory than its share. `limit`: it was warned of its end.
    """

    kind: IncidentKind
    detail: Note


class CommandReport(Body, frozen=True):
    program: Name
    exit_status: ExitStatus


class RendezvousReport(Body, frozen=True):
    host: Host
    port: Annotated[int, Meta(ge=1, le=65535)]


class ContainerReport(Body, frozen=True):
    id: Name
    image: Note
    enforcement: Enforcement


class GpuReport(Body, frozen=True):
    """`index` defaults to the place in the list. A `problem` withholds the GPU.

    `problem_code` is the problem's code, if not `gpu_faulted`. `card_milli` is the thousandths of
    its card that a slice or a partition is. With `one_process`, the GPU admits one process at a
    time. `rocm_id` is what `ROCR_VISIBLE_DEVICES` calls an AMD GPU outside every cgroup.
    """

    uuid: Uuid
    minor: Number | None = None
    model: Name | None = None
    memory_mib: Number | None = None
    index: Number | None = None
    device: Name | None = None
    simulated: bool = False
    problem: Note | None = None
    parent: Uuid | None = None
    other_devices: Annotated[tuple[Name, ...], Meta(max_length=16)] = ()
    problem_code: Name | None = None
    card_milli: Annotated[int, Meta(ge=1, le=WHOLE)] = WHOLE
    one_process: bool = False
    rocm_id: Uuid | None = None


class Inventory(Body, frozen=True):
    gpus: Annotated[tuple[GpuReport, ...], _PER_NODE]
    resources: Values = {}
    attributes: Values = {}
    driver: Name | None = None
    links: Annotated[dict[Uuid, dict[Uuid, Link]], _PER_NODE] = {}
    warnings: Annotated[tuple[Note, ...], Meta(max_length=MAX_WARNINGS)] = ()

    def __post_init__(self) -> None:
        cards = [gpu for gpu in self.gpus if gpu.minor is not None and not gpu.parent]
        _refuse_repeats("UUID", [gpu.uuid for gpu in self.gpus])
        _refuse_repeats("device", [gpu.device or f"/dev/nvidia{gpu.minor}" for gpu in cards])
        _refuse_repeats("index", self.indexes())
        checked_resources(self.resources)

    def indexes(self) -> list[int]:
        return [place if gpu.index is None else gpu.index for place, gpu in enumerate(self.gpus)]


class RunningClaim(Body, frozen=True):
    """A claim that an agent supervises, in enough detail to record it again if it was lost."""

    id: ClaimId
    task: Name
    owner: Name
    gpus: Annotated[tuple[Uuid, ...], _PER_NODE]
    enforcement: Enforcement
    reserved_at: Moment
    assigned_at: Moment
    expires_at: Moment | None = None
    ended_at: Moment | None = None
    exit_status: ExitStatus | None = None
    worker: Name | None = None
    project: Name | None = None
    share: Share = 1.0
    transient: bool = False
    program: Name | None = None
    resources: dict[str, str | int | float] = {}  # a grant can be longer than what asked for it
    limits: Annotated[tuple[Limited, ...], Meta(max_length=2)] = ()
    summary: Summary | None = None
    priority: Priority = 0
    preemptible: bool = False
    borrowed: bool = False
    gang: ClaimId | None = None
    gpu_memory_mib: Mebibytes | None = None
    container: ContainerReport | None = None
    last_seen_at: Moment | None = None  # with `ended_at`, if nobody saw it end
    nodes: Annotated[int, Meta(ge=1, le=MAX_GANG)] = 1
    warn: Warn | None = None
    attempt: AttemptId | None = None
    signal: SignalNumber | None = None
    out_of_memory: bool = False
    stopped_for: StopReason | None = None

    def __post_init__(self) -> None:
        _refuse_repeats("UUID", list(self.gpus))
        checked_resources(self.resources)


class UnreadableClaim(Struct, frozen=True):
    """What could be read of a bad line in a report. `gpus` is None if they were unreadable."""

    id: str
    gpus: tuple[str, ...] | None
    problem: str


class ObservedJob(Body, frozen=True):
    """A job of the node's outside scheduler, such as Slurm. The agent chooses the claim's `id`."""

    id: ClaimId
    task: Name
    owner: Name
    gpus: Annotated[tuple[Uuid, ...], _PER_NODE]
    began_at: Moment
    project: Name | None = None
    ended_at: Moment | None = None
    cause: AgentReason | None = None
    exit_status: ExitStatus | None = None
    share: Share = 1.0  # of each of its GPUs
    note: Note | None = None  # on how it ended
    last_seen_at: Moment | None = None  # with `ended_at`, if the true end is not known
    summary: Summary | None = None
    out_of_memory: bool = False
    pod_uid: Name | None = None

    def __post_init__(self) -> None:
        _refuse_repeats("UUID", list(self.gpus))


class Silence(Body, frozen=True):
    """A period in which jobs could begin and end unseen. It has no `end` while it lasts.

    `source` is what did not answer, such as `kubelet`. It is left out if the agent was not running.
    """

    start: Moment
    end: Moment | None = None
    source: Name | None = None

    def __post_init__(self) -> None:
        if not (self.end or self.source):
            raise ValueError("a silence with no `end` needs a `source`")


class ObservedJobs(Body, frozen=True):
    """Every job that runs, and those that have ended since the service last answered."""

    jobs: Annotated[tuple[ObservedJob, ...], Meta(max_length=MAX_OBSERVED_JOBS)]
    silences: Annotated[tuple[Silence, ...], Meta(max_length=MAX_SILENCES)] = ()  # oldest first

    def __post_init__(self) -> None:
        _refuse_repeats("claim", [job.id for job in self.jobs])


class Checkpoint(Body, frozen=True):
    position: Position
    hash: Hash
    time: Moment | None = None


# For each GPU, the users whose compute processes are in no task. Null is an unknown user.
Outside = Annotated[dict[Uuid, Annotated[tuple[Name | None, ...], Meta(max_length=64)]], _PER_NODE]


class HeartbeatReport(Body, frozen=True):
    """Every field is optional. Without `outside`, the last value that was sent stands."""

    outside: Outside | None = None
    gpus: Annotated[tuple[Reading, ...], _PER_NODE] = ()
    claims: Annotated[tuple[ClaimReading, ...], Meta(max_length=MAX_RUNNING)] = ()


class Poll(HeartbeatReport, frozen=True):
    """A heartbeat that waits up to `wait` seconds for a change since the position `after`."""

    supervisor: Name | None = None
    after: Position | None = None
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0


class FenceReport(Body, frozen=True):
    """`since` is when the fence was last raised or lifted, if that is known."""

    cgroup: Note
    raised: bool
    since: Moment | None = None


class Report(Body, frozen=True):
    """All that an agent knows of its node. `seen` is the newest checkpoint that it was given.

    `revoked` are the hashes of the revoked tokens that the service told it of. Without `fences`,
    the fences last reported stand. With `fences`, a fence that is left out is lifted.
    """

    inventory: Inventory
    enforcement: Enforcement
    supervisor: Name | None = None
    claims: Annotated[tuple[RunningClaim, ...], Meta(max_length=MAX_RUNNING)] = ()
    seen: Checkpoint | None = None
    outside: Outside | None = None
    scheduler: Scheduler | None = None
    fences: Annotated[tuple[FenceReport, ...], Meta(max_length=64)] | None = None
    revoked: Annotated[tuple[Hash, ...], Meta(max_length=MAX_REVOKED)] = ()
    takes_jobs: bool = False

    def __post_init__(self) -> None:
        _refuse_repeats("claim", [claim.id for claim in self.claims])


def _refuse_repeats(what: str, values: list[str] | list[int]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{what} {value} is listed twice")
        seen.add(value)
