"""Nodes, GPUs and the whole fleet as callers see them."""

from datetime import datetime

from msgspec import Struct

from gpuledger.api.forms.resource_text import Value
from gpuledger.api.views.claims import ClaimView
from gpuledger.core.model.claim import Hold
from gpuledger.core.model.fields import WHOLE, Enforcement, FirstScheduler, GpuState
from gpuledger.core.model.log_gaps import Break, Gap
from gpuledger.core.model.node import JobFault
from gpuledger.core.model.readings import Reading


class GpuView(Struct, frozen=True):
    """`reason` and `code` say why the GPU takes no new claim, unless it is merely held.

    `kept_for` is the waiting claim for which its free part is kept, and `kept_for_owner` owns that
    claim. `card_milli` is the thousandths of its card that a slice or a partition is.
    """

    uuid: str
    node: str
    index: int
    minor: int | None
    device: str | None
    model: str | None
    memory_mib: int | None
    simulated: bool
    state: GpuState
    reason: str | None
    claims: list[str]
    parent: str | None
    other_devices: tuple[str, ...]
    project: str | None
    usage: Reading | None
    kept_for: str | None = None
    kept_for_owner: str | None = None
    code: str | None = None
    card_milli: int = WHOLE


class Cordoned(Struct, frozen=True):
    """A node or one of its GPUs, with the claims, and the holds, that are still on it."""

    node: str
    gpu: str | None
    cordon: str | None
    claims: list[ClaimView]
    holds: list[Hold]


class NodeView(Struct, frozen=True):
    """`enforcement` is what the node's agent gives to new tasks; null without an agent.

    `fences` are the cgroups to which the agent denies every GPU. `job_faults` are its failures
    of the last day to start jobs, which `warnings` has in words. `run_by` is the scheduler that
    hands out its GPUs, if gpuledger does not; `scheduler` is set only for Slurm. `silent_source`
    is what is silent, if the agent is not.
    """

    name: str
    gpus: list[GpuView]
    resources: dict[str, Value]
    attributes: dict[str, Value]
    driver: str | None
    has_agent: bool
    enforcement: Enforcement | None
    silent: bool
    silent_since: datetime | None
    cordon: str | None
    links: dict[str, dict[str, str]]
    warnings: tuple[str, ...]
    scheduler: FirstScheduler | None = None
    fences: tuple[str, ...] = ()
    takes_jobs: bool = False
    trusted: bool = False
    job_faults: tuple[JobFault, ...] = ()
    run_by: str | None = None
    silent_source: str | None = None


class NodePage(Struct, frozen=True):
    nodes: list[NodeView]
    next: str | None


class Assignments(Struct, frozen=True):
    """The claims that hold GPUs. An agent must end the tasks that are releasing or in `holds`."""

    position: int
    hash: str
    time: datetime
    claims: list[ClaimView]
    holds: list[Hold]
    report_needed: bool = False
    unconfirmed: list[Gap] = []


class Fleet(Struct, frozen=True):
    """Nodes and claims at one position of the log. `breaks` are those not yet acknowledged."""

    position: int
    hash: str
    at: datetime
    nodes: list[NodeView]
    claims: list[ClaimView]
    breaks: list[Break]
    unconfirmed: list[Gap] = []
    waiting: int = 0  # claims in the queue, for any node
    clock_warning: str | None = None


class BreakList(Struct, frozen=True):
    breaks: list[Break]


class ClockView(Struct, frozen=True):
    """The ledger's time, and the seconds by which each other clock is ahead of it.

    `ahead_seconds` is how far ahead the ledger is, as most clocks agree. Negative means behind.
    """

    time: datetime
    offsets: dict[str, float]
    ahead_seconds: float
    warning: str | None


class Pulse(Struct, frozen=True):
    """The answer to a heartbeat or a report.

    Send the next heartbeat within `interval` or `spacing` seconds, whichever is longer. `spacing`
    grows with the fleet: to spare the service, send none much sooner, unless it is urgent.
    Keep the newest 256 of the hashes in `revoked`, and give them back in each report.
    """

    position: int
    hash: str
    time: datetime
    report_needed: bool
    interval: float
    revoked: tuple[str, ...] = ()
    spacing: float = 0


class Polled(Pulse, frozen=True):
    """The answer to a poll. `claims` and `holds` are the node's, and are empty unless `changed`.

    An agent must end the tasks that are releasing or in `holds`.
    """

    changed: bool = False
    claims: list[ClaimView] = []
    holds: list[Hold] = []
