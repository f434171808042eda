"""Looks at the kubelet at intervals and whenever a pod changes, and reports the pods' claims."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from time import monotonic

from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.journal.task_record import UsageTotals
from gpuledger.agent.observers.kubernetes import devices, host
from gpuledger.agent.observers.kubernetes.api_watch import ApiWatch, KnownPods
from gpuledger.agent.observers.kubernetes.holdings import Holdings
from gpuledger.agent.observers.kubernetes.kubelet import Kubelet, NoAnswer
from gpuledger.agent.observers.kubernetes.look import Device, Listing, Look, PodName
from gpuledger.agent.observers.kubernetes.records import PodRecords, PodRun
from gpuledger.agent.observers.kubernetes.tracker import Tracker, task_name
from gpuledger.agent.observers.observer import UNSURE, Owner
from gpuledger.agent.observers.reporter import Reporter
from gpuledger.agent.service.client import Service
from gpuledger.agent.system import processes
from gpuledger.agent.system.processes import Process
from gpuledger.agent.system.text import printable
from gpuledger.api.agent_socket import Trouble
from gpuledger.api.requests.reports import ObservedJob
from gpuledger.client.kubernetes_api import KubeApi, KubeApiFailed
from gpuledger.concurrency import first_to_end, within
from gpuledger.core.model.fields import Scheduler

LEAST_PAUSE_SECONDS = 0.2  # the kubelet's limit on calls is shared with other programs
CALM_INTERVALS = 5  # between looks, while no pod changes
SLACK_SECONDS = 3  # by which a look may be late before the time since the last one is unconfirmed
ASK_AGAIN_SECONDS = 15  # about devices that still match no card

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KubernetesSettings:
    node: str
    interval: float
    kubelet_socket: Path
    pod_logs: Path
    sysfs: Path
    owner_key: str | None


class KubernetesObserver:
    scheduler: Scheduler = "kubernetes"

    def __init__(
        self,
        settings: KubernetesSettings,
        api: KubeApi | None,
        journal: Journal,
        hardware: Hardware,
    ) -> None:
        self.troubles: tuple[Trouble, ...] = ()
        self._settings = settings
        self._hardware = hardware
        self._kubelet = Kubelet(settings.kubelet_socket)
        self._log_folders = host.LogFolders(settings.pod_logs)
        self._pods = KnownPods(settings.owner_key)
        self._watch = ApiWatch(api, settings.node, self._pods) if api else None
        self._records = PodRecords(journal)
        self._saved = self._records.saved
        self._reporter = Reporter(self._records)
        self._finder = devices.CardFinder(settings.sysfs)
        self._holdings = Holdings(settings.node, self._saved)
        self._pause = settings.interval  # that was planned after the last look
        self._tracker = Tracker(self._saved, self._finder, self._holdings)
        self._boot = processes.boot_id()
        self._last_look: Look | None = None
        self._by_uid: dict[str | None, PodRun] = {}
        self._kubelet_trouble: Trouble | None = None
        self._asked_about: frozenset[Device] = frozenset()
        self._asked_at = 0.0
        self._were_slices_unread = False
        self._pod_changed = asyncio.Event()

    async def run(self) -> None:
        watching = [self._watch.run(self._pod_changed.set)] if self._watch else []
        try:
            await first_to_end(self._keep_looking(), *watching)
        finally:
            with suppress(OSError):
                self._records.save(now=True)
            await self._kubelet.close()

    async def keep_reporting(self, service: Service) -> None:
        await self._reporter.keep_reporting(service)

    async def catch_up(self) -> None:
        async with self._reporter.changing():
            before = self._records.report()
            self._last_look = look = await self._look()
            self._tracker.take(look)
            self._by_uid = {run.uid: run for run in self._saved.runs}
            if self._records.report() != before:
                self._reporter.changed.set()
        self._show_troubles()

    async def owner_of(self, uuid: str, process: Process) -> Owner | None:
        if (uid := host.pod_of(process)) is None:
            return None
        run = self._by_uid.get(uid)
        for claim in run.claims if run else ():
            if uuid in self._saved.jobs[claim].gpus:
                return Owner(claim, None)
        if run:
            is_unsure = not run.task or bool(run.unmatched())
        else:  # it may be a pod that we have yet to see, or whose uid we cannot learn
            nameless = (each for each in self._saved.runs if not each.uid)
            is_unsure = self._saved.sight.has_failed or any(
                each.unmatched() or uuid in self._holdings.shares(each) for each in nameless
            )
        return UNSURE if is_unsure else Owner(None, self._name_of(uid))

    def measured(self) -> list[tuple[ObservedJob, UsageTotals]]:
        return [(self._saved.jobs[claim], totals) for claim, totals in self._saved.totals.items()]

    async def _keep_looking(self) -> None:
        while True:
            self._pod_changed.clear()
            await self.catch_up()
            self._pause = self._settings.interval * (CALM_INTERVALS if self._is_calm() else 1)
            least = min(LEAST_PAUSE_SECONDS, self._pause)
            await asyncio.sleep(least)
            with suppress(TimeoutError):
                await within(self._pause - least, self._pod_changed.wait())

    def _is_calm(self) -> bool:
        """Whether nothing is awaited, and the API server would tell us of any change."""
        look = self._last_look
        if not (look and look.is_api_current) or self._saved.sight.has_failed:
            return False
        is_starting = any(pod.is_starting and not pod.is_deleted for pod in look.by_uid.values())
        runs = self._saved.runs
        return not is_starting and all(_is_steady(run, look) for run in runs)

    async def _look(self) -> Look:
        watch = self._watch
        is_current = bool(watch and watch.is_current)
        by_name = self._pods.by_name() if is_current else self._log_folders.newest()
        by_uid, at = self._pods.by_uid, datetime.now(UTC)
        try:
            listing, self._kubelet_trouble = await self._kubelet.listing(), None
            await self._ask_about_devices(listing)
        except NoAnswer as error:
            listing, self._kubelet_trouble = None, error.trouble
        self._finder.cards = self._hardware.survey.cards
        self._holdings.managed = {gpu.uuid for gpu in self._hardware.inventory.gpus}
        return Look(
            at=at,
            listing=listing,
            longest_pause=timedelta(seconds=self._pause + SLACK_SECONDS),
            boot=self._boot,
            booted_at=processes.boot_time(),
            running=cache(host.running),
            by_name=by_name or {},
            by_uid=by_uid,
            expects_api=bool(watch and not watch.is_refused),
            is_api_current=is_current,
            has_log_folders=by_name is not None and not is_current,
        )

    async def _ask_about_devices(self, listing: Listing) -> None:
        """For new devices: the kubelet counts a card's replicas, and ResourceSlices give UUIDs."""
        runs = self._saved.runs
        unsettled = frozenset[Device]().union(*(run.unsettled() for run in runs))
        listed = frozenset[Device]().union(*listing.pods.values())
        wanted = unsettled | (listed - self._saved.devices())
        is_waiting = any(not run.task for run in runs)
        is_due = monotonic() - self._asked_at > ASK_AGAIN_SECONDS
        is_unsettled = self._were_slices_unread or bool(unsettled)
        if wanted <= self._asked_about and not (is_unsettled and (is_due or is_waiting)):
            self._asked_about = wanted
            return
        self._asked_about, self._asked_at = wanted, monotonic()
        if any(map(devices.is_replica, wanted)):
            with suppress(NoAnswer):
                self._finder.note_allocatable(await self._kubelet.allocatable())
        self._were_slices_unread = False
        if self._watch and any(device.claim for device in wanted):
            try:
                self._finder.attributes = await within(SLACK_SECONDS - 1, self._watch.attributes())
            except (KubeApiFailed, TimeoutError):  # most drivers' names say enough
                self._were_slices_unread = True

    def _name_of(self, uid: str) -> str:
        look, run = self._last_look, self._by_uid.get(uid)
        known = [*look.by_name.values(), *look.by_uid.values()] if look else []
        name = run.name if run else next((pod.name for pod in known if pod.uid == uid), None)
        return f"pod {name.namespace}/{task_name(name, uid)}" if name else f"pod {uid}"

    def _wrong_node(self) -> Trouble | None:
        look, node = self._last_look, self._settings.node
        if not (look and look.is_api_current) or look.by_uid:
            return None
        if not any(r.task and not r.owner and r.last_seen_at == look.at for r in self._saved.runs):
            return None
        return Trouble(
            f"the API server knows no pod on a node called {node}, so their owners are unknown",
            "give --node the name that `kubectl get nodes` shows",
        )

    def _show_troubles(self) -> None:
        found = [self._kubelet_trouble, self._watch.trouble if self._watch else None]
        if failure := self._reporter.failure:
            found.append(Trouble(f"pods wait to be recorded: {failure}", "check --data-dir"))
        partly = (run for run in self._saved.runs if len(run.matches) < len(run.devices))
        found.append(_no_card([(r.name, each) for r in partly if r.task for each in r.unmatched()]))
        found.append(self._wrong_node())
        troubles = tuple(filter(None, found))
        for trouble in set(troubles) - set(self.troubles):
            logger.warning("the record of pods is incomplete", extra={"reason": trouble})
        self.troubles = troubles
        self._hardware.warn(*map(str, troubles))


def _is_steady(run: PodRun, look: Look) -> bool:
    pod = look.by_uid.get(run.uid or "")
    return bool(run.claims and run.last_seen_at == look.at and pod and not pod.is_over)


def _no_card(unmatched: list[tuple[PodName, Device]]) -> Trouble | None:
    if not unmatched:
        return None
    name, device = min(unmatched)
    more = f" (and {len(unmatched) - 1} more)" if unmatched[1:] else ""
    problem = (
        f"device {device} of pod {name}"[:600] + f" matches no card, and is not recorded{more}"
    )
    fix = "let the agent see every GPU, with NVIDIA_VISIBLE_DEVICES=all, and restart a stale plugin"
    if device.claim:
        fix = "let the agent list resourceslices, and see every GPU"
    return Trouble(printable(problem), fix)
