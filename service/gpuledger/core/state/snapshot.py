"""The state as one value, so that a restart need not replay the whole log."""

from datetime import datetime

from msgspec import Struct

from gpuledger.core.model.access import Token
from gpuledger.core.model.claim import Claim, Hold
from gpuledger.core.model.log_gaps import Break, ClockAnchor
from gpuledger.core.model.node import Node
from gpuledger.core.model.quota import Account, Quota
from gpuledger.core.model.session import Identity, Session
from gpuledger.core.state.billing import Billing
from gpuledger.core.state.fair_share import FairShare
from gpuledger.core.state.idempotency_keys import Key, Keys
from gpuledger.core.state.jobs import Job
from gpuledger.core.state.packed import Bucket
from gpuledger.core.state.projects import Projects, SavedProjects
from gpuledger.core.state.queue import SavedQueue, Waiter
from gpuledger.core.state.request_mix import SavedMix
from gpuledger.core.state.spending import Meter, SavedSpending, Spending
from gpuledger.core.state.state import State
from gpuledger.core.state.vacancies import Vacancies
from gpuledger.core.steps import Steps, chunks

VERSION = 11  # raise it when a record or `apply` changes: older snapshots are then ignored
MIN_INTERVAL = 10_000
PACKED_PER_RECORD = 8  # this many packed records take the space of one claim
METERS_IN_A_STEP = 500


class Snapshot(Struct, frozen=True):
    """Whatever can be numerous is a list, so that it can be read a record at a time."""

    position: int
    time: datetime
    nodes: list[Node]
    claims: list[Claim]
    holds: list[Hold]
    tokens: list[Token]
    breaks: list[Break]
    keys: list[Key]
    finished_keys: list[Bucket]
    vacancies: list[Bucket]
    gpu_cordons: dict[str, str]
    waiters: list[Waiter]
    queue: SavedQueue
    mix: SavedMix
    meters: list[Bucket]
    quotas: tuple[tuple[Account, Quota], ...]
    members: dict[str, frozenset[str]]
    leader_url: str | None
    revoked: list[tuple[str, datetime]]
    ended_sessions: list[tuple[str, datetime]]
    sessions: list[Session]
    identities: list[tuple[str, Identity]]
    clock_anchor: ClockAnchor | None
    jobs: list[Job]
    projects: SavedProjects
    spending: SavedSpending
    budget_meters: list[tuple[Account, Meter]]
    resting_meters: list[Bucket]
    billing: Billing


def interval(state: State) -> int:
    """Events between snapshots. It grows with the state, so their cost per event stays flat."""
    packed = len(state.keys.finished) + len(state.queue.fair_share.meters)
    packed += len(state.spending.resting)
    return max(MIN_INTERVAL, state.size + packed // PACKED_PER_RECORD)


def take(state: State) -> Snapshot:
    """A shallow copy: the records are immutable, so it can be encoded at leisure."""
    return Snapshot(
        position=state.position,
        time=state.time,
        nodes=list(state.nodes.values()),
        claims=list(state.claims.values()),
        holds=state.holds_on(None),
        tokens=list(state.tokens.values()),
        breaks=list(state.breaks),
        keys=state.keys.live(),
        finished_keys=state.keys.finished.saved(),
        vacancies=state.vacancies.times.saved(),
        gpu_cordons=dict(state.gpu_cordons),
        waiters=list(state.queue.waiting.values()),
        queue=state.queue.saved(),
        mix=state.mix.saved(),
        meters=state.queue.fair_share.meters.saved(),
        quotas=tuple(state.quotas.given.items()),
        members=dict(state.quotas.members),
        leader_url=state.leader_url,
        revoked=list(state.revoked.items()),
        ended_sessions=list(state.ended_sessions.items()),
        sessions=list(state.sessions.by_id.values()),
        identities=list(state.sessions.identities.items()),
        clock_anchor=state.clock_anchor,
        jobs=[job.copy() for job in state.jobs.live.values()],
        projects=state.projects.saved(),
        spending=state.spending.saved(),
        budget_meters=list(state.spending.meters.items()),
        resting_meters=state.spending.resting.saved(),
        billing=state.billing,
    )


def restore_in_steps(snapshot: Snapshot, state: State) -> Steps[None]:
    """Fill an empty state, one record to a step."""
    state.queue.restore(snapshot.queue)
    state.queue.fair_share = FairShare(snapshot.meters)
    state.mix.restore(snapshot.mix)
    state.quotas.given, state.quotas.members = dict(snapshot.quotas), dict(snapshot.members)
    state.position, state.time = snapshot.position, snapshot.time
    state.leader_url, state.clock_anchor = snapshot.leader_url, snapshot.clock_anchor
    state.revoked, state.ended_sessions = dict(snapshot.revoked), dict(snapshot.ended_sessions)
    state.breaks = list(snapshot.breaks)
    state.keys, state.vacancies = Keys(snapshot.finished_keys), Vacancies(snapshot.vacancies)
    state.gpu_cordons = dict(snapshot.gpu_cordons)
    state.projects, state.billing = Projects(snapshot.projects), snapshot.billing
    state.spending = Spending(snapshot.spending, snapshot.resting_meters)
    for some in chunks(snapshot.budget_meters, METERS_IN_A_STEP):
        state.spending.meters.update(some)
        yield
    for waiter in snapshot.waiters:
        state.add_waiter(waiter)
        yield
    for node in snapshot.nodes:
        state.put_node(node)
        yield
    for claim in snapshot.claims:
        state.add_claim(claim)
        yield
    for hold in snapshot.holds:
        state.add_hold(hold)
        yield
    state.sessions.identities = dict(snapshot.identities)
    for session in snapshot.sessions:
        state.sessions.put(session)
        yield
    for token in snapshot.tokens:
        state.put_token(token)
        yield
    for job in snapshot.jobs:
        state.add_job(job.copy())
        yield
    for key in snapshot.keys:
        state.keys.add(key)
        yield
