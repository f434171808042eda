"""What this node has, kept up to date. When a look fails, the last good one stands."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.agent import processes
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.discovery import devices, health, inventory
from gpuledger.agent.discovery.devices import NVIDIA_MAJOR, SIMULATED_MAJOR, Number
from gpuledger.agent.discovery.hooks import Hooks, Output
from gpuledger.agent.discovery.survey import Card, Source, Survey
from gpuledger.agent.errors import DiscoveryFailed
from gpuledger.agent.journal import Journal
from gpuledger.core.requests import Inventory

HOOK_REST_TICKS = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    node: str
    data_dir: Path
    overrides: inventory.Overrides
    hooks: tuple[str, ...]
    hook_seconds: float
    xid_quiet: timedelta


class Memory(Struct):
    """What a restart must not forget, even if the driver or a hook is failing just then."""

    boot_id: str = ""
    survey: Survey | None = None
    surveyed_at: datetime | None = None
    xids: health.Xids = {}
    hooks: dict[str, Output] = {}


class Hardware:
    def __init__(self, source: Source, settings: Settings, journal: Journal) -> None:
        self.inventory = Inventory(())
        self.survey = Survey(())
        self.surveyed = 0.0  # on the monotonic clock
        self._source = source
        self._settings = settings
        self._journal = journal
        self._memory = journal.recall("hardware", Memory) or Memory()
        if self._memory.boot_id != (boot_id := processes.boot_id()):
            self._memory = Memory(boot_id, hooks=self._memory.hooks)
        self._hooks = Hooks(
            settings.node, settings.hooks, settings.hook_seconds, self._memory.hooks
        )
        self._host = inventory.host_resources(settings.data_dir)
        self._managed: set[str] | None = None  # None is all, including cards that come later
        self._found = Inventory(())  # before the hooks
        self._guarded: frozenset[Number] = frozenset()
        self._trouble: str | None = None
        self._built_from: object = None

    async def start(self, *, has_tasks: bool) -> None:
        """Raises DiscoveryFailed, unless there are tasks to watch and an earlier survey."""
        memory, overrides = self._memory, self._settings.overrides
        try:
            self._take(await self._source.survey())
        except DiscoveryFailed as error:
            if not (has_tasks and memory.survey and memory.surveyed_at):
                raise
            self.survey, self._trouble = memory.survey, f"readings are stale: {error}"
            self.surveyed = monotonic() - (datetime.now(UTC) - memory.surveyed_at).total_seconds()
        cards = sum(not card.parent for card in self.survey.cards)
        if overrides.topology is not None and len(overrides.topology) != cards:
            raise DiscoveryFailed(
                f"--topology has {len(overrides.topology)} GPUs, and this node {cards}"
            )
        if overrides.gpu_ids is not None or any(r.name == "gpus" for r in overrides.resources):
            self._managed = inventory.managed(self.survey, overrides)
        self._rebuild()
        await self._run_hooks()

    async def close(self) -> None:
        await self._source.close()

    async def refresh(self) -> bool:
        """Look again. False if that failed, and the readings are the old ones."""
        before = self.survey, self.surveyed
        try:
            self._take(await self._source.survey())
            self._trouble = None
            self._rebuild()
        except DiscoveryFailed as error:
            self.survey, self.surveyed = before
            if not self._trouble:
                logger.error("cannot survey the GPUs; readings go stale", extra={"reason": error})
                self._trouble = f"readings are stale: {error}"
            self._rebuild()
        return not self._trouble

    async def keep_running_hooks(self, interval: float) -> None:
        while True:
            await asyncio.sleep(HOOK_REST_TICKS * interval)
            await self._run_hooks()

    def has(self, uuids: tuple[str, ...]) -> bool:
        return {gpu.uuid for gpu in self.inventory.gpus}.issuperset(uuids)

    def devices_of(self, uuids: tuple[str, ...]) -> frozenset[Number]:
        gpus = (gpu for gpu in self.inventory.gpus if gpu.uuid in uuids)
        return frozenset().union(*map(devices.numbers_of, gpus))

    def rules(self, allowed: frozenset[Number] = frozenset()) -> Rules:
        majors = (NVIDIA_MAJOR, SIMULATED_MAJOR) if self.survey.simulated else (NVIDIA_MAJOR,)
        return Rules(majors, self._guarded, allowed)

    def _take(self, survey: Survey) -> None:
        """A card that no longer answers to its name keeps its place, as lost."""
        answered = {card.uuid for card in survey.cards}
        known = (self._memory.survey or self.survey).cards
        gone = {c.uuid for c in known if c.index in survey.unanswered and c.uuid not in answered}
        lost = [replace(_identity(c), lost=True) for c in known if gone & {c.uuid, c.parent}]
        self.survey = replace(survey, cards=(*survey.cards, *lost))
        self.surveyed = monotonic()
        self._memory.xids = health.recent_xids(self._memory.xids, survey, self._settings.xid_quiet)

    async def _run_hooks(self) -> None:
        await self._hooks.run(self._found)
        self._rebuild()

    def _rebuild(self) -> None:
        survey, memory = self._with_known_names(), self._memory
        problems = health.problems(self.survey, memory.xids)
        warnings = [*filter(None, [self._trouble]), *self._hooks.failures.values()]
        built_from = survey, problems, warnings, dict(self._hooks.last_good), memory.xids
        if built_from == self._built_from:
            return
        every = inventory.reports(survey)
        ours = [g for g in every if self._managed is None or self._managed & {g.uuid, g.parent}]
        self._found = inventory.compose(survey, ours, self._host, self._settings.overrides)
        hooked = self._hooks.applied_to(self._found)
        self.inventory = replace(
            hooked,
            gpus=tuple(replace(g, problem=problems.get(g.uuid, g.problem)) for g in hooked.gpus),
            warnings=tuple(_as_note(warning) for warning in warnings[:64]),
        )
        everyone = map(devices.numbers_of, [*every, *hooked.gpus])
        self._guarded = frozenset(devices.numbers(devices.for_no_task())).union(*everyone)
        self._built_from = built_from

        memory.survey, memory.hooks = survey, self._hooks.last_good
        memory.surveyed_at = datetime.now(UTC) - timedelta(seconds=monotonic() - self.surveyed)
        self._journal.remember("hardware", memory)

    def _with_known_names(self) -> Survey:
        """The cards without their readings. A sick one keeps what it said of itself when well."""
        known = {card.uuid: card for card in (self._memory.survey or self.survey).cards}
        cards = (known.get(c.uuid, c) if c.lost else c for c in self.survey.cards)
        return replace(self.survey, cards=tuple(map(_identity, cards)), unanswered=())


def _identity(card: Card) -> Card:
    names = ("uuid", "index", "minor", "model", "memory_mib", "bus_id", "parent", "instance", "mig")
    return Card(**{name: getattr(card, name) for name in names})


def _as_note(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:1000])
