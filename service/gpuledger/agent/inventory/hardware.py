"""Keeps the node's inventory up to date. When a survey fails, the last good one stands."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import monotonic

from msgspec import Struct, field
from msgspec.structs import replace

from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.errors import DiscoveryFailed, DriverUnusable
from gpuledger.agent.inventory import offered
from gpuledger.agent.inventory.held_memory import HeldMemory
from gpuledger.agent.inventory.hooks import Hooks, Output
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.system import device_nodes, processes
from gpuledger.agent.system.device_nodes import DeviceNumber
from gpuledger.agent.system.text import printable
from gpuledger.agent.vendors.survey import (
    Diagnosis,
    Survey,
    anonymous,
    completed,
    with_unusable_driver,
    without_readings,
)
from gpuledger.agent.vendors.vendor import Vendor
from gpuledger.api.agent_socket import VisibleDevices
from gpuledger.api.codes import Reason
from gpuledger.api.requests.reports import GpuReport, Inventory, RunningClaim

INTERVALS_BETWEEN_HOOKS = 5
RECOVERY_SURVEY_SECONDS = 2  # for the first survey, when tasks are waiting to be watched

RecentErrors = dict[str, tuple[int, datetime]]  # UUID -> its last hardware error, and when

_BOOTED = processes.boot_time()  # taken once, so that a step of the clock moves no quiet period

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HardwareSettings:
    node: str
    data_dir: Path
    overrides: offered.Overrides
    hooks: tuple[str, ...]
    hook_seconds: float
    error_quiet: timedelta  # --xid-quiet
    visible_devices: VisibleDevices


class SavedHardware(Struct):
    """Stored in the journal, for a restart at a time when the driver or a hook is failing."""

    scope: str = field(default="", name="setting")  # the survey holds for this boot and vendor
    survey: Survey | None = None
    surveyed_at: datetime | None = None
    errors: RecentErrors = field(default={}, name="xids")
    hooks: dict[str, Output] = {}
    managed: dict[str, set[str]] = {}  # UUIDs, by the flags that chose them: indexes can shift


class Hardware:
    def __init__(self, vendor: Vendor, settings: HardwareSettings, journal: Journal) -> None:
        self.inventory = Inventory(())
        self.survey = Survey(())
        self.surveyed = 0.0  # when, on the monotonic clock
        self.has_surveyed = False  # until then, the survey is the saved one
        self.visible_devices = settings.visible_devices  # for a task that does not choose
        self._claimed: frozenset[str] = frozenset()
        self._held_memory = HeldMemory()
        self._vendor = vendor
        self._settings = settings
        self._journal = journal
        self._saved = journal.load("hardware", SavedHardware) or SavedHardware()
        if self._saved.scope != (scope := f"{processes.boot_id()} {type(vendor).__name__}"):
            self._saved = SavedHardware(scope, hooks=self._saved.hooks)
        self._hooks = Hooks(settings.node, settings.hooks, settings.hook_seconds, self._saved.hooks)
        self._host = offered.host_resources(settings.data_dir)
        self._managed: set[str] | None = None  # None means all, even cards that come later
        self._before_hooks = Inventory(())
        self._guarded: frozenset[DeviceNumber] = frozenset()
        self._staleness: str | None = None
        self._mismatch: str | None = None
        self._warnings: tuple[str, ...] = ()
        self._built_from: object = None

    async def start(self, running: Sequence[RunningClaim]) -> None:
        """Raises DiscoveryFailed, unless tasks are running: then the saved survey has to do."""
        saved, has_tasks = self._saved, bool(running)
        self.note_claimed(uuid for claim in running if not claim.ended_at for uuid in claim.gpus)
        can_use_saved = has_tasks and saved.survey
        try:
            async with asyncio.timeout(RECOVERY_SURVEY_SECONDS if can_use_saved else None):
                self._take_survey(await self._vendor.survey())
        except (DiscoveryFailed, TimeoutError) as error:
            if not (can_use_saved and saved.survey and saved.surveyed_at):
                raise
            self.survey = _after(error, saved.survey)
            self.surveyed = monotonic() - (datetime.now(UTC) - saved.surveyed_at).total_seconds()
            self._staleness = f"readings are stale: {str(error) or 'the driver has yet to answer'}"
        self._mismatch = self._choose_cards()
        if self._mismatch and not has_tasks:
            raise DiscoveryFailed(self._mismatch)
        self._rebuild()
        await self._run_hooks()

    async def close(self) -> None:
        await self._vendor.close()

    async def refresh(self) -> bool:
        """Surveys again. False if that failed, so that the readings are the old ones."""
        before = self.survey, self.surveyed
        try:
            self._take_survey(await self._vendor.survey())
            self._staleness = None
            self._rebuild()
        except DiscoveryFailed as error:
            self.survey, self.surveyed = _after(error, before[0]), before[1]
            if not self._staleness:
                logger.error("cannot survey the GPUs; readings go stale", extra={"reason": error})
                self._staleness = f"readings are stale: {error}"
            self._rebuild()
        return not self._staleness

    async def keep_running_hooks(self, interval: float) -> None:
        while True:
            await asyncio.sleep(INTERVALS_BETWEEN_HOOKS * interval)
            await self._run_hooks()

    def warn(self, *warnings: str) -> None:
        """Replaces the warnings from another part of the agent, to show with the node."""
        if warnings != self._warnings:
            self._warnings = warnings
            self._rebuild()

    def note_claimed(self, uuids: Iterable[str]) -> None:
        """Says which GPUs have a holder, whose memory is rightly in use, for the next survey."""
        self._claimed = frozenset(uuids)

    def diagnosis(self) -> Diagnosis:
        """A hook's devices and words are the site's own, so only cards are told of, and by code."""
        cards = {card.uuid for card in self.survey.cards}
        gpus = tuple(
            replace(gpu, problem=gpu.problem and (gpu.problem_code or "gpu_faulted"))
            for gpu in self.inventory.gpus
            if gpu.uuid in cards
        )
        survey = anonymous(self.survey, self._error_codes())
        return Diagnosis(survey, tuple(self._vendor.answers()), gpus)

    def has(self, uuids: tuple[str, ...]) -> bool:
        return {gpu.uuid for gpu in self.inventory.gpus}.issuperset(uuids)

    def device_numbers(self, uuids: tuple[str, ...]) -> frozenset[DeviceNumber] | None:
        """None unless each of these GPUs is in the inventory, with known device numbers."""
        found = [self.numbers_of(gpu) for gpu in self.inventory.gpus if gpu.uuid in uuids]
        return frozenset().union(*found) if len(found) == len(uuids) and all(found) else None

    def numbers_of(self, gpu: GpuReport) -> set[DeviceNumber]:
        found = device_nodes.numbers([*filter(None, [gpu.device]), *gpu.other_devices])
        for prefix, major in self._vendor.majors.items():
            if gpu.minor is not None and gpu.device == f"{prefix}{gpu.minor}":
                found.add((major, gpu.minor))  # a driver may make the node only at its first use
        return found

    def guard(self, numbers: Iterable[DeviceNumber]) -> None:
        """Denies these devices to other tasks for good: a task may hold one that goes unlisted."""
        self._guarded = self._guarded.union(numbers)

    def rules(self, allowed: frozenset[DeviceNumber] = frozenset()) -> Rules:
        """The device rules for a cgroup that may open `allowed`, and no other GPU."""
        return Rules(tuple(self._vendor.majors.values()), self._guarded, allowed)

    def _choose_cards(self) -> str | None:
        """Picks the cards to manage. Returns how the flags contradict the cards, if they do."""
        overrides, mismatch = self._settings.overrides, None
        if overrides.gpu_ids is not None or overrides.stated_gpus:
            chosen, mismatch = offered.managed(self.survey, overrides)
            key = repr((overrides.gpu_ids, overrides.stated_gpus))
            if key in self._saved.managed and not self.survey.simulated:
                chosen = self._saved.managed[key]
            self._managed, self._saved.managed = chosen, {key: chosen}
        cards = sum(card.maker == "nvidia" and not card.parent for card in self.survey.cards)
        if overrides.topology is not None and len(overrides.topology) != cards:
            return f"--topology has {len(overrides.topology)} GPUs, and this node {cards}"
        return mismatch

    def _take_survey(self, survey: Survey) -> None:
        self.survey = completed(survey, self._saved.survey)
        self.surveyed, self.has_surveyed = monotonic(), True
        self._saved.errors = recent_errors(self._saved.errors, survey, self._settings.error_quiet)

    def _error_codes(self) -> dict[str, int]:
        return {uuid: code for uuid, (code, _) in self._saved.errors.items()}

    async def _run_hooks(self) -> None:
        await self._hooks.run(self._before_hooks)
        self._built_from = None  # device nodes may have come or gone, which no survey shows
        self._rebuild()

    def _rebuild(self) -> None:
        survey, saved = without_readings(self.survey), self._saved
        problems = self._held_memory.problems(self.survey, self._claimed)
        problems |= self._vendor.problems(self.survey, self._error_codes(), self._claimed)
        warnings = [
            *filter(None, [self._staleness, self._mismatch, *self._warnings]),
            *survey.warnings,
            *self._hooks.failures.values(),
        ]
        warnings += [f"GPU {index} does not answer, and is left out" for index in survey.unanswered]
        built_from = survey, problems, warnings, dict(self._hooks.last_good), saved.errors
        if built_from == self._built_from:
            return
        every = offered.reports(
            survey, self._vendor, is_observed=self._settings.overrides.is_observed
        )
        ours = [g for g in every if self._managed is None or self._managed & {g.uuid, g.parent}]
        self._before_hooks = offered.compose(survey, ours, self._host, self._settings.overrides)
        hooked = self._hooks.applied_to(self._before_hooks)
        self.inventory = replace(
            hooked,
            gpus=tuple(_with_problem(g, problems.get(g.uuid)) for g in hooked.gpus),
            warnings=tuple(printable(warning[:1000]) for warning in warnings[:64]),
        )
        numbers = map(self.numbers_of, [*every, *hooked.gpus])
        self.guard(device_nodes.numbers(self._vendor.admin_nodes()).union(*numbers))
        self._built_from = built_from

        saved.survey, saved.hooks = survey, self._hooks.last_good
        saved.surveyed_at = datetime.now(UTC) - timedelta(seconds=monotonic() - self.surveyed)
        self._journal.store("hardware", saved)


def recent_errors(known: RecentErrors, survey: Survey, quiet: timedelta) -> RecentErrors:
    """No driver says when an error's cause is gone, so it counts until the card has been quiet."""
    now = _BOOTED + timedelta(seconds=processes.uptime())
    kept = {uuid: (code, min(at, now)) for uuid, (code, at) in known.items() if now - at < quiet}
    return kept | {card.uuid: (card.errors[-1], now) for card in survey.cards if card.errors}


def _after(failure: Exception, survey: Survey) -> Survey:
    return with_unusable_driver(survey) if isinstance(failure, DriverUnusable) else survey


def _with_problem(gpu: GpuReport, problem: Reason | None) -> GpuReport:
    if problem is None:
        return gpu
    code = None if problem.code == "gpu_faulted" else problem.code  # the service's default
    return replace(gpu, problem=problem.text, problem_code=code)
