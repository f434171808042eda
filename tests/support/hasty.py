"""gpuledger with a planted bug: it answers before it has committed."""

import asyncio

from gpuledger.cli.main import main
from gpuledger.server.writer import Writer
from gpuledger.store import postgres


async def unhurried_append(appender, *batch, append=postgres._Appender.append):
    await asyncio.sleep(0.3)  # so that a kill is sure to find something unwritten
    await append(appender, *batch)


postgres._Appender.append = unhurried_append
Writer.settled = lambda writer: asyncio.sleep(0)
main()
