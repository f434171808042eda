"""The jobs' claims, kept in the journal until the service has their ends. A stored format."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.observers import job_claims
from gpuledger.agent.observers.job_claims import Ending, GpuShares, by_share, claim_id
from gpuledger.agent.observers.slurm.spool import Note
from gpuledger.api.requests.reports import MAX_OBSERVED_JOBS, ObservedJob, ObservedJobs
from gpuledger.core.model.fields import WHOLE, thousandths


class JobRun(Struct, frozen=True):
    """One run of a Slurm job on this node. A requeued job has several."""

    job: ObservedJob
    boot: str
    restarts: int | None = None  # Slurm's restart count, which tells the job's runs apart
    is_confirmed: bool = False  # Slurm has said which cards the run has, and how much of them
    doubt: str | None = None  # until it is confirmed, a note on what was guessed
    had_prolog: bool = True
    last_seen_at: datetime | None = None
    epilog: Note | None = None  # set once the run has ended, until Slurm says how

    @property
    def number(self) -> int:
        return int(self.job.task.rpartition("-")[2])

    @property
    def alive_at(self) -> datetime:
        return self.last_seen_at or self.job.began_at


class JobRecords:
    """A run has one claim for each size of share that it holds, which is nearly always one."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._runs = journal.load("jobs", dict[str, JobRun]) or {}
        self._saved = dict(self._runs)
        self._sent = set(self._runs)  # the service may have these, so only their ends can change
        # The last ends that the service has stored.
        self._ended = journal.load("slurm-ended", list[ObservedJob]) or []
        # When this journal was first reported. The service may already have earlier jobs.
        self.since = journal.load("slurm-since", datetime)

    def __contains__(self, claim: str) -> bool:
        return claim in self._runs

    def jobs(self) -> list[ObservedJob]:
        return [run.job for run in self._runs.values()]

    def ended(self) -> list[ObservedJob]:
        return [job for job in (*self._ended, *self.jobs()) if job.ended_at]

    def running(self) -> dict[str, JobRun]:
        """The runs that have not ended, by task name."""
        return {run.job.task: run for run in self._runs.values() if not run.job.ended_at}

    def held_by(self, task: str) -> GpuShares:
        return {u: thousandths(r.job.share) for r in self._live_claims(task) for u in r.job.gpus}

    def conflicting(self, task: str, held: GpuShares) -> list[JobRun]:
        """The other runs on any card that would be over-full if this task held `held`."""
        others = [r for r in self._runs.values() if not r.job.ended_at and r.job.task != task]
        used = Counter(held)
        for run in others:
            used.update(dict.fromkeys(run.job.gpus, thousandths(run.job.share)))
        return [r for r in others if any(u in held and used[u] > WHOLE for u in r.job.gpus)]

    def add(self, run: JobRun, held: GpuShares) -> None:
        for job in by_share(run.job, held):
            self._runs.setdefault(job.id, replace(run, job=job))

    def change(self, task: str, **fields: Any) -> None:
        for run in self._live_claims(task):
            self._runs[run.job.id] = replace(run, **fields)

    def correct(self, task: str, held: GpuShares, at: datetime) -> None:
        """Changes a run's GPUs. The log is never rewritten, so a sent claim gets a successor."""
        if not held or held == self.held_by(task):
            return
        claims = self._live_claims(task)
        job = claims[0].job
        if any(run.job.id in self._sent for run in claims):
            at = max(at, job.began_at)
            note = "the job went on under another claim, with its GPUs or share corrected"
            self.end(task, Ending(at, note=note, cause="lost"))
            job = replace(job, id=claim_id(job.id, at), began_at=at)
        else:
            for run in claims:
                del self._runs[run.job.id]
        self.add(replace(claims[0], job=job), held)

    def end(self, task: str, ending: Ending) -> None:
        for run in self._live_claims(task):
            job = job_claims.ended(run.job, ending, run.alive_at, run.doubt)
            self._runs[job.id] = replace(run, job=job, epilog=None)

    def save(self) -> None:
        """Syncs to disk: once the notes are deleted, this is the only copy of unsent jobs."""
        if self._runs != self._saved:
            self._journal.store_durably("jobs", self._runs)
            self._saved = dict(self._runs)

    def report(self) -> ObservedJobs:
        """Oldest first, because the service records a known job as lost if a list omits it."""
        jobs = self.jobs()[:MAX_OBSERVED_JOBS]
        self._sent.update(job.id for job in jobs)
        return ObservedJobs(tuple(jobs))

    def acknowledge(self, report: ObservedJobs) -> None:
        if self.since is None:
            self.since = datetime.now(UTC)
            self._journal.store("slurm-since", self.since)
        if ended := [job for job in report.jobs if job.ended_at]:
            self._ended = [*self._ended, *ended][-MAX_OBSERVED_JOBS:]
            self._journal.store("slurm-ended", self._ended)
        for job in ended:
            del self._runs[job.id]
            self._sent.discard(job.id)

    def _live_claims(self, task: str) -> list[JobRun]:
        return [r for r in self._runs.values() if r.job.task == task and not r.job.ended_at]
