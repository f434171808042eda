"""Updates the job records from the notes, and from Slurm where a note is missing or says little."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from gpuledger.agent.observers.job_claims import Ending, GpuShares, claim_id, share_of
from gpuledger.agent.observers.slurm import runs, shares, spool
from gpuledger.agent.observers.slurm.controller import Controller, JobStatus
from gpuledger.agent.observers.slurm.node import SlurmNode
from gpuledger.agent.observers.slurm.programs import NoAnswer, one_line
from gpuledger.agent.observers.slurm.records import JobRecords, JobRun
from gpuledger.agent.observers.slurm.spool import Note
from gpuledger.agent.system import processes
from gpuledger.api.requests.reports import ObservedJob
from gpuledger.core.model.fields import WHOLE

PROLOG_WAIT = timedelta(seconds=5)  # after a job's start, before its prolog counts as missed
FORGOTTEN_WAIT = timedelta(seconds=30)  # before a job that Slurm does not know counts as over
# After an epilog, for Slurm to say how the job ended. The end is dated by the epilog anyway.
COMPLETING_WAIT = timedelta(minutes=5)
ANSWER_WAIT = timedelta(seconds=15)

UNCONFIRMED = "Slurm did not confirm which GPUs it had, or how much of them"
LEAST_SHARE = "Slurm did not say how much of the GPU it shared, so it counts as the least"


class Tracker:
    def __init__(
        self, directory: Path, records: JobRecords, node: SlurmNode, slurm: Controller
    ) -> None:
        self._directory = directory
        self._records = records
        self._node = node
        self._slurm = slurm
        self._notes: dict[int, list[Note]] = {}  # the notes being applied, by job

    async def apply_notes(self, notes: list[Note]) -> None:
        """`notes` are oldest first. Applying a note twice changes nothing."""
        self._notes = {}
        for note in notes:
            self._notes.setdefault(note.job, []).append(note)
        await self._learn_name(notes)
        if not self._node.cards or any(note.is_prolog for note in notes):
            await self._node.read_cards(self._slurm)  # gres.conf may have changed
        for note in notes:
            await self._end_runs_of_other_boots(note.boot, note.at)
            await (self._on_prolog(note) if note.is_prolog else self._on_epilog(note))
        await self._end_runs_of_other_boots(processes.boot_id(), datetime.now(UTC))

    async def review(self, run: JobRun, needed_at: datetime | None = None) -> None:
        """Asks Slurm about a run, and confirms or ends it.

        `needed_at` is when the run's cards, or its job's id, went to another run.
        """
        now = datetime.now(UTC)
        try:
            status = await self._slurm.status(run.number)
            ours = status if status and self._describes(status, run) else None
            if ours and ours.is_running and not run.epilog and await self._is_here(ours):
                self._records.change(run.job.task, last_seen_at=now, restarts=ours.restarts)
                await self._confirm(run, needed_at or now)
                return
        except NoAnswer:
            if (epilog := run.epilog) and (
                needed_at or epilog.exit_status or now - epilog.at > ANSWER_WAIT
            ):
                self._records.end(run.job.task, runs.ending(run, None, now, requeued=False))
            return
        if not self._is_over(run, status, now, is_needed=bool(needed_at)):
            return
        latest = needed_at or now
        if status and not ours and status.is_running and status.start:
            latest = min(latest, max(status.start, run.alive_at))
        requeued = bool(status and not ours and (status.restarts or status.is_waiting))
        ours = ours or runs.closest(await self._slurm.past_runs(run.number), run)
        self._records.end(run.job.task, runs.ending(run, ours, latest, requeued=requeued))

    async def find_missed(self) -> bool:
        """Records the running jobs that left no note. False if it is too early to be sure."""
        is_sure = self._records.since is not None
        for status in await self._slurm.running_on(self._node.name):
            run = self._records.running().get(spool.task_name(status.job))
            if not (status.start and status.is_running) or (run and runs.describes(status, run)):
                continue
            if datetime.now(UTC) - status.start < PROLOG_WAIT:
                is_sure = False
                continue
            if run:
                await self.review(run)
            await self._begin_without_prolog(status, None)
        return is_sure

    async def _learn_name(self, notes: list[Note]) -> None:
        if names := [note.node for note in notes if note.node]:
            self._node.learn_name(names[-1])
            return
        with suppress(NoAnswer):  # an older script omits the name, but a one-node job shows it
            for note in [note for note in notes if note.is_prolog][-1:]:
                status = await self._slurm.status(note.job)
                if status and self._describes(status, self._run_of(note)):
                    names = [] if status.is_completing else await self._slurm.names(status.nodes)
                    if len(names) == 1:
                        self._node.learn_name(names[0])

    def _run_of(self, prolog: Note) -> JobRun:
        claim = prolog.claim(self._node.ledger_name)
        job = ObservedJob(claim, prolog.task, prolog.user, (), prolog.at, prolog.account)
        return JobRun(job, prolog.boot, prolog.restarts)

    async def _on_prolog(self, note: Note) -> None:
        run = self._run_of(note)
        if run.job.id in self._records:
            return
        if earlier := self._records.running().get(note.task):
            is_same_run = note.restarts in (None, earlier.restarts) and not earlier.epilog
            if earlier.job.began_at >= note.at or (is_same_run and not earlier.had_prolog):
                return
            await self.review(earlier, note.at)
            # Whatever Slurm says, a second prolog means that the first run is over.
            ending = runs.ending(earlier, None, note.at, requeued=bool(note.restarts))
            self._records.end(note.task, ending)
        await self._add(*await self._with_cards(run, note))

    async def _on_epilog(self, note: Note) -> None:
        if note.task not in self._records.running() and note.indexes:
            with suppress(NoAnswer):
                status = await self._slurm.status(note.job)
                if status and not (status.is_running or status.is_waiting):
                    await self._begin_without_prolog(status, note)
        run = self._records.running().get(note.task)
        if run and run.job.began_at < note.at and not run.epilog:
            self._records.change(note.task, epilog=note)
            await self.review(replace(run, epilog=note))

    async def _begin_without_prolog(self, status: JobStatus, epilog: Note | None) -> None:
        task, start, since = spool.task_name(status.job), status.start, self._records.since
        until = epilog.at if epilog else datetime.now(UTC)
        if not (start and since and max(start, since) < until) or task in self._records.running():
            return
        ended = [(job, job.ended_at) for job in self._records.ended() if job.ended_at]
        claim = claim_id(self._node.ledger_name, status.job, start)
        if claim in self._records or any(job.task == task and at > start for job, at in ended):
            return
        user = epilog.user if epilog else one_line(status.user)[:200]
        account = epilog.account if epilog else await self._slurm.account(status.job)
        job = ObservedJob(claim, task, user, (), start, account)
        boot = epilog.boot if epilog else processes.boot_id()
        run = JobRun(job, boot, status.restarts, had_prolog=False)
        run, held = await self._with_cards(run, epilog)
        # Slurm's times are whole seconds, so the start could seem to precede the last holder's end.
        vacated = [
            at
            for job, at in ended
            if at < until
            and any(u in held and WHOLE in (held[u], job.share * WHOLE) for u in job.gpus)
        ]
        began_at = max(start, since, *vacated)
        await self._add(replace(run, job=replace(job, began_at=began_at)), held)

    async def _with_cards(self, run: JobRun, note: Note | None) -> tuple[JobRun, GpuShares]:
        listed = note.indexes if note else []
        held = dict.fromkeys(listed, WHOLE) if note and self._node.is_prolog_complete else None
        with suppress(NoAnswer):
            status = await self._slurm.status(run.number) if held is None else None
            if status and self._describes(status, run):
                run = replace(run, restarts=status.restarts)
                held = await self._allocated_shares(run.number, listed)
        if held is not None:
            return replace(run, is_confirmed=True), self._node.by_uuid(run.number, held)
        mps = note.mps if note else None
        held = dict.fromkeys(listed, share_of(mps, 100) if mps is not None else WHOLE)
        doubt = UNCONFIRMED if mps is None else None
        return replace(run, doubt=doubt), self._node.by_uuid(run.number, held)

    async def _allocated_shares(self, job: int, listed: list[int]) -> dict[int, int] | None:
        allocation = await self._slurm.allocation(job, self._node.name)
        return shares.of(allocation, listed, self._node.cards) if allocation else None

    async def _confirm(self, run: JobRun, at: datetime) -> None:
        if not run.is_confirmed and (held := await self._allocated_shares(run.number, [])):
            self._records.change(run.job.task, is_confirmed=True)
            self._records.correct(run.job.task, self._node.by_uuid(run.number, held), at)
            self._records.change(run.job.task, doubt=None)

    async def _add(self, run: JobRun, held: GpuShares) -> None:
        """Slurm gave the run these cards, so runs that seem to fill them are over or smaller."""
        task, at = run.job.task, run.job.began_at
        for other in sorted(self._records.conflicting(task, held), key=lambda s: not s.epilog):
            if other in self._records.conflicting(task, held):
                await self.review(other, at)
        self._records.add(run, held)
        others = self._records.conflicting(task, held)
        both = [*others, self._records.running()[task]] if others else []
        if all(each.job.share < 1 or self._least_share(each) for each in both):
            for each in both:
                if least := self._least_share(each):
                    self._records.correct(each.job.task, least, at)
                    self._records.change(each.job.task, doubt=LEAST_SHARE)

    def _least_share(self, run: JobRun) -> GpuShares | None:
        """The smallest share of a shareable card, for a run that was guessed to have it whole."""
        if run.is_confirmed or run.job.share < 1 or len(run.job.gpus) != 1:
            return None
        least = self._node.least_share(run.job.gpus[0])
        return {run.job.gpus[0]: least} if least else None

    def _describes(self, status: JobStatus, run: JobRun) -> bool:
        later = (n for n in self._notes.get(run.number, ()) if n.at > run.job.began_at)
        is_rerun = run.had_prolog and any(note.is_prolog for note in later)
        return runs.describes(status, run) and not (status.is_waiting or is_rerun)

    async def _is_here(self, status: JobStatus) -> bool:
        """Whether the job still has this node, since a job can be shrunk."""
        names = await self._slurm.names(status.nodes) if self._node.is_name_known else []
        return not names or self._node.name in names

    def _is_over(
        self, run: JobRun, status: JobStatus | None, now: datetime, is_needed: bool
    ) -> bool:
        """Whether a run that Slurm does not show as running here can be ended now."""
        if status and status.is_completing and not is_needed:
            return bool(run.epilog and now - run.epilog.at > COMPLETING_WAIT)
        if run.epilog:
            return True
        if status is None and now - run.alive_at < FORGOTTEN_WAIT:
            return False
        # Wait for the run's epilog if it is later in the notes, or has run while we asked.
        return not (
            _has_epilog(run, self._notes.get(run.number, []))
            or _has_epilog(run, [note for _, note in spool.notes(self._directory)])
        )

    async def _end_runs_of_other_boots(self, boot: str, latest: datetime) -> None:
        latest = min(latest, processes.boot_time())
        for task, run in self._records.running().items():
            if run.boot in (boot, processes.boot_id()):
                continue
            if run.epilog:
                await self.review(run, latest)
                continue
            ending = Ending(latest, cause="reboot", is_exact=False)
            with suppress(NoAnswer):
                status = await self._slurm.status(run.number)
                past = [status] if status else await self._slurm.past_runs(run.number)
                # For a failed node, Slurm's end time is only when it gave up on the node.
                last = runs.closest([r for r in past if r.has_ended], run)
                if last and last.end and last.end < latest and last.state != "NODE_FAIL":
                    ending = runs.ending(run, last, latest, requeued=False)
            self._records.end(task, ending)


def _has_epilog(run: JobRun, notes: list[Note]) -> bool:
    later = (note for note in notes if note.job == run.number and note.at > run.job.began_at)
    return next((not note.is_prolog for note in later), False)
