"""The core alone, on a clock that the test moves."""

from datetime import UTC, datetime, timedelta

import msgspec

from gpuledger.api.requests.admin import QuotaRequest
from gpuledger.api.requests.claims import AssignRequest, ClaimRequest, ReleaseRequest
from gpuledger.api.requests.jobs import JobRequest
from gpuledger.api.requests.reports import Inventory, Report
from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.decide import decide
from gpuledger.core.log import chain
from gpuledger.core.log.replay import Fold
from gpuledger.core.model.access import FIRST_ADMIN, SYSTEM, Caller
from gpuledger.core.model.job import Dependency
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.scheduler.why import why_waiting
from gpuledger.core.state import snapshot
from gpuledger.core.steps import finish

T0 = datetime(2026, 3, 2, 12, tzinfo=UTC)
GRACE = 30
ADMIN = FIRST_ADMIN
ALICE, BOB, CAROL = (Caller(name, "user") for name in ("alice", "bob", "carol"))


def agent_of(node):
    return Caller(f"agent-{node}", "agent", node)


def cards(*uuids, model="A100"):
    return [{"uuid": uuid, "minor": minor, "model": model} for minor, uuid in enumerate(uuids)]


def job_request(id_, **terms):
    """`terms` are those of the job and of its claim together."""
    claim = {name: terms.pop(name) for name in {*terms} & {*ClaimRequest.__struct_fields__}}
    file = {"path": f"/jobs/{id_}/job.json", "digest": "0" * 64, "uid": 1000, "gid": 1000}
    return {"id": id_, **file, "claim": {"gpus": 1, "wait": True, **claim}, **terms}


class Ledger:
    def __init__(self, now=T0):
        self.now = now
        self.fold = Fold(ServiceState())
        self.state = self.fold.state
        self.entries = []

    def do(self, command):
        """Through the stored bytes, so that every test also covers replay. Returns the facts."""
        facts = decide(self.state, command, self.now)
        self.write(*facts, caller=command.caller)
        self.serve()
        return facts

    def serve(self):
        """All of the queue's urgent work."""
        while self.state.notes.has_urgent_work:
            self.write(*decide(self.state, cmd.ServeQueue(SYSTEM, GRACE), self.now), caller=SYSTEM)
        if self.state.notes.errors:
            raise self.state.notes.errors[0]

    def sweep(self):
        """Until the queue has no move left to make."""
        notes = self.state.notes
        notes.sweep_is_due = True
        for _ in range(5000):
            if not (self.state.queue.waiting and (notes.sweep or notes.sweep_is_due)):
                return
            self.do(cmd.ServeQueue(SYSTEM, GRACE, sweep=True))
        raise AssertionError("the queue never comes to rest")

    def write(self, *facts, caller=ADMIN):
        entries = [entry for _, entry in chain.seal(self.fold.head, facts, caller, self.now)]
        self.fold.take(entries)
        self.entries += entries

    def wait(self, **time):
        self.now += timedelta(**time)
        for job in self.state.jobs.due(self.now):
            self.state.note_job_change(job)
        return self.do(cmd.Expire(SYSTEM))

    def node(self, name, gpus=4, model="A100", **more):
        if isinstance(gpus, int):
            gpus = cards(*(f"GPU-{name}-{n}" for n in range(gpus)), model=model)
        inventory = msgspec.convert({"gpus": gpus, **more}, Inventory)
        return self.do(cmd.RegisterNode(ADMIN, name, inventory))

    def reserve(self, caller=ALICE, key=None, **request):
        claim = f"{self.state.position + 1:016x}"
        self.do(cmd.Reserve(caller, claim, msgspec.convert(request, ClaimRequest), key))
        return self.state.live(claim)

    def join(self, caller=ALICE, **request):
        """Ask, and be willing to wait."""
        claim = self.reserve(caller, wait=True, **request)
        self.sweep()
        return self.now_of(claim)

    def job_node(self, name, gpus=4):
        self.node(name, gpus)
        caller = Caller(f"agent-{name}", "agent", name, trusted=True)
        self.report(name, caller=caller, takes_jobs=True)

    def submit(self, caller=ALICE, after=None, **terms):
        id_ = f"{self.state.position + 1:08x}" * 2
        request = msgspec.convert(job_request(id_, **terms), JobRequest)
        self.do(cmd.Submit(caller, request, after and Dependency(after, "first")))
        self.sweep()
        return id_

    def attempts(self, job):
        """Its granted claims."""
        return [c for c in self.state.claims.values() if c.attempt and c.attempt.job == job]

    def run(self, claim, **ending):
        """As its agent: start the attempt, and report its end."""
        self.release(self.enforce(claim), agent_of(claim.node), cause="exited", **ending)
        self.sweep()

    def facts(self, kind):
        return [e.data for e in map(chain.decode, self.entries) if isinstance(e.data, kind)]

    def now_of(self, claim):
        return self.state.live(claim.id)

    def state_of(self, *claims):
        return [live.state if (live := self.now_of(claim)) else "released" for claim in claims]

    def finish(self, claim):
        """As its agent, which has emptied it."""
        self.release(claim, agent_of(self.now_of(claim).node))
        self.sweep()

    def quota(self, name, scope="user", **limits):
        self.do(cmd.SetQuota(ADMIN, (scope, name), QuotaRequest(**limits)))
        self.sweep()

    def why(self, claim):
        reason = finish(why_waiting(self.state, claim.id, self.now))
        return reason and reason.text

    def enforce(self, claim):
        request = AssignRequest("cgroup-v2", "supervisor", "python")
        self.do(cmd.Assign(agent_of(claim.node), claim.id, request))
        return self.state.claims[claim.id]

    def release(self, claim, caller=ALICE, **request):
        return self.do(cmd.Release(caller, claim.id, ReleaseRequest(**request)))

    def report(self, node, claims=(), finished=(), caller=None, **more):
        gpus = [
            {"uuid": g.uuid, "minor": g.minor, "model": g.model}
            for g in self.state.nodes[node].gpus
        ]
        body = {"inventory": {"gpus": gpus}, "enforcement": "cgroup-v2", "supervisor": "supervisor"}
        report = msgspec.convert({**body, "claims": claims, **more}, Report)
        caller = caller or agent_of(node)
        return self.do(cmd.TakeReport(caller, node, report, {c.id: c for c in finished}))

    def silence(self, node):
        self.do(cmd.Heartbeat(agent_of(node), node))
        self.do(cmd.MarkSilent(SYSTEM, {node: self.now}))

    def gpus(self, node):
        return views.node_view(self.state, self.state.nodes[node]).gpus

    def states(self, node):
        return [gpu.state for gpu in self.gpus(node)]


def resumed(saved, head):
    """A replay that starts from a snapshot, as a restarted service's does."""
    finish(snapshot.restore_in_steps(saved, state := ServiceState()))
    state.notes.reset()
    return Fold(state, head)


def running(claim_id, gpus, since, **more):
    """A claim as an agent reports it."""
    known = {
        "id": claim_id,
        "task": "lost",
        "owner": "bob",
        "gpus": gpus,
        "enforcement": "cgroup-v2",
    }
    return {**known, "reserved_at": since, "assigned_at": since, **more}


def busy_ledger(claims=5):
    ledger = Ledger()
    ledger.node("n1")
    for _ in range(claims):
        claim = ledger.enforce(ledger.reserve(gpus=2))
        ledger.wait(hours=1)
        ledger.release(claim, agent_of("n1"), cause="exited", exit_status=0)
    ledger.enforce(ledger.reserve(BOB, gpus=1, task="still-running"))
    return ledger
