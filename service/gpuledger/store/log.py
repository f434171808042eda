"""Reads the log, by position or by time. Only the leader appends: see Database.lead."""

from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Executable, select

from gpuledger.core.log import chain
from gpuledger.core.log.chain import GENESIS, Entry, Head
from gpuledger.core.log.errors import BadLog
from gpuledger.core.log.events import ClockSetBack
from gpuledger.core.model.fields import EPOCH, MAX_POSITION
from gpuledger.core.state.clock_changes import Correction, corrected
from gpuledger.core.steps import chunks
from gpuledger.store.database import Database
from gpuledger.store.schema import events, notices

PAGE = 1000  # events; few enough that working through a page does not hold up the event loop


async def head(database: Database) -> Head:
    query = select(events.c.position, events.c.hash).order_by(events.c.position.desc()).limit(1)
    rows = await database.fetch(query)
    return Head(*rows[0]) if rows else GENESIS


async def contains(database: Database, checkpoint: Head) -> bool:
    """Whether the log has this hash at this position. After a restore, it may not."""
    return checkpoint in await heads_at(database, [checkpoint.position])


async def heads_at(database: Database, positions: Iterable[int]) -> set[Head]:
    """The log's heads at these positions, and the empty head from which every log starts."""
    return {GENESIS, *(entry.head for entry in await at(database, positions))}


async def pages(
    database: Database, after: int, upto: int = MAX_POSITION
) -> AsyncIterator[list[Entry]]:
    while after < upto and (entries := await database.entries(after, upto, PAGE)):
        yield entries
        after = entries[-1].position


async def at(database: Database, positions: Iterable[int]) -> list[Entry]:
    found: list[Entry] = []
    for some in chunks(sorted(positions), PAGE):
        query = select(events).where(events.c.position.in_(some))
        found += map(Entry._make, await database.fetch(query.order_by(events.c.position)))
    return found


async def selected(database: Database, positions: Executable) -> list[Entry]:
    """The entries at the positions that a query selects, in the log's order."""
    return await at(database, [position for (position,) in await database.fetch(positions)])


async def corrections(database: Database) -> list[Correction]:
    """Each `clock.set_back` that the history tables have reached, oldest first."""
    query = select(notices.c.position).where(notices.c.type == ClockSetBack.type)
    return [Correction(chain.decode(entry)) for entry in await selected(database, query)]


async def time_of(database: Database, position: int) -> datetime:
    return await (await Times.of(database)).at(position)


async def position_at(database: Database, time: datetime, upto: int) -> int:
    """The last position written by `time`: a binary search, as corrected time never goes back."""
    times, low, high = await Times.of(database), 0, upto
    while low < high:
        middle = (low + high + 1) // 2
        if await times.at(middle) <= time:
            low = middle
        else:
            high = middle - 1
    return low


class Times(NamedTuple):
    """Looks up when events were written, corrected for any later setting back of the clock."""

    database: Database
    corrections: list[Correction]

    @classmethod
    async def of(cls, database: Database) -> "Times":
        return cls(database, await corrections(database))

    async def at(self, position: int) -> datetime:
        if position == 0:
            return EPOCH
        found = await at(self.database, [position])
        if not found:
            raise BadLog(position, "the event is missing")
        return corrected(chain.envelope(found[0]).time, position, self.corrections)

    async def last_gap(self, seconds: float, low: int, high: int) -> int | None:
        """The last position in (low, high] written at least `seconds` after its predecessor."""
        if low >= high or (await self.at(high) - await self.at(low)).total_seconds() < seconds:
            return None
        if high == low + 1:
            return high
        middle = (low + high) // 2
        later = await self.last_gap(seconds, middle, high)
        return later or await self.last_gap(seconds, low, middle)
