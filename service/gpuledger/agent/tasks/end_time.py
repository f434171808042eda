"""Works out when a claim ended, even if the agent was down or frozen at the time."""

import asyncio
from datetime import datetime, timedelta
from time import monotonic
from typing import NamedTuple

from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.journal.task_record import LastSeen, TaskRecord
from gpuledger.agent.system import processes
from gpuledger.agent.tasks.exit_notes import ExitNote, ExitNotes
from gpuledger.agent.tasks.members import Members
from gpuledger.agent.workloads.workload import RunningWorkload

CHECK_SECONDS = 1
TIMER_SLACK_SECONDS = 0.005  # a timer that fired early would cause a second check
GAP_SECONDS = 3  # a longer time between two checks means that the agent was not watching
CLOCK_STEP = timedelta(seconds=1)
WRONG_CLOCK = timedelta(seconds=60)  # from the ledger's clock; allows for a slow reply


class End(NamedTuple):
    """If `last_seen_at` is set, the end is only known to lie between that and `at`."""

    at: datetime
    last_seen_at: datetime | None = None


class EndTime:
    def __init__(
        self,
        record: TaskRecord,
        members: Members,
        workloads: list[RunningWorkload],
        journal: Journal,
        notes: ExitNotes,
    ) -> None:
        self._record = record
        self._members = members
        self._workloads = workloads
        self._journal = journal
        self._notes = notes
        self._is_watching = False  # until then, `last_seen` is from an earlier agent
        # Both are set when the claim is found empty after a gap.
        self._empty_by: float | None = None  # in seconds after boot
        self._cpu_microseconds: int | None = None

    def now(self) -> datetime:
        return self._booted() + timedelta(seconds=processes.uptime())

    def note_start(self) -> None:
        self._mark_seen(processes.uptime(), has_commands=True)

    def check(self) -> None:
        """Notes that the task still runs, or else when it was first found empty after a gap."""
        now = processes.uptime()  # read first: the agent may be frozen at any line
        last_seen, members = self._record.last_seen, self._members
        has_commands = members.has_commands()
        has_no_gap = self._is_watching and last_seen and now - last_seen.uptime <= GAP_SECONDS
        if has_no_gap or has_commands or not members.are_gone():
            self._mark_seen(now, has_commands)
        elif self._empty_by is None:
            self._empty_by = processes.uptime()
            self._cpu_microseconds = self._record.cgroup.cpu_microseconds()
        self._journal.save_on_cgroup(self._record)

    async def keep_checking(self) -> None:
        """All tasks check at the same moments, since waking up costs more than a check does."""
        while True:
            self.check()
            await asyncio.sleep(CHECK_SECONDS - monotonic() % CHECK_SECONDS + TIMER_SLACK_SECONDS)

    def of_empty_claim(self, releasing_since: datetime | None) -> End | None:
        """None if the agent watched the claim end just now."""
        self.check()
        if self._empty_by is None:
            return None
        earliest, latest = self._bounds(self._empty_by)
        if not self._record.claim.transient:  # a reservation is held even while it is empty
            earliest = max(earliest, releasing_since or earliest)
            latest = max(latest, releasing_since or self.now())
        return End(latest, earliest if earliest < latest else None)

    def before_reboot(self) -> End:
        """The end of a task that was running in an earlier boot."""
        last_seen, note = self._record.last_seen, self.main_exit_note()
        seen = last_seen.at if last_seen else self._record.claim.assigned_at
        latest = max(seen, processes.boot_time())  # the clock may not be set yet
        return End(latest, min(max(seen, note.written_at), latest) if note else seen)

    def main_exit_note(self) -> ExitNote | None:
        main_command = self._record.main_command
        return self._notes.read(self._record.claim.id, main_command.name) if main_command else None

    def _booted(self) -> datetime:
        """When the node booted. The ledger's clock overrules a wrong one, so no bill changes."""
        by_ledger, by_clock = self._record.booted_at, processes.boot_time()
        return by_ledger if by_ledger and self._is_clock_wrong(by_clock) else by_clock

    def _is_clock_wrong(self, boot_time: datetime) -> bool:
        by_ledger = self._record.booted_at
        return by_ledger is not None and abs(boot_time - by_ledger) > WRONG_CLOCK

    def _bounds(self, empty_by: float) -> tuple[datetime, datetime]:
        """The earliest and the latest time of the end. They are equal if the end is proved."""
        record, booted = self._record, self._booted()
        last_seen, latest = record.last_seen, booted + timedelta(seconds=empty_by)
        if last_seen:
            seen = booted + timedelta(seconds=last_seen.uptime)
            if abs(step := seen - last_seen.at) > CLOCK_STEP:
                # Either clock may be the wrong one, so the period covers both.
                return min(seen, last_seen.at), max(latest, latest - step)
        else:
            seen = record.claim.assigned_at
            if record.claim.transient and seen < booted and not record.commands():
                latest = booted  # the record is lost, but no process outlives a boot

        ends, is_known = [seen], True
        if last_seen is None or last_seen.has_commands:
            note = self.main_exit_note()
            ends += [note.written_at] if note else []
            is_known = note is not None and note.cpu_microseconds == self._cpu_microseconds
        for times, are_all in (workload.end_times() for workload in self._workloads):
            ends, is_known = [*ends, *times], is_known and are_all
        if max(ends) > latest + CLOCK_STEP:  # dated while the clock was ahead
            return min(seen, latest), latest
        # The note and the engine date an end by the node's clock.
        is_known &= not self._is_clock_wrong(processes.boot_time())
        earliest = min(max(ends), latest)
        return earliest, earliest if is_known else latest

    def _mark_seen(self, uptime: float, has_commands: bool) -> None:
        at = self._booted() + timedelta(seconds=uptime)
        self._record.last_seen = LastSeen(at, uptime, has_commands)
        self._is_watching, self._empty_by = True, None
