"""Keeps the data that is derived from the log up to date: history tables and snapshots.

Granting a GPU needs neither, so a failure here is logged and retried, and stops no claim.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gpuledger.concurrency import first_to_end, within
from gpuledger.core.state import snapshot
from gpuledger.server.leader.writer import Writer
from gpuledger.store import snapshots
from gpuledger.store.database import Database, Unavailable
from gpuledger.store.history.tables import projection
from gpuledger.store.pacing import Pace

IDLE_SECONDS = 1  # between updates that nobody waits for: larger batches cost less
SNAPSHOT_CHECK_SECONDS = 0.25
HISTORY_TIMEOUT_SECONDS = 10
HISTORY_SLICE_SECONDS = 0.004  # enough to keep up with a fully loaded writer
SNAPSHOT_SLICE_SECONDS = 0.002

logger = logging.getLogger(__name__)


class DerivedData:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._pace = Pace(HISTORY_SLICE_SECONDS)
        self._snapshot_pace = Pace(SNAPSHOT_SLICE_SECONDS)
        self._history_position = 0
        self._wanted = asyncio.Event()
        self._progress = asyncio.Condition()

    async def wait_for_history(self) -> int:
        """Wait until the history tables hold every event decided so far. Returns that position."""
        position = self._writer.head.position
        await self._writer.wait_for_commit()
        if self._history_position > await projection.position(self._database):
            self._history_position = 0  # someone has emptied the tables
        if self._history_position < position:
            self._wanted.set()
            try:
                async with asyncio.timeout(HISTORY_TIMEOUT_SECONDS), self._progress:
                    await self._progress.wait_for(lambda: self._history_position >= position)
            except TimeoutError:
                raise Unavailable(
                    f"history is catching up: it is at event {self._history_position} of {position}"
                ) from None
        return position

    async def run(self) -> None:
        """Separate jobs, since a large snapshot takes seconds and queries wait for history."""
        await first_to_end(self._update_history(), self._save_snapshots())

    async def _update_history(self) -> None:
        while True:
            self._wanted.clear()
            async with logging_failure("history is behind"):
                if await self._advance_history():
                    continue
            with suppress(TimeoutError):
                await within(IDLE_SECONDS, self._wanted.wait())

    async def _save_snapshots(self) -> None:
        state, saved_at = self._writer.state, None
        while True:
            async with logging_failure("a snapshot is overdue"):
                if saved_at is None:
                    committed = self._writer.committed.position
                    saved_at = await snapshots.last_position(self._database, committed)
                if state.position - saved_at >= snapshot.interval(state):
                    saved_at = await self._save_snapshot()
            await asyncio.sleep(SNAPSHOT_CHECK_SECONDS)

    async def _advance_history(self) -> bool:
        """Add one batch of events to the tables. True if another batch should follow at once."""
        before, target = self._history_position, self._writer.committed.position
        if before >= target:
            return False
        self._history_position = await projection.advance(self._database, target, self._pace)
        async with self._progress:
            self._progress.notify_all()
        return before != self._history_position < target

    async def _save_snapshot(self) -> int:
        head, taken = self._writer.head, snapshot.take(self._writer.state)
        await self._writer.wait_for_commit()
        await snapshots.save(self._database, head, taken, self._snapshot_pace)
        return head.position


@asynccontextmanager
async def logging_failure(message: str) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        expected = isinstance(error, Unavailable)
        logger.warning(message, extra={"reason": error}, exc_info=not expected)
        await asyncio.sleep(1)
