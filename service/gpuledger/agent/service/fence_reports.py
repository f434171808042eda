"""Reports the node's fences to the service: which the kernel has in force, and since when."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence

from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.fence import Fence
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.journal import Journal
from gpuledger.api.requests.reports import FenceReport

CHECK_SECONDS = 1
MAX_REPORTED = 64

Reports = tuple[FenceReport, ...]

logger = logging.getLogger(__name__)


class FenceReporter:
    """Covers the fences given with --fence, and those that an earlier agent left in force."""

    def __init__(
        self, given: Sequence[Fence], root: Cgroup, journal: Journal, hardware: Hardware
    ) -> None:
        self._journal = journal
        self._hardware = hardware
        self._reported = {
            each.cgroup: each for each in journal.load("fences", list[FenceReport]) or ()
        }
        self._is_root = os.geteuid() == 0
        self._fences = [*given]
        if self._is_root:
            remembered = (fence for name in self._reported for fence in Fence.everywhere(name))
            self._fences += [*remembered, *Fence.left_by(root)]
        self._fences = list({fence.directory: fence for fence in self._fences}.values())
        self.reports: Reports | None = None
        self._check()

    async def watch(self, on_change: Callable[[], None]) -> None:
        if not self._fences:  # none is added later
            await asyncio.Event().wait()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            before = self.reports
            self._check()
            if self.reports != before:
                on_change()

    def note_reported(self, reports: Reports | None) -> None:
        reported = {each.cgroup: each for each in reports or ()}
        if reports is not None and reported != self._reported:
            self._reported = reported
            self._journal.store("fences", reports)

    def _check(self) -> None:
        if not self._is_root:
            return
        found: dict[str, FenceReport] = {}
        try:
            for fence in self._fences:
                # One name can be fenced in both hierarchies.
                is_raised_elsewhere = fence.name in found and found[fence.name].raised
                if fence.was_ever_raised() and not is_raised_elsewhere:
                    found[fence.name] = self._next_report(fence)
        except OSError as error:
            logger.error("cannot check a fence", extra={"reason": error})
            return
        raised_first = sorted(found.values(), key=lambda each: (not each.raised, each.cgroup))
        self.reports = tuple(raised_first[:MAX_REPORTED])

    def _next_report(self, fence: Fence) -> FenceReport:
        """If a change was undone before it could be reported, that change is reported first."""
        is_raised = fence.is_in_force(self._hardware.rules())
        raised_at, lifted_at = fence.last_changes()
        since, before = (raised_at, lifted_at) if is_raised else (lifted_at, raised_at)
        if since and before and since < before:
            since = None  # something other than gpuledger changed the fence
        reported = self._reported.get(fence.name)
        is_missed = (
            reported and since and before and (not reported.since or reported.since < before)
        )
        if reported and reported.raised == is_raised and is_missed:
            return FenceReport(fence.name, not is_raised, before)
        return FenceReport(fence.name, is_raised, since)
