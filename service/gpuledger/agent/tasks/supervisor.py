"""All the tasks on this node: starts commands in them, and applies the service's decisions."""

import asyncio
import logging
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from weakref import WeakValueDictionary

from msgspec.json import encode
from msgspec.structs import replace

from gpuledger.agent.cgroups.cgroup import Cgroup, claim_of_process
from gpuledger.agent.cgroups.limits import resource_names
from gpuledger.agent.cgroups.warm_up import WarmUp
from gpuledger.agent.journal.task_record import TaskRecord
from gpuledger.agent.service.fence_reports import FenceReporter
from gpuledger.agent.service.revocations import Revocations
from gpuledger.agent.system import processes
from gpuledger.agent.system.processes import Process
from gpuledger.agent.tasks import gpu_selection, task_messages
from gpuledger.agent.tasks.gangs import Gangs
from gpuledger.agent.tasks.pending_runs import PendingRuns
from gpuledger.agent.tasks.task import BeforeRelease, Peer, Task, TaskContext
from gpuledger.agent.workloads.workload import StartPlan, Workload
from gpuledger.api.agent_socket import ExitNoteFiles, Start, Started
from gpuledger.api.errors import Conflict, Forbidden, TooMany
from gpuledger.api.protocol import MAX_BODY_BYTES
from gpuledger.api.requests.claims import AssignRequest, ClaimRequest
from gpuledger.api.requests.reports import MAX_RUNNING, Outside, Report, RunningClaim
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.fleet import Polled
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.concurrency import end
from gpuledger.core.model.claim_spec import spec_fields
from gpuledger.core.model.fields import WHOLE, Scheduler, thousandths

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        context: TaskContext,
        root: Cgroup,
        scheduler: Scheduler | None,
        fences: FenceReporter,
        takes_jobs: bool = False,
    ) -> None:
        self._takes_jobs = takes_jobs
        self.fences = fences
        self.revocations = Revocations(context.journal)
        self._scheduler = scheduler
        self.tasks: dict[str, Task] = {}
        self.leases: list[ClaimView] = []  # claims on this node that no agent has assigned
        self.changed = asyncio.Event()  # a task or a lease has begun
        self._context = context
        self._journal, self._service = context.journal, context.service
        self._hardware, self._notes = context.hardware, context.exit_notes
        self._root = root
        self.warm_up = WarmUp(root)
        self._boot_id = processes.boot_id()
        self._watchers: set[asyncio.Task[None]] = set()
        self._pending_runs = PendingRuns(self._service)
        self._gangs = Gangs(self._service)
        self._start_locks = WeakValueDictionary[str, asyncio.Lock]()

    def recover(self, before_release: BeforeRelease) -> None:
        """Takes up an earlier agent's tasks. They and their rules have carried on meanwhile."""
        self._before_release = before_release
        for record in self._journal.records(self._root):
            task = self._add(record)
            if record.boot_id != self._boot_id and not task.has_ended:
                task.end_with_reboot()
            self._watch(task)
        commands = [(t.id, c.name) for t in self.tasks.values() for c in t.commands()]
        self._notes.remove_all_but(commands)

    async def close(self) -> None:
        """Stops watching. The tasks run on."""
        await end(*self._watchers)
        for task in self.live():
            task.update()  # saves when it was last seen, in case of a reboot
        await self._pending_runs.close()
        await self._gangs.close()

    async def reserve(self, peer: Peer, request: ClaimRequest) -> ClaimView:
        """Makes a claim for `run`. It ends with the caller, or with the command once started."""
        self._refuse_nesting(peer.process)
        claim = await self._service.reserve(replace(request, transient=True), peer.login)
        self._pending_runs.watch(claim, peer.process)
        return claim

    async def start(self, peer: Peer, start: Start) -> Started:
        """Moves the caller into the claim's cgroup. The caller then executes its own command."""
        self._refuse_nesting(peer.process)
        known = self._pending_runs.granted(start.claim)
        claim = known or await self._service.find_local_claim(start.claim, peer.login)
        self._check_may_start(claim, peer.login)
        kind, plan = await self._plan(start, claim)
        gang_variables, gang_remarks = await self._gangs.variables(claim)
        async with self._start_locks.setdefault(claim.id, asyncio.Lock()):
            self._check_job(claim, start)
            if task := self.tasks.get(claim.id):
                if claim.supervisor and claim.enforcement != task.record.cgroup.enforcement:
                    raise Conflict(f"this agent no longer enforces with {claim.enforcement}")
                await task.admit(peer, start.program, kind, plan)
            else:
                task = self._add(self._record(claim, start.program, plan.root))
                task.record.job = start.job
                claim = await self._begin(task, peer, start.program, kind, plan)
        command = peer.process.name
        path = self._notes.make(claim.id, command, peer.uid) if claim.id in self.tasks else None
        note = ExitNoteFiles(path, task.record.cgroup.cpu_stat) if path else None
        variables, unset, remarks = gpu_selection.for_command(start, claim, self._hardware)
        variables |= gang_variables
        remarks += task_messages.remarks(claim) + gang_remarks
        warnings = task.warnings.latest.number
        return Started(claim, command, variables, remarks, plan.container, note, unset, warnings)

    def report(self, outside: Outside | None) -> Report:
        claims = tuple(task.record.claim for task in self.tasks.values() if task.record.assigned)
        inventory, journal = self._hardware.inventory, self._journal
        known = journal.supervisor_id, claims, journal.checkpoint, outside
        kept = self.fences.reports, self.revocations.hashes
        return Report(
            inventory, self._root.enforcement, *known, self._scheduler, *kept, self._takes_jobs
        )

    def live(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.record.assigned and not task.has_ended]

    def follow(self, assignments: Polled, running_before: Collection[Task]) -> bool:
        """Applies the service's view of this node. False if the service needs a new report.

        A claim that is missing from that view is never stopped: the log may have been restored from
        a backup.
        """
        leases = [
            claim for claim in assignments.claims if not claim.supervisor and not claim.transient
        ]
        if [lease.id for lease in leases] != [lease.id for lease in self.leases]:
            self.changed.set()
        self.leases = leases
        for claim in assignments.claims:
            self._gangs.follow(claim)
            if task := self.tasks.get(claim.id) or self._adopt(claim):
                if claim.state == "releasing":
                    task.stop(_why_ending(claim), claim.releasing_since, claim.release_reason)
                elif _is_later(claim.expires_at, task.record.claim.expires_at):
                    task.update(expires_at=claim.expires_at)
                task.forward_warning(claim.warning)
        complete = True
        for hold in assignments.holds:
            if task := self.tasks.get(hold.claim):
                task.released_in_log.set()
                if hold.forced:
                    task.stop(f"is over, {hold.reason}", None, "forced")
            elif hold.supervisor == self._journal.supervisor_id:
                complete = False  # a report that omits the claim lifts its hold
        known = {claim.id for claim in assignments.claims if claim.supervisor}  # as started
        known.update(hold.claim for hold in assignments.holds)
        return complete and all(task.id in known for task in self.live() if task in running_before)

    async def _plan(self, start: Start, claim: ClaimView) -> tuple[Workload, StartPlan]:
        for workload in self._context.workloads:
            if plan := await workload.plan(start, claim):
                return workload, plan
        raise Conflict("this agent cannot run that kind of workload; upgrade the agent")

    async def _begin(
        self, task: Task, peer: Peer, program: str, kind: Workload, plan: StartPlan
    ) -> ClaimView:
        """Starts a new task: journal, rules, move, assign. So a crash leaves nothing unowned."""
        record = task.record
        self._pending_runs.unwatch(task.id)
        record.main_command = peer.process if record.claim.transient else None
        try:
            self._check_room(record.claim.owner)
            self._check_gpus(record.claim.gpus)
            limits = await task.admit(peer, program, kind, plan)
            self.warm_up.end()
            enforcement, supervisor = record.cgroup.enforcement, self._journal.supervisor_id
            request = AssignRequest(enforcement, supervisor, program, limits)
            uptime = timedelta(seconds=processes.uptime())
            claim = await self._service.assign(task.id, request)
            if (claim.supervisor, claim.enforcement) != (supervisor, enforcement):
                raise Conflict(f"claim {claim.id} is run by another agent of this node's name")
            record.claim = _running_claim(claim, record.cgroup, program)
            assigned_at = claim.enforced_at or (claim.assigned_at if claim.transient else None)
            record.booted_at = assigned_at and assigned_at - uptime
            self._journal.save(replace(record, assigned=True))
            record.assigned = True
            self.changed.set()
        finally:
            self._watch(task)
        logger.info("assigned", extra={"claim": claim.id, "owner": claim.owner})
        return claim

    def _adopt(self, claim: ClaimView) -> Task | None:
        """Makes a task of a claim that is provably this agent's, but is not in the journal."""
        if not claim.supervisor or claim.id in self._start_locks:
            return None
        record = self._record(claim, claim.program, self._root)
        vanished = not record.cgroup.exists()
        is_ours = claim.supervisor == self._journal.supervisor_id
        if vanished and not is_ours and not self._is_abandoned(claim):
            return None
        record.assigned, record.cause = True, "lost"
        task = self._add(record)
        if vanished and claim.expires_at is None:
            task.released_in_log.set()  # nothing runs in it, and nothing else would ever end it
        task.update()
        self._watch(task)
        return task

    def _is_abandoned(self, claim: ClaimView) -> bool:
        """Whether an earlier installation enforced the claim on these cards, and it is empty."""
        uuids = tuple(gpu.uuid for gpu in claim.gpus)
        if not uuids or not self._hardware.has(uuids) or claim.enforcement == "none":
            return False
        return all(claim_of_process(process) != claim.id for process in processes.every())

    def _refuse_nesting(self, process: Process) -> None:
        """Moving a process from one claim into another would free it from the first's rules."""
        lineage = set(process.lineage())
        outer = claim_of_process(process) or next(
            (task.id for task in self.tasks.values() if lineage.intersection(task.commands())), None
        )
        if outer:
            raise Conflict(f"this already runs inside claim {outer}; claims cannot be nested")

    def _check_may_start(self, claim: ClaimView, login: str) -> None:
        if claim.owner != login:
            problem = f"claim {claim.id} belongs to {claim.owner}, not to {login}"
            raise Forbidden(problem, "not_owner")
        if scheduler := outside_scheduler(claim):
            problem = f"claim {claim.id} only records a {scheduler} job"
            raise Conflict(problem, "other_scheduler")
        if claim.state == "queued":
            problem = f"claim {claim.id} is still queued; `gpuledger why` says why"
            raise Conflict(problem, "claim_queued")
        if claim.node and claim.node != self._service.node:
            raise Conflict(f"claim {claim.id} is on node {claim.node}; run it there")
        if claim.state not in ("reserved", "assigned"):
            raise Conflict(f"claim {claim.id} is {claim.state} ({claim.release_reason})")

    def _check_job(self, claim: ClaimView, start: Start) -> None:
        """A job's claim is started once, by its runner. After that, its owner may join it."""
        has_started = claim.id in self.tasks or claim.state != "reserved"
        if start.job and (has_started or not claim.attempt):
            raise Conflict(f"claim {claim.id} has started, or is not a job's", "claim_of_job")
        if claim.attempt and not start.job and claim.id not in self.tasks:
            raise Conflict(f"claim {claim.id} is a job's, and has yet to start", "claim_of_job")

    def _check_room(self, owner: str) -> None:
        """All tasks must fit in one report, and no single user may fill that report."""
        every = [task.record.claim for task in self.tasks.values()]
        theirs = [claim for claim in every if claim.owner == owner]
        limits = (every, 2, "this node runs"), (theirs, 4, f"{owner} runs here")
        for claims, parts, whose in limits:
            if len(claims) > MAX_RUNNING // parts or len(encode(claims)) > MAX_BODY_BYTES // parts:
                problem = f"the {len(claims) - 1} claims that {whose} are the limit"
                raise TooMany(problem, "too_many_claims")

    def _check_gpus(self, uuids: tuple[str, ...]) -> None:
        """Refuses GPUs that are gone or in use here, whatever the service believes."""
        live = [task.record.claim for task in self.tasks.values() if not task.has_ended]
        for uuid in uuids:
            if not self._hardware.has((uuid,)):
                raise Conflict(f"GPU {uuid} is no longer in this node", "no_such_gpu")
            if sum(thousandths(one.share) for one in live if uuid in one.gpus) > WHOLE:
                raise Conflict(f"GPU {uuid} is still in use by another task; try again")

    def _record(self, claim: ClaimView, program: str | None, root: Cgroup) -> TaskRecord:
        cgroup = root.of_claim(claim.id, resource_names(claim))
        return TaskRecord(
            _running_claim(claim, cgroup, program), self._service.node, self._boot_id, cgroup
        )

    def _add(self, record: TaskRecord) -> Task:
        task = self.tasks[record.claim.id] = Task(record, self._context)
        return task

    def _watch(self, task: Task) -> None:
        async def watch() -> None:
            while True:
                try:
                    await task.supervise(self._before_release)
                    break
                except Exception:  # giving up would leave its GPUs taken for good
                    logger.exception("cannot supervise a task", extra={"claim": task.id})
                    await asyncio.sleep(5)
            del self.tasks[task.id]

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)


def _running_claim(claim: ClaimView, cgroup: Cgroup, program: str | None) -> RunningClaim:
    return RunningClaim(
        **spec_fields(claim, RunningClaim),
        id=claim.id,
        gpus=tuple(gpu.uuid for gpu in claim.gpus),
        enforcement=cgroup.enforcement,
        reserved_at=claim.reserved_at or datetime.now(UTC),
        assigned_at=claim.assigned_at or datetime.now(UTC),
        expires_at=claim.expires_at,
        share=claim.share,
        program=program,
        resources=claim.resources,
        limits=claim.limits,
        borrowed=claim.borrowed,
        gang=claim.gang,
    )


def _why_ending(claim: ClaimView) -> str:
    if claim.release_reason == "expired":
        return "has reached its time limit"
    endings = {"preempted": "was preempted", "idle": "was taken back"}
    ending = endings.get(claim.release_reason or "", "was released")
    return f"{ending} ({claim.note})" if claim.note else ending


def _is_later(end: datetime | None, known: datetime | None) -> bool:
    """A time limit is only ever extended, so an earlier one comes from a restored backup."""
    return end is not None and known is not None and end > known
