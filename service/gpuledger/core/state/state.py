"""The view that the log adds up to: nodes, live claims and tokens, with their indexes."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from gpuledger.api.requests.reports import MAX_REVOKED
from gpuledger.core.model.access import Token
from gpuledger.core.model.claim import Claim, Hold
from gpuledger.core.model.fields import EPOCH, WHOLE
from gpuledger.core.model.log_gaps import Break, ClockAnchor
from gpuledger.core.model.model_names import Model
from gpuledger.core.model.node import Node, sizes_of
from gpuledger.core.model.quota import Account, Quota, accounts_of
from gpuledger.core.model.resources import Booked
from gpuledger.core.state.billing import Billing
from gpuledger.core.state.expiries import Expiries
from gpuledger.core.state.fleet import Fleet
from gpuledger.core.state.idempotency_keys import Keys
from gpuledger.core.state.jobs import Job, Jobs
from gpuledger.core.state.projects import Projects
from gpuledger.core.state.queue import Queue, Waiter
from gpuledger.core.state.quotas import Quotas
from gpuledger.core.state.request_mix import Mix
from gpuledger.core.state.sessions import Sessions
from gpuledger.core.state.sparse import add_count, drop_member
from gpuledger.core.state.spending import Spending
from gpuledger.core.state.vacancies import Vacancies


class State(Fleet):
    """Records other than a `Job` are replaced, never edited. The methods keep indexes in step."""

    def __init__(self) -> None:
        super().__init__()
        self.position = 0
        self.time = EPOCH
        self.tokens: dict[str, Token] = {}
        self.revoked: dict[str, datetime] = {}  # secret's hash -> when; only the newest
        self.ended_sessions: dict[str, datetime] = {}  # id -> when its cookie runs out anyway
        self.sessions = Sessions()
        self.clock_anchor: ClockAnchor | None = None
        self.leader_url: str | None = None
        self.breaks: list[Break] = []
        self.keys = Keys()
        self.vacancies = Vacancies()
        self.quotas = Quotas()
        self.queue = Queue()  # `claims` holds none of these
        self.mix = Mix()
        self.jobs = Jobs()
        self.projects = Projects()
        self.spending = Spending()
        self.billing = Billing()

        # Indexes. The inner dicts are sets that keep their order.
        self.in_task: dict[str, dict[str, str | None]] = {}  # task -> claim -> worker
        self.claim_counts: Counter[str] = Counter()  # by owner, with those that wait
        self.waiter_counts: Counter[str] = Counter()
        self.set_aside_count = 0  # of waiters
        self.expiries = Expiries()
        self.supply: Counter[Model] = Counter()  # cards, free or not
        self.node_sizes: Counter[tuple[Model, int, int | None]] = Counter()  # (model, cards, MiB)
        self.sizes: dict[str, dict[Model, tuple[int, int | None]]] = {}  # `sizes_of`, by node
        self.least_card_milli: dict[Model, int] = {}  # of the models that are parts of a card
        self.mixed_nodes: dict[str, None] = {}  # nodes with several models
        self.one_process_nodes: dict[str, None] = {}  # nodes with a GPU that admits one process
        self.preemptible: dict[str, dict[str, None]] = {}  # by node
        self.preemptible_kinds: Counter[tuple[bool, int]] = Counter()  # by borrowed and priority
        self.preemptible_within: dict[Account, dict[str, None]] = {}  # those within quota
        self.victims: dict[str, dict[str, str]] = {}  # waiter -> claim it has preempted -> node
        self.tokens_by_hash: dict[str, Token] = {}

    @property
    def size(self) -> int:
        """The number of GPUs, live claims and live jobs."""
        return (
            len(self.nodes_by_gpu)
            + len(self.claims)
            + len(self.queue.waiting)
            + len(self.jobs.live)
        )

    def put_node(self, node: Node) -> None:
        self._unindex(node.name)
        self.nodes[node.name] = node
        sizes = self.sizes[node.name] = sizes_of(node.gpus)
        self._count_sizes(node.name, 1)
        if len(sizes) > 1:
            self.mixed_nodes[node.name] = None
        for gpu in node.gpus:
            self.nodes_by_gpu.setdefault(gpu.uuid, {})[node.name] = gpu
            if gpu.card_milli < self.least_card_milli.get(gpu.model, WHOLE):
                self.least_card_milli[gpu.model] = gpu.card_milli
            if gpu.one_process:
                self.one_process_nodes[node.name] = None

    def remove_node(self, name: str) -> None:
        self._unindex(name)
        del self.nodes[name]
        self._booked.pop(name, None)

    def set_gpu_cordon(self, uuid: str, reason: str | None) -> None:
        if reason:
            self.gpu_cordons[uuid] = reason
        else:
            self.gpu_cordons.pop(uuid, None)

    def add_waiter(self, waiter: Waiter) -> None:
        self.queue.add(waiter)
        self._join_task(waiter.claim)
        add_count(self.waiter_counts, waiter.claim.owner, 1)
        self.set_aside_count += bool(waiter.set_aside)

    def promote_waiter(self, claim: Claim) -> None:
        self.queue.promote(claim)

    def set_waiter_aside(self, claim: Claim, reason: str) -> None:
        waiter = self.queue.waiting[claim.id]
        self.queue.set_aside(claim, reason)
        self.set_aside_count += bool(reason) - bool(waiter.set_aside)

    def remove_waiter(self, claim: str) -> Waiter:
        waiter = self.queue.remove(claim)
        self._leave_task(waiter.claim)
        add_count(self.waiter_counts, waiter.claim.owner, -1)
        self.set_aside_count -= bool(waiter.set_aside)
        return waiter

    def add_claim(self, claim: Claim) -> None:
        self.claims[claim.id] = claim
        self.on_node.setdefault(claim.node, {})[claim.id] = None
        self._join_task(claim)
        self._count(claim, 1)
        self.expiries.add(claim)
        if claim.preemptible:
            self.preemptible.setdefault(claim.node, {})[claim.id] = None
            self._index_preemptible(claim)
        for gpu in claim.gpus:
            self.holders.setdefault(gpu.uuid, {})[claim.id] = claim.share_milli
        for parent in claim.parents:
            self._claims_on_slices.setdefault(parent, {})[claim.id] = None

    def remove_claim(self, claim: Claim) -> None:
        self.expiries.remove(self.claims.pop(claim.id))
        drop_member(self.on_node, claim.node, claim.id)
        self._leave_task(claim)
        self._count(claim, -1)
        if claim.preemptible:
            drop_member(self.preemptible, claim.node, claim.id)
            self._unindex_preemptible(claim)
        for gpu in claim.gpus:
            drop_member(self.holders, gpu.uuid, claim.id)
        for parent in claim.parents:
            drop_member(self._claims_on_slices, parent, claim.id)

    def replace_claim(self, claim: Claim) -> None:
        old, self.claims[claim.id] = self.claims[claim.id], claim
        self.expiries.remove(old)
        self.expiries.add(claim)
        if claim.preemptible:
            self._unindex_preemptible(old)
            self._index_preemptible(claim)
        if old.gpus is not claim.gpus:  # renumbered, and perhaps under another model's name
            self.quotas.count(old, -1)
            self.quotas.count(claim, 1)

    def add_job(self, job: Job) -> None:
        self.jobs.add(job)
        self.note_job_change(job, job.attempts)

    def remove_job(self, job: Job) -> None:
        self.jobs.remove(job)

    def note_job_change(self, job: Job, indexes: Iterable[int] = ()) -> None:
        """The job, and its attempts at these members, may have a next step. Only a leader cares."""

    def add_hold(self, hold: Hold) -> None:
        self.holds.setdefault(hold.claim, {})[hold.node] = hold
        self._holds_by_node.setdefault(hold.node, {})[hold.claim] = hold
        for uuid in hold.gpus:
            self._holds_on.setdefault(uuid, {})[hold.claim, hold.node] = hold

    def remove_hold(self, claim: str, node: str) -> None:
        hold = self.holds[claim][node]
        drop_member(self.holds, claim, node)
        drop_member(self._holds_by_node, node, claim)
        for uuid in hold.gpus:
            drop_member(self._holds_on, uuid, (claim, node))

    def set_quota(self, account: Account, quota: Quota | None) -> None:
        if quota:
            self.quotas.given[account] = quota
        else:
            self.quotas.given.pop(account, None)

    def set_default_project(self, user: str, project: str | None) -> None:
        if project:
            self.projects.defaults[user] = project
        else:
            self.projects.defaults.pop(user, None)

    def meter(self, claim: Claim, sign: int, at: datetime) -> None:
        """Count a claim's grant, or its release, towards budgets."""
        spending, milli = self.spending, sign * claim.gpu_milli
        spending.turn_month(self.time)
        for account in accounts_of(claim.owner, claim.project) if milli else ():
            spending.change(account, milli, at, account in self.quotas.given)

    def set_members(self, project: str, members: frozenset[str] | None) -> None:
        """None opens the project to everyone."""
        if members is None:
            self.quotas.members.pop(project, None)
        else:
            self.quotas.members[project] = members

    def put_token(self, token: Token) -> None:
        self.remove_token(token.name)
        self.tokens[token.name] = self.tokens_by_hash[token.secret_hash] = token

    def remove_token(self, name: str) -> None:
        if token := self.tokens.pop(name, None):
            self.tokens_by_hash.pop(token.secret_hash, None)
            self.revoked[token.secret_hash] = self.time
            if len(self.revoked) > MAX_REVOKED:
                del self.revoked[next(iter(self.revoked))]

    def live(self, claim: str) -> Claim | None:
        """The claim, if it holds GPUs or waits for them."""
        waiter = self.queue.waiting.get(claim)
        return waiter.claim if waiter else self.claims.get(claim)

    def gang_of(self, claim: Claim) -> list[Claim]:
        """The members of the claim's gang that still hold GPUs. With no gang, the claim alone."""
        if not claim.gang:
            return [claim]
        members = filter(None, map(self.claims.get, self.in_task[claim.task]))
        return [member for member in members if member.gang == claim.gang]

    def _join_task(self, claim: Claim) -> None:
        self.in_task.setdefault(claim.task, {})[claim.id] = claim.worker
        add_count(self.claim_counts, claim.owner, 1)

    def _leave_task(self, claim: Claim) -> None:
        drop_member(self.in_task, claim.task, claim.id)
        add_count(self.claim_counts, claim.owner, -1)

    def _count(self, claim: Claim, sign: int) -> None:
        self.quotas.count(claim, sign)
        if claim.resources:
            self._booked.setdefault(claim.node, Booked()).count(claim.resources, sign)

    def _index_preemptible(self, claim: Claim) -> None:
        self.preemptible_kinds[claim.borrowed, claim.priority] += 1
        for account in () if claim.borrowed else accounts_of(claim.owner, claim.project):
            self.preemptible_within.setdefault(account, {})[claim.id] = None
        if claim.yields_to:
            self.victims.setdefault(claim.yields_to, {})[claim.id] = claim.node

    def _unindex_preemptible(self, claim: Claim) -> None:
        add_count(self.preemptible_kinds, (claim.borrowed, claim.priority), -1)
        for account in () if claim.borrowed else accounts_of(claim.owner, claim.project):
            drop_member(self.preemptible_within, account, claim.id)
        if claim.yields_to:
            drop_member(self.victims, claim.yields_to, claim.id)

    def _count_sizes(self, node: str, sign: int) -> None:
        for model, (cards, memory_mib) in self.sizes[node].items():
            add_count(self.supply, model, sign * cards)
            add_count(self.node_sizes, (model, cards, memory_mib), sign)

    def _unindex(self, name: str) -> None:
        if old := self.nodes.get(name):
            self._count_sizes(name, -1)
            del self.sizes[name]
            self.mixed_nodes.pop(name, None)
            self.one_process_nodes.pop(name, None)
            for gpu in old.gpus:
                drop_member(self.nodes_by_gpu, gpu.uuid, name)
