"""A hand on the writer's way to the database."""

import asyncio

from gpuledger.store.database import Unavailable


class Gate:
    """Holds up the writer's appends, and can lose the answer to one."""

    def __init__(self, api):
        appender = api.leader.term().writer._appender
        self.batches, self.open, self.reached = [], asyncio.Event(), asyncio.Event()
        self.outcome = "committed"
        self._append, appender.append = appender.append, self

    async def __call__(self, after, entries):
        self.batches.append(len(entries))
        self.reached.set()
        await self.open.wait()
        if self.outcome != "failed":
            await self._append(after, entries)
        if self.outcome != "committed":
            raise Unavailable("the connection dropped")
