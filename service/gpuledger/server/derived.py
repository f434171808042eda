"""Keeping the history tables and the snapshots up with the writer.

Neither is needed to grant a GPU, so trouble here is logged and retried, and stops no claim.
"""

import asyncio
import logging
from contextlib import suppress

from gpuledger.core import snapshot
from gpuledger.jobs import within
from gpuledger.server.writer import Writer
from gpuledger.store import projection, snapshots
from gpuledger.store.database import Database, Unavailable

REST_SECONDS = 0.25  # between rounds that nobody asks for: larger batches cost less
PATIENCE_SECONDS = 10

logger = logging.getLogger(__name__)


class Derived:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._history_at = 0
        self._wanted = asyncio.Event()
        self._progress = asyncio.Condition()

    async def history_ready(self) -> int:
        """Wait until history holds all that has been decided so far. Returns that position."""
        position = self._writer.head.position
        await self._writer.settled()
        if self._history_at > await projection.position(self._database):
            self._history_at = 0  # someone has emptied the tables
        if self._history_at < position:
            self._wanted.set()
            try:
                async with asyncio.timeout(PATIENCE_SECONDS), self._progress:
                    await self._progress.wait_for(lambda: self._history_at >= position)
            except TimeoutError:
                raise Unavailable(
                    f"history is catching up: it is at event {self._history_at} of {position}"
                ) from None
        return position

    async def run(self) -> None:
        snapshot_at = None
        while True:
            self._wanted.clear()
            try:
                state, committed = self._writer.state, self._writer.committed.position
                if snapshot_at is None:
                    snapshot_at = await snapshots.last_position(self._database, committed)
                if state.position - snapshot_at >= snapshot.interval(state):
                    snapshot_at = await self._save_snapshot()
                if await self._advance_history():
                    continue
            except Exception as error:
                expected = isinstance(error, Unavailable)
                logger.warning("history is behind", extra={"reason": error}, exc_info=not expected)
                await asyncio.sleep(1)
            with suppress(TimeoutError):
                await within(REST_SECONDS, self._wanted.wait())

    async def _advance_history(self) -> bool:
        """Take in one batch. True if there is more to do straight away."""
        before, target = self._history_at, self._writer.committed.position
        if before >= target:
            return False
        self._history_at = await projection.advance(self._database, target)
        async with self._progress:
            self._progress.notify_all()
        return before != self._history_at < target

    async def _save_snapshot(self) -> int:
        head, taken = self._writer.head, snapshot.take(self._writer.state)
        await self._writer.settled()
        await snapshots.save(self._database, head, taken)
        return head.position
