"""Reading the log. Appending is the leader's alone: see Database.lead."""

from collections.abc import AsyncIterator, Iterable
from datetime import datetime

from sqlalchemy import select

from gpuledger.core import chain
from gpuledger.core.chain import GENESIS, Entry, Head
from gpuledger.core.errors import BadLog
from gpuledger.core.fields import EPOCH, MAX_POSITION
from gpuledger.store.database import Database
from gpuledger.store.schema import events

PAGE = 1000  # small enough that working through one does not hold up the event loop


async def head(database: Database) -> Head:
    query = select(events.c.position, events.c.hash).order_by(events.c.position.desc()).limit(1)
    rows = await database.fetch(query)
    return Head(*rows[0]) if rows else GENESIS


async def holds(database: Database, checkpoint: Head) -> bool:
    found = await at(database, [checkpoint.position])
    return checkpoint == (found[0].head if found else GENESIS)


async def pages(
    database: Database, after: int, upto: int = MAX_POSITION
) -> AsyncIterator[list[Entry]]:
    while after < upto and (entries := await database.entries(after, upto, PAGE)):
        yield entries
        after = entries[-1].position


async def at(database: Database, positions: Iterable[int]) -> list[Entry]:
    wanted = sorted(positions)
    found: list[Entry] = []
    for start in range(0, len(wanted), PAGE):
        query = select(events).where(events.c.position.in_(wanted[start : start + PAGE]))
        found += map(Entry._make, await database.fetch(query.order_by(events.c.position)))
    return found


async def time_of(database: Database, position: int) -> datetime:
    if position == 0:
        return EPOCH
    found = await at(database, [position])
    if not found:
        raise BadLog(position, "the event is missing")
    return chain.envelope(found[0]).time


async def position_at(database: Database, time: datetime, upto: int) -> int:
    """The last position written by `time`. Time never goes back, so halving finds it."""
    low, high = 0, upto
    while low < high:
        middle = (low + high + 1) // 2
        if await time_of(database, middle) <= time:
            low = middle
        else:
            high = middle - 1
    return low
