"""Claims made for a `run` that has not started its command yet. They end if that `run` does."""

import asyncio
from contextlib import suppress

from gpuledger.agent.service.client import Service
from gpuledger.agent.system.processes import Process
from gpuledger.agent.tasks.task_reports import RETRY_SECONDS
from gpuledger.api.views.claims import ClaimView
from gpuledger.concurrency import end


class PendingRuns:
    """Not journalled: after a crash, the service ends such a claim once nobody polls for it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._granted: dict[str, ClaimView] = {}

    def granted(self, claim: str) -> ClaimView | None:
        """Takes the view of a claim that was granted at once. If it is stale, `assign` fails."""
        return self._granted.pop(claim, None)

    def watch(self, view: ClaimView, process: Process) -> None:
        claim = view.id
        if view.state == "reserved":
            self._granted[claim] = view

        async def release_at_exit() -> None:
            with suppress(OSError):
                await process.ended()
                while not await self._service.give_back(claim):
                    await asyncio.sleep(RETRY_SECONDS)  # or it could be granted with nobody there
            del self._watchers[claim]
            self._granted.pop(claim, None)

        self._watchers[claim] = asyncio.create_task(release_at_exit())

    def unwatch(self, claim: str) -> None:
        self._granted.pop(claim, None)
        if watcher := self._watchers.pop(claim, None):
            watcher.cancel()

    async def close(self) -> None:
        await end(*self._watchers.values())
