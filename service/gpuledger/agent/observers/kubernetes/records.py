"""The pods' claims, kept in the journal until the service has their ends. A stored format."""

from datetime import datetime
from time import monotonic

from msgspec import Struct, field

from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.journal.task_record import UsageTotals
from gpuledger.agent.observers.job_claims import GpuShares
from gpuledger.agent.observers.kubernetes.devices import Match
from gpuledger.agent.observers.kubernetes.look import Device, PodName
from gpuledger.agent.observers.kubernetes.sight import Sight
from gpuledger.api.requests.reports import MAX_OBSERVED_JOBS, ObservedJob, ObservedJobs

SAVE_SECONDS = 30  # for totals and last sightings, which change at every look


class PodRun(Struct, eq=False):
    """One pod's time with GPUs on this node, in one boot."""

    name: PodName
    devices: frozenset[Device]
    boot: str
    first_seen_at: datetime
    last_seen_at: datetime  # in the kubelet's list, or by a process
    uid: str | None = None
    task: str | None = None  # None while it waits to be recorded, for its uid, owner and start
    owner: str | None = None
    matches: list[tuple[Device, Match]] = []  # kept, so that a card that vanishes stays the pod's
    claims: list[str] = []  # those that are open
    missing_since: datetime | None = None
    seen_by_uid_at: datetime | None = None  # the kubelet lists only names, which are used again

    def note_seen(self, at: datetime, *, by_uid: bool) -> None:
        self.last_seen_at, self.missing_since = at, None
        if by_uid:
            self.seen_by_uid_at = at

    def unmatched(self) -> frozenset[Device]:
        return self.devices.difference(device for device, _ in self.matches)

    def unsettled(self) -> frozenset[Device]:
        """Its devices whose card, or whose share of it, is not known."""
        return self.devices.difference(device for device, match in self.matches if match.replicas)


class Vacated(Struct, frozen=True):
    """A holding that has ended, so that the next is not dated into it."""

    uid: str | None
    devices: frozenset[Device]
    held: GpuShares
    at: datetime


class Saved(Struct):
    runs: list[PodRun] = []
    jobs: dict[str, ObservedJob] = {}  # by claim, oldest first
    totals: dict[str, UsageTotals] = {}  # of the open claims
    vacated: list[Vacated] = []
    sight: Sight = field(default_factory=Sight)

    def devices(self) -> frozenset[Device]:
        return frozenset[Device]().union(*(run.devices for run in self.runs))


class PodRecords:
    def __init__(self, journal: Journal) -> None:
        self.saved = journal.load("pods", Saved) or Saved()
        self._journal = journal
        self._written: object = None
        self._written_at = 0.0

    def jobs(self) -> list[ObservedJob]:
        return list(self.saved.jobs.values())

    def save(self, *, now: bool = False) -> None:
        saved = self.saved
        gist = self.jobs(), len(saved.runs), saved.sight.silences
        if now or gist != self._written or monotonic() - self._written_at > SAVE_SECONDS:
            self._journal.store_durably("pods", saved)  # the kubelet forgets a pod that has ended
            self._written, self._written_at = gist, monotonic()

    def _may_omit_a_claim(self) -> bool:
        """A new journal can follow a lost one, whose pods it must first find again."""
        began = self.saved.sight.first_believed_at
        return not began or any(not r.task and r.first_seen_at <= began for r in self.saved.runs)

    def report(self) -> ObservedJobs | None:
        """Oldest first. The service ends a claim that is omitted, unless a silence lasts."""
        silences = self.saved.sight.silences
        if self._may_omit_a_claim() and all(silence.end for silence in silences):
            return None
        return ObservedJobs(tuple(self.jobs()[:MAX_OBSERVED_JOBS]), silences)

    def acknowledge(self, report: ObservedJobs) -> None:
        for job in report.jobs:
            if job.ended_at:
                del self.saved.jobs[job.id]
        self.saved.sight.acknowledge(report.silences)
