"""Looks up agents' checkpoints in the log, many to a query: after a takeover, all ask at once."""

import asyncio

from gpuledger.core.log.chain import Head
from gpuledger.store import log
from gpuledger.store.database import Database


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._asked: set[int] = set()
        self._next_query: asyncio.Task[set[Head]] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def is_in_log(self, checkpoint: Head) -> bool:
        self._asked.add(checkpoint.position)
        self._next_query = self._next_query or asyncio.create_task(self._query())
        return checkpoint in await asyncio.shield(self._next_query)

    async def _query(self) -> set[Head]:
        async with self._one_at_a_time:
            asked, self._asked, self._next_query = self._asked, set(), None
            return await log.heads_at(self._database, asked)
