"""Keeps a pod's claims in step with the devices that it has."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime

from msgspec.structs import replace

from gpuledger.agent.journal.task_record import UsageTotals
from gpuledger.agent.observers import job_claims
from gpuledger.agent.observers.job_claims import Ending, GpuShares
from gpuledger.agent.observers.kubernetes.look import Device
from gpuledger.agent.observers.kubernetes.records import PodRun, Saved, Vacated
from gpuledger.api.requests.reports import MAX_OBSERVED_JOBS, ObservedJob
from gpuledger.core.model.fields import WHOLE, thousandths

UNKNOWN_OWNER = "(unknown)"
WENT_ON = "the pod went on under another claim, as its share or owner changed"
LEAST_SHARE = "the kubelet did not list the card's replicas, so this counts as the least share"


class Holdings:
    def __init__(self, node: str, saved: Saved) -> None:
        self.managed: Collection[str] = ()  # the UUIDs of the agent's cards
        self._node = node
        self._saved = saved

    def shares(self, run: PodRun) -> GpuShares:
        """Replicas are parts of their card. Pods with one ResourceClaim split its cards evenly."""
        held: GpuShares = {}
        for match, count in Counter(match for _, match in run.matches).items():
            device = next(device for device, its in run.matches if its == match)
            parts = match.replicas or WHOLE * count
            if device.claim:
                count, parts = 1, 1 + len(self.sharers(run, device))
            held[match.uuid] = min(
                held.get(match.uuid, 0) + job_claims.share_of(count, parts), WHOLE
            )
        return held

    def sharers(self, run: PodRun, *devices: Device) -> list[PodRun]:
        """The other recorded pods that have any of these devices by the same ResourceClaim."""
        claimed = {device for device in devices if device.claim}
        others = self._saved.runs if claimed else ()
        return [
            other for other in others if other is not run and other.task and claimed & other.devices
        ]

    def collides(self, run: PodRun, devices: frozenset[Device], held: GpuShares) -> bool:
        """Whether the run cannot rightly have had its GPUs at the same time as this holding."""
        own = self.shares(run)
        return bool(run.devices & devices) or any(
            WHOLE in (own[uuid], held[uuid]) for uuid in own.keys() & held.keys()
        )

    def earliest_start(self, run: PodRun) -> list[datetime]:
        """Kubernetes gives whole seconds, so a start could seem to precede an earlier end."""
        saved = self._saved
        ends = [
            each.at
            for each in saved.vacated
            if (run.uid and each.uid == run.uid) or self.collides(run, each.devices, each.held)
        ]
        shared = (claim for other in self.sharers(run, *run.devices) for claim in other.claims)
        return [*ends, *(saved.jobs[claim].began_at for claim in shared)]

    def settle(self, run: PodRun, at: datetime) -> None:
        """The log is never rewritten, so a claim that is no longer right gets a successor."""
        owner, held = run.owner or UNKNOWN_OWNER, self.shares(run)
        for job in [self._saved.jobs[claim] for claim in run.claims]:
            if job.owner == owner and all(held.get(u) == thousandths(job.share) for u in job.gpus):
                held = {uuid: share for uuid, share in held.items() if uuid not in job.gpus}
            else:
                at = max(at, job.began_at)
                self._end(run, job, Ending(at, note=WENT_ON, cause="lost"))
        held = {uuid: held[uuid] for uuid in sorted(held) if uuid in self.managed}
        # An agent that has lost its journal makes the same id. The boot's id keeps another
        # node's agent from making it too, which the service would take for a repeat.
        what = run.task, run.name, owner, at.timestamp(), held
        claim = job_claims.claim_id(self._node, run.boot, *what)
        while claim in self._saved.jobs:
            claim = job_claims.claim_id(claim)
        job = ObservedJob(claim, run.task or "", owner, (), at, run.name.namespace, pod_uid=run.uid)
        for part in job_claims.by_share(job, held):
            self._saved.jobs[part.id], self._saved.totals[part.id] = part, UsageTotals()
            run.claims.append(part.id)

    def end(self, run: PodRun, ending: Ending) -> None:
        jobs = [self._saved.jobs[claim] for claim in run.claims]
        for job in jobs:
            self._end(run, job, ending)
        self._saved.runs.remove(run)
        for other in self.sharers(run, *run.devices):
            self.settle(other, max([ending.at, *(job.began_at for job in jobs)]))

    def _end(self, run: PodRun, job: ObservedJob, ending: Ending) -> None:
        saved = self._saved
        doubt = LEAST_SHARE if run.unsettled() != run.unmatched() else None
        job = job_claims.ended(job, ending, run.last_seen_at, doubt)
        saved.jobs[job.id] = replace(job, summary=saved.totals.pop(job.id).summary())
        run.claims.remove(job.id)
        held = dict.fromkeys(job.gpus, thousandths(job.share))
        saved.vacated.append(Vacated(run.uid, run.devices, held, job.ended_at or ending.at))
        del saved.vacated[:-MAX_OBSERVED_JOBS]
