"""Decides from each look which pods have begun and which have ended."""

from datetime import datetime, timedelta

from gpuledger.agent.observers.job_claims import Ending, claim_id
from gpuledger.agent.observers.kubernetes.devices import CardFinder
from gpuledger.agent.observers.kubernetes.holdings import Holdings
from gpuledger.agent.observers.kubernetes.look import Device, Listing, Look, Pod, PodName
from gpuledger.agent.observers.kubernetes.records import PodRun, Saved
from gpuledger.agent.observers.kubernetes.sight import Weight

# How long a new pod is kept back, for what is not yet known of it. Its times do not suffer.
NODE_WAIT, API_WAIT = timedelta(seconds=3), timedelta(seconds=10)
STATUS_WAIT = timedelta(seconds=30)  # for the API server to say how a pod ended
START_SLACK = timedelta(seconds=5)  # by which a pod's start time can follow its first listing

DELETED = "deleted before Kubernetes said how it ended"
CHANGED = "the pod went on under another claim, with other devices"
UNTOLD = "Kubernetes did not say how it ended"


class Tracker:
    def __init__(self, saved: Saved, finder: CardFinder, holdings: Holdings) -> None:
        self._saved = saved
        self._finder = finder
        self._holdings = holdings

    def take(self, look: Look) -> None:
        runs, sight = self._saved.runs, self._saved.sight
        weight = sight.weigh(look.listing, look.at)
        if look.listing:
            self._note_listed(look.listing, look)
        if weight != "none":
            self._note_running(look)
        for run in list(runs):
            self._learn(run, look)
        endings = [(run, e) for run in runs if run.task and (e := self._ending(run, look, weight))]
        for run, ending in sorted(endings, key=lambda each: each[1].at):
            self._holdings.end(run, ending)
        self._record([run for run in runs if not run.task and self._is_ready(run, look)], look)
        is_whole = weight != "none" or all(run.last_seen_at == look.at for run in runs)
        has_seen = look.listing is not None and is_whole
        sight.note_look(look.at, has_seen=has_seen, longest=look.longest_pause)

    def _note_listed(self, listing: Listing, look: Look) -> None:
        newest_first: dict[PodName, list[PodRun]] = {}
        for each in reversed(self._saved.runs):
            newest_first.setdefault(each.name, []).append(each)
        # These stay GPUs even if their cards or their ResourceSlices can no longer be read.
        gpus = self._saved.devices()
        for name, listed in listing.pods.items():
            known, pod = newest_first.get(name, []), look.by_name.get(name)
            devices = frozenset(d for d in listed if d in gpus or self._finder.is_gpu(d))
            if not devices:
                continue
            if run := next((run for run in known if _is_listed_as(run, devices, pod, look)), None):
                run.note_seen(look.at, by_uid=bool(pod and pod.uid == run.uid))
                run.devices |= devices
            elif not (pod and pod.is_over and self._has_ended(pod)):
                self._saved.runs.append(PodRun(name, devices, look.boot, look.at, look.at))
                for earlier in known:
                    if pod and _was_taken_for(pod, earlier):
                        earlier.last_seen_at = earlier.seen_by_uid_at or earlier.first_seen_at

    def _note_running(self, look: Look) -> None:
        """The kubelet stops listing a pod that is deleted by force before it has killed it."""
        runs = (run for run in self._saved.runs if run.uid and run.boot == look.boot)
        unlisted = [run for run in runs if run.last_seen_at != look.at]
        running = look.running() if unlisted else ()
        for run in unlisted:
            if run.uid in running:
                run.note_seen(look.at, by_uid=True)

    def _learn(self, run: PodRun, look: Look) -> None:
        """Finds the run's uid, owner and cards, where those are still unknown."""
        if run.uid and run.owner and not run.unsettled():
            return
        owner, matches = run.owner, run.matches
        if not run.uid and (named := look.by_name.get(run.name)):
            self._identify(run, named, look)
        pod = look.by_uid.get(run.uid or "")
        run.owner = run.owner or (pod.owner if pod else None)
        found = {each: match for each in run.unsettled() if (match := self._finder.match(each))}
        run.matches = list((dict(run.matches) | found).items())
        if not run.task or (run.owner, run.matches) == (owner, matches):
            return
        only_adds_cards = run.owner == owner and set(matches) <= set(run.matches)
        if only_adds_cards or not run.claims:
            self._settle(run, self._start_of(run, look))
        elif run.last_seen_at == look.at and not (pod and pod.ending):  # or it would end too late
            self._settle(run, look.at)

    def _identify(self, run: PodRun, pod: Pod, look: Look) -> None:
        """Takes the uid of the pod of the run's name, unless that is an earlier or a later pod."""
        if pod.started_at and pod.started_at > run.last_seen_at + START_SLACK:
            return
        if run.task and _began_later(pod, run):
            return
        has_waited = look.at - run.first_seen_at >= API_WAIT
        runs = self._saved.runs
        if other := next((r for r in runs if (r.uid, r.boot) == (pod.uid, run.boot)), None):
            is_it = has_waited and not (run.task or pod.is_over)  # with its devices replaced
        elif pod.started_at is None:  # known by its log folder, which outlasts it
            is_it = pod.uid in look.running()
        elif pod.is_over:
            is_it = not self._has_ended(pod) and (has_waited or run.last_seen_at < look.at)
        else:
            is_it = True
        if is_it:
            run.uid = pod.uid
            if other:
                self._holdings.end(other, Ending(run.first_seen_at, note=CHANGED, cause="lost"))

    def _has_ended(self, pod: Pod) -> bool:
        return any(each.uid == pod.uid for each in self._saved.vacated)

    def _is_ready(self, run: PodRun, look: Look) -> bool:
        is_known = run.owner if look.expects_api else run.uid or not look.has_log_folders
        wait = API_WAIT if look.expects_api else NODE_WAIT
        if (not is_known or run.unsettled()) and abs(look.at - run.first_seen_at) < wait:
            return False
        # The last holder of its GPUs must first be found to have ended, or to be running on.
        unseen = (
            other for other in self._saved.runs if other.task and other.last_seen_at != look.at
        )
        return not any(self._collide(run, other) for other in unseen)

    def _collide(self, run: PodRun, other: PodRun) -> bool:
        return self._holdings.collides(run, other.devices, self._holdings.shares(other))

    def _record(self, runs: list[PodRun], look: Look) -> None:
        for run in runs:  # first, so that pods that share a claim count each other
            run.task = task_name(run.name, run.uid or claim_id(run.name, run.first_seen_at))
        for run, at in [(run, self._start_of(run, look)) for run in runs]:
            self._settle(run, at)

    def _settle(self, run: PodRun, at: datetime) -> None:
        """First the pods that must make room for it on a shared ResourceClaim."""
        for other in self._holdings.sharers(run, *run.devices):
            if other.claims:
                self._holdings.settle(other, at)
        self._holdings.settle(run, at)

    def _start_of(self, run: PodRun, look: Look) -> datetime:
        pod = look.by_uid.get(run.uid or "")
        start = min(run.first_seen_at, (pod and pod.started_at) or run.first_seen_at)
        booted = [look.booted_at] if run.boot == look.boot else []
        return min(look.at, max([start, *booted, *self._holdings.earliest_start(run)]))

    def _ending(self, run: PodRun, look: Look, weight: Weight) -> Ending | None:
        pod = look.by_uid.get(run.uid or "")
        told = pod and pod.ending
        if run.boot != look.boot and not (told and told.is_exact and told.at < look.booted_at):
            return Ending(look.booted_at, cause="reboot", is_exact=False)
        if told and told.is_exact:
            return told
        if run.last_seen_at == look.at or weight == "none":
            return None
        since = run.missing_since = run.missing_since or look.at
        may_be_told = look.expects_api and (not look.is_api_current or (pod and not pod.is_over))
        wait = STATUS_WAIT if may_be_told else timedelta()  # and always for a second look
        if weight != "full" or abs(look.at - since) <= wait:
            return None
        waiting = (other for other in self._saved.runs if not other.task)
        taken = [self._start_of(other, look) for other in waiting if self._collide(other, run)]
        note = (told and told.note) or (DELETED if pod and pod.is_deleted else UNTOLD)
        return Ending(max(run.last_seen_at, min([since, *taken])), note=note, is_exact=False)


def task_name(name: PodName, uid: str) -> str:
    """The start of the uid tells apart the pods that have had one name."""
    return f"{name.name[:120]}@{uid[:8]}"


def _is_listed_as(run: PodRun, devices: frozenset[Device], pod: Pod | None, look: Look) -> bool:
    if run.boot != look.boot or not _may_have(run, devices):
        return False
    if pod is None:
        return True
    if not run.uid:
        return not (run.task and _began_later(pod, run))
    return pod.uid == run.uid or (pod.started_at is None and pod.uid not in look.running())


def _may_have(run: PodRun, devices: frozenset[Device]) -> bool:
    """An admitted pod's devices never change, but DRA's are listed only while they are prepared."""
    if run.devices <= devices and not (run.uid or run.task):
        return True  # it was listed while its containers got theirs, one at a time
    is_nested = run.devices <= devices or devices <= run.devices
    return is_nested and all(device.claim for device in run.devices ^ devices)


def _was_taken_for(pod: Pod, run: PodRun) -> bool:
    """Whether the run's last sighting, by name alone, can have been of this later pod."""
    is_another = pod.uid != run.uid if run.uid else _began_later(pod, run)
    return bool(is_another and pod.started_at and pod.started_at < run.last_seen_at)


def _began_later(pod: Pod, run: PodRun) -> bool:
    return bool(pod.started_at and pod.started_at > run.first_seen_at + START_SLACK)
