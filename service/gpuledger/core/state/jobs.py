"""The jobs that are not over, as the log has them. Finished jobs are only in the history."""

from collections import Counter
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.core.model.attempt import AttemptId, Ending
from gpuledger.core.model.job import JobSpec, Member, Stop, Tally
from gpuledger.core.state.sparse import add_count, drop_member


class Attempt(Struct, frozen=True):
    """An attempt from its `claim.queued` until the job has taken note of its end."""

    member: Member
    first_claim: str  # its only claim, or its gang's id
    claims: tuple[str, ...]  # those that are live
    endings: tuple[Ending, ...] = ()  # of the others, oldest first
    has_started: bool = False
    cancelled: Ending | None = None
    found_success: Ending | None = None  # a runner has read in the markers that it has run, whole


class Job(Struct):
    """Unlike the other records it is edited in place, since an array's collections can be large.

    Each member is in one place: not yet taken, in `again`, in `attempts`, or counted in `tally`.
    """

    id: str
    spec: JobSpec
    taken: int = 0  # how many of the indexes, in order, have been dealt with
    skipped: set[int] = set()  # later indexes that have been dealt with out of turn
    again: dict[int, Member] = {}  # by index: the members that wait for another attempt
    attempts: dict[int, Attempt] = {}
    tally: Tally = Tally()
    stop: Stop | None = None
    after: str | None = None  # the job whose success it still waits for
    queued_claim: str | None = None  # a job has one claim in the queue at most
    age: int | None = None  # the position of its first claim, which all later ones inherit
    has_started: bool = False
    faults: dict[str, tuple[datetime, Ending]] = {}  # by node: when and why it failed the job
    not_before: datetime | None = None  # it is paused, since every node has failed it
    start_by: datetime | None = None
    avoids_until: datetime | None = None  # when to replace a queued claim that avoids some nodes

    @property
    def untaken(self) -> int:
        return len(self.spec.indexes) - self.taken - len(self.skipped)

    @property
    def wakes_at(self) -> datetime | None:
        return min(filter(None, (self.start_by, self.not_before, self.avoids_until)), default=None)

    def is_untaken(self, index: int) -> bool:
        indexes = self.spec.indexes
        is_later = index in indexes and indexes.place_of(index) >= self.taken
        return is_later and index not in self.skipped

    def next_member(self) -> Member | None:
        """Members that have been tried go before those that have not."""
        if self.again:
            return next(iter(self.again.values()))
        untaken = (i for i in self.spec.indexes.from_place(self.taken) if i not in self.skipped)
        return next(map(Member, untaken), None)

    def take(self, index: int) -> Member | None:
        """Remove a member from those that wait for an attempt. None if it is not among them."""
        if not self.is_untaken(index):
            return self.again.pop(index, None)
        self.skipped.add(index)
        for following in self.spec.indexes.from_place(self.taken):
            if following not in self.skipped:
                break
            self.skipped.remove(following)
            self.taken += 1
        return Member(index)

    def attempt_id(self, member: Member) -> AttemptId:
        return AttemptId(self.id, None if self.spec.array is None else member.index, member.attempt)

    def copy(self) -> "Job":
        collections = ("skipped", "again", "attempts", "faults")
        return replace(self, **{name: getattr(self, name).copy() for name in collections})


class Jobs:
    def __init__(self) -> None:
        self.live: dict[str, Job] = {}
        self.by_name: dict[str, dict[str, Job]] = {}  # task -> owner -> job
        self.counts: Counter[str] = Counter()  # by owner
        self.dependents: dict[str, dict[str, Job]] = {}  # by the id of the job that they wait for
        self.timed: dict[str, Job] = {}  # those that may have a `wakes_at`

    def add(self, job: Job) -> None:
        self.live[job.id] = self.by_name.setdefault(job.spec.task, {})[job.spec.owner] = job
        add_count(self.counts, job.spec.owner, 1)
        if job.after:
            self.dependents.setdefault(job.after, {})[job.id] = job
        if job.wakes_at:
            self.timed[job.id] = job

    def remove(self, job: Job) -> None:
        del self.live[job.id]
        drop_member(self.by_name, job.spec.task, job.spec.owner)
        add_count(self.counts, job.spec.owner, -1)
        self.timed.pop(job.id, None)
        self.end_dependency(job)

    def end_dependency(self, job: Job) -> None:
        if job.after:
            drop_member(self.dependents, job.after, job.id)
        job.after = None

    def named(self, task: str, owner: str) -> Job | None:
        return self.by_name.get(task, {}).get(owner)

    def of_claim(self, attempt: AttemptId | None, owner: str) -> Job | None:
        """The live job of a claim. A node's report can name any job, so the owner must match."""
        job = self.live.get(attempt.job) if attempt else None
        return job if job and job.spec.owner == owner else None

    def due(self, now: datetime) -> list[Job]:
        """The jobs for which a time has come."""
        return [job for job in self.timed.values() if (at := job.wakes_at) and at <= now]
