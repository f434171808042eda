"""One claim on this node, from its first command until the service has stored its release."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.journal.task_record import TaskRecord
from gpuledger.agent.service.client import Service
from gpuledger.agent.system.polling import until
from gpuledger.agent.system.processes import Process
from gpuledger.agent.tasks import task_messages, warning_signals
from gpuledger.agent.tasks.confinement import Confinement
from gpuledger.agent.tasks.end_time import End, EndTime
from gpuledger.agent.tasks.exit_notes import ExitNotes
from gpuledger.agent.tasks.members import Members
from gpuledger.agent.tasks.run_warnings import Warnings
from gpuledger.agent.tasks.task_reports import RETRY_SECONDS, TaskReports
from gpuledger.agent.workloads.workload import RunningWorkload, StartPlan, Workload
from gpuledger.api.agent_paths import EXIT_REPLY_SECONDS
from gpuledger.api.agent_socket import Exit, Exited, Outcome, Warned
from gpuledger.api.errors import Conflict, TooMany
from gpuledger.api.forms.times import show_duration
from gpuledger.api.requests.reports import CommandReport, IncidentReport
from gpuledger.concurrency import first_to_end, within
from gpuledger.core.model.claim_spec import Warn
from gpuledger.core.model.fields import IncidentKind, Limited, ReleaseReason, StopReason

STATUS_SECONDS = 1.0  # how long a release waits for `run` to report the exit status
STUCK_SECONDS = 5  # freeing even a large card's memory takes well under a second
MAX_UNREPORTED = 1000
PART_OF_GRACE_TO_SAVE = 0.75  # the rest of a preempted task's grace is left for its SIGTERM

BeforeRelease = Callable[["Task"], Awaitable[None]]

logger = logging.getLogger(__name__)


class Peer(NamedTuple):
    """The caller on the agent's socket, as the kernel identifies it."""

    process: Process
    uid: int
    login: str


class TaskContext(NamedTuple):
    """What all tasks share."""

    journal: Journal
    service: Service
    hardware: Hardware
    grace: float
    workloads: Sequence[Workload]
    exit_notes: ExitNotes


class Task:
    def __init__(self, record: TaskRecord, context: TaskContext) -> None:
        self.record = record
        self.id = record.claim.id
        self._journal, self._hardware = context.journal, context.hardware
        self._grace, self._kinds, self._notes = context.grace, context.workloads, context.exit_notes
        self._workloads: list[RunningWorkload] = []
        self._workload_of: dict[Workload, RunningWorkload] = {}
        self._workload_added = asyncio.Event()
        self.members = Members(record, self._workloads)
        self.end_time = EndTime(record, self.members, self._workloads, self._journal, self._notes)
        self._releasing_since: datetime | None = None  # when the service decided to end the claim
        self._seconds_to_save = 0.0  # between the warning of a preemption and SIGTERM
        self._seen_to_end = -inf  # on the monotonic clock, if the agent saw the end happen
        self._exits_from_notes: set[str] = set()  # commands whose `run` may report the exit again
        self._confinement = self._confine(record.cgroup, record.commands)
        self._other_confinements: dict[Workload, Confinement] = {}  # for a workload's own cgroup
        self._attach_workloads()
        self.has_summary = self.has_ended
        self.warnings = Warnings()
        self._service_warning: str | None = None
        self.stopping = asyncio.Event()
        self.released_in_log = asyncio.Event()  # so the task ends as soon as it is empty
        self.reports = TaskReports(record, context.service, self.update)
        # Commands whose `run` has yet to report their exit status.
        self._awaited = {command.name for command in record.commands() if command.is_alive()}
        self._exit_reported = asyncio.Event()
        self._is_stuck = False

    @property
    def has_ended(self) -> bool:
        return self.record.claim.ended_at is not None

    def commands(self) -> list[Process]:
        return self.record.commands()

    async def admit(
        self, peer: Peer, program: str, kind: Workload, plan: StartPlan
    ) -> tuple[Limited, ...]:
        """Confines the caller, and what it is about to start. Returns the limits in force."""
        record, process = self.record, peer.process
        if self.stopping.is_set() or record.cause in ("not_started", "reboot") or self.has_ended:
            problem = f"claim {self.id} is ending, or its last start failed; try again"
            raise Conflict(problem, "claim_releasing")
        plan.add_to_record(record, process)
        self._attach_workloads()
        if process != record.main_command:
            gone = [command for command in record.joined_commands if not command.is_alive()]
            self._read_exit_notes()
            for command in gone:
                self._remove_exit_note(command.name)
            record.joined_commands = [
                *(c for c in record.joined_commands if c not in gone),
                process,
            ]
            record.programs[process.name] = program
        self.end_time.note_start()
        self._awaited = {process.name, *(self._awaited & {c.name for c in self.commands()})}
        self._journal.save(record)
        limits = self._confinement.admit(process, peer.uid)

        await self._workload_of[kind].prepare()
        if self.stopping.is_set():
            await self._workload_of[kind].remove()
            raise Conflict(f"claim {self.id} is ending", "claim_releasing")
        other = self._other_confinements.get(kind)
        return other.apply() if other else limits

    def reconcile(self) -> None:
        for confinement in (self._confinement, *self._other_confinements.values()):
            confinement.reconcile()
        self._read_exit_notes()

    def add_incident(self, kind: IncidentKind, detail: str) -> None:
        logger.warning(kind, extra={"claim": self.id, "detail": detail})
        if len(self.record.unreported_incidents) < MAX_UNREPORTED:
            self.record.unreported_incidents.append(IncidentReport(kind, detail))
            self.update()

    def update(self, **changes: Any) -> None:
        """Changes the reported claim, and saves the record. A full disk must not block release."""
        self.record.claim = replace(self.record.claim, **changes)
        try:
            self._journal.save(self.record)
        except OSError as error:
            logger.error("cannot write the journal", extra={"claim": self.id, "reason": error})

    def end_with_reboot(self) -> None:
        record = self.record
        self._read_exit_notes()
        self._note_end(self.end_time.before_reboot())
        for command in self.commands():
            self._remove_exit_note(command.name)
        record.cause, record.main_command, record.joined_commands = "reboot", None, []
        self.update()

    def stop(
        self,
        reason: str | None,
        releasing_since: datetime | None = None,
        release_reason: ReleaseReason | None = None,
    ) -> None:
        """Ends the claim's processes. Call it only when the service has said so explicitly."""
        if not self.stopping.is_set():
            self._releasing_since = releasing_since
            if release_reason in get_args(StopReason) and any(
                map(Process.is_alive, self.commands())
            ):
                self.update(stopped_for=release_reason)
            first = "SIGTERM now"
            warn = self.record.claim.warn
            if warn and release_reason == "preempted" and (sent := self._send_warning(warn)):
                self._seconds_to_save = min(warn.seconds, PART_OF_GRACE_TO_SAVE * self._grace)
                first = f"{sent} now, SIGTERM in {show_duration(self._seconds_to_save)}"
            signals = f"{first}, SIGKILL in {show_duration(self._grace)}"
            self.warnings.add(reason and f"claim {self.id} {reason}: {signals}")
            self.stopping.set()

    def forward_warning(self, warning: str | None) -> None:
        """Gives `run` the service's latest warning to the claim, once."""
        if warning and warning != self._service_warning and not self.stopping.is_set():
            self._service_warning = warning
            self.warnings.add(f"claim {self.id}: {warning}")

    async def next_warning(self, after: int | None) -> Warned:
        if not self.stopping.is_set() and not await self.warnings.wait_for_next(after):
            return Warned(self.warnings.latest.number, None)
        return replace(
            self.warnings.latest,
            is_last=self.stopping.is_set(),
            stopped_for=self.record.claim.stopped_for,
        )

    async def command_ended(self, report: Exit) -> Exited:
        """Takes the exit status from `run`, and tells it what became of the claim."""
        main_command = self.record.main_command
        if any(c.name == report.command and c.is_alive() for c in self.commands()):
            raise Conflict("that command is still running")
        is_detached = any([await workload.is_detached() for workload in self._workloads])
        self._awaited.discard(report.command)
        self._exit_reported.set()
        if main_command and main_command.name == report.command:
            if is_detached and not self.stopping.is_set():
                self.end_time.check()
                await self.reports.try_to_send()
                return self._exited("detached")
            if self.record.claim.exit_status is None:
                self.update(exit_status=report.exit_status, signal=report.signal)
            with suppress(TimeoutError):
                await within(EXIT_REPLY_SECONDS, self.reports.release_tried.wait())
            if not self.has_ended:
                return self._exited("stuck" if self._is_stuck else "emptying")
            return self._exited("recorded" if self.reports.is_released else "deferred")

        if len(self.record.unreported_exits) >= MAX_UNREPORTED:
            raise TooMany("too many exit statuses are waiting for the service")
        if report.command not in self._exits_from_notes:
            self.record.unreported_exits.append(CommandReport(report.program, report.exit_status))
        if report.command in self.record.programs:
            self._remove_exit_note(report.command)
        self.update()
        await self.reports.try_to_send()
        return self._exited("deferred" if self.record.unreported_exits else "recorded")

    def _exited(self, outcome: Outcome) -> Exited:
        warning = self.warnings.latest.warning if self.stopping.is_set() else None
        if left := self.record.left_behind:
            advice = task_messages.how_to_keep(ended_with_command=self.record.cause == "exited")
            left = f"claim {self.id} {left}. {advice}"
        # An older `run` prints only `warning`.
        return Exited(outcome, warning or left, left, self.record.claim.stopped_for)

    def _read_exit_notes(self) -> None:
        record = self.record
        for command in record.joined_commands:
            program = record.programs.get(command.name)
            note = program and not command.is_alive() and self._notes.read(self.id, command.name)
            if program and note and len(record.unreported_exits) < MAX_UNREPORTED:
                record.unreported_exits.append(CommandReport(program, note.exit_status))
                self._exits_from_notes.add(command.name)
                self._remove_exit_note(command.name)
                self.update()

    def _remove_exit_note(self, command: str) -> None:
        self.record.programs.pop(command, None)
        self._notes.remove(self.id, command)

    async def supervise(self, before_release: BeforeRelease) -> None:
        """Returns once the claim is empty and released, and its cgroups and record are removed."""
        if not self.has_ended:
            await first_to_end(self.end_time.keep_checking(), self._run_to_end())
        for workload in self._workloads:
            await workload.remove()
        # A failed start must not cost the caller a claim that they reserved beforehand.
        if self.record.assigned or self.record.claim.transient:
            with suppress(TimeoutError):
                await within(STATUS_SECONDS, self._exits_reported())
            await self.reports.release(partial(before_release, self), self._seen_to_end)
        for command in self.commands():
            self._remove_exit_note(command.name)
        self._journal.remove(self.record)

    async def _exits_reported(self) -> None:
        while self._awaited and self.record.assigned:
            self._exit_reported.clear()
            await self._exit_reported.wait()

    async def _run_to_end(self) -> None:
        await self._wait_for_end()
        await self._empty()
        self._read_exit_notes()
        if not (end := self.end_time.of_empty_claim(self._releasing_since)):
            end, self._seen_to_end = End(self.end_time.now()), monotonic()
        self._note_end(end)

    def _note_end(self, end: End) -> None:
        record, note = self.record, self.end_time.main_exit_note()
        status, signal = record.claim.exit_status, record.claim.signal
        if status is None and note and not record.containers:  # else the note is `docker run`'s
            status, signal = note.exit_status, note.signal
        self.update(
            ended_at=end.at, last_seen_at=end.last_seen_at, exit_status=status, signal=signal
        )

    async def _wait_for_end(self) -> None:
        if not self.record.assigned:
            self.record.cause = "not_started"
            await until(self.members.are_gone, STATUS_SECONDS)  # for the caller to read the refusal
            return
        # A failure to watch the task is raised here, so that it is not taken for the task's end.
        watches = self._ended_by_itself(), self._watch_workloads(), self._warn_of_limit()
        await first_to_end(self.stopping.wait(), *watches)
        self.end_time.check()
        if not self.record.left_behind:
            names = [name for workload in self._workloads for name in workload.left_behind()]
            self.record.left_behind = task_messages.left_behind(names)
        if self.stopping.is_set():
            deadline = monotonic() + self._grace
            if self._seconds_to_save:
                await until(self.members.are_gone, self._seconds_to_save)
            grace = self._grace - self._seconds_to_save
            await asyncio.gather(*(each.terminate(grace) for each in self._workloads))
            await until(self.members.are_gone, deadline - monotonic())
        self.stop(None)
        for workload in self._workloads:
            if workload.exit_status is not None:
                self.update(exit_status=workload.exit_status, signal=None)

    async def _warn_of_limit(self) -> None:
        """Warns once of each time limit: an extension sets a new one."""
        record = self.record
        while warn := record.claim.warn:
            limit = record.claim.expires_at
            left = (limit - self.end_time.now()).total_seconds() if limit else inf
            if left <= warn.seconds and limit != record.warned_of:
                record.warned_of, sent = limit, self._send_warning(warn)
                detail = f"its time limit is in {show_duration(left)}"
                self.warnings.add(f"claim {self.id}: {detail}" + (f": {sent} now" if sent else ""))
                self.add_incident("limit", detail)
                await self.reports.try_to_send()
            await asyncio.sleep(min(1, left - warn.seconds) if left > warn.seconds else 1)
        await asyncio.Event().wait()

    def _send_warning(self, warn: Warn) -> str | None:
        engines = (each.engine_processes() for each in self._workloads)
        members = self.members.all().difference(*engines)
        mains = (process for each in self._workloads for process in each.main_processes())
        return warning_signals.send(warn, members, mains)

    async def _watch_workloads(self) -> None:
        while True:
            self._workload_added.clear()
            watches = (each.watch(self.reports.send_shielded) for each in self._workloads)
            await first_to_end(self._workload_added.wait(), *watches)

    async def _ended_by_itself(self) -> None:
        if self.record.main_command:
            await self.record.main_command.ended()
            for workload in self._workloads:
                await workload.ended()
            self.record.cause = "exited"
            return
        # A reservation outlives its commands. A transient claim is here only if its record is lost.
        if not self.record.claim.transient:
            await self.released_in_log.wait()
        await until(self.members.are_gone)

    async def _empty(self) -> None:
        """Kills what is left and removes the cgroup. It waits for ever: free means empty."""

        def emptied() -> bool:
            if not self.members.are_gone():
                self.members.kill()
            return self.members.are_gone() and self.record.cgroup.remove()

        self.end_time.check()  # while the cgroup can still be read
        for workload in self._workloads:
            workload.forbid_starts()
        if any(workload.cgroup.ran_out_of_memory() for workload in self._workloads):
            self.record.note = "out of memory: the kernel killed a process"
            self.warnings.add(f"claim {self.id}: {self.record.note}; see --mem")
            self.update(out_of_memory=True)
        if not await until(emptied, STUCK_SECONDS):
            pids = ", ".join(str(process.pid) for process in list(self.members.all())[:5])
            await self._note_stuck(f"a process will not die (PID {pids or 'unknown'})")
            await until(emptied)
        began = monotonic()
        for workload in self._workloads:
            while reason := await workload.why_not_over():
                if monotonic() - began > STUCK_SECONDS and not self._is_stuck:
                    await self._note_stuck(reason)
                await asyncio.sleep(RETRY_SECONDS)
        await until(emptied)

    async def _note_stuck(self, detail: str) -> None:
        self.add_incident("stuck", detail)
        self._is_stuck = True
        await self.reports.send()

    def _attach_workloads(self) -> None:
        for kind in self._kinds:
            if kind not in self._workload_of and (new := kind.attach(self.record, self.update)):
                self._workload_of[kind] = new
                self._workloads.append(new)
                if new.cgroup is not self.record.cgroup:
                    self._other_confinements[kind] = self._confine(new.cgroup, new.main_processes)
                self._workload_added.set()

    def _confine(self, cgroup: Cgroup, main_processes: Callable[[], list[Process]]) -> Confinement:
        on_drift = partial(self.add_incident, "drift")
        return Confinement(self.record, cgroup, main_processes, self._hardware, on_drift)
