"""Periods for which the record is unconfirmed: a node was silent, or events were lost."""

from collections.abc import Iterable
from datetime import datetime

from sqlalchemy import select

from gpuledger.core import chain
from gpuledger.core import events as ev
from gpuledger.core.fields import MAX_POSITION
from gpuledger.core.records import Gap
from gpuledger.store import log
from gpuledger.store.database import Database
from gpuledger.store.schema import from_us, notices


async def by_node(database: Database, nodes: Iterable[str]) -> dict[str, list[Gap]]:
    gaps: dict[str, list[Gap]] = {node: [] for node in nodes}
    query = (
        select(notices.c.node, notices.c.type, notices.c.time_us)
        .where(notices.c.node.in_(list(gaps)), notices.c.gpu.is_(None))
        .where(notices.c.type.in_([ev.NodeSilent.type, ev.NodeReturned.type, ev.NodeRemoved.type]))
        .order_by(notices.c.position)
    )
    for node, type_, time_us in await database.fetch(query):
        if type_ == ev.NodeSilent.type:
            gaps[node].append(Gap(from_us(time_us), None, f"node {node} was silent"))
        elif gaps[node] and gaps[node][-1].end is None:
            silence = gaps[node].pop()
            gaps[node].append(Gap(silence.start, from_us(time_us), silence.reason))
    lost = await lost_stretches(database)
    return {node: silences + lost for node, silences in gaps.items()}


async def lost_stretches(database: Database, as_of: int = MAX_POSITION) -> list[Gap]:
    """From the last event that outlived a break, to the last time that a witness noticed it."""
    query = select(notices.c.position).where(notices.c.type == ev.LogBroken.type)
    breaks = await log.at(
        database, [position for (position,) in await database.fetch(query) if position <= as_of]
    )
    ends: dict[datetime, datetime] = {}
    starts: dict[datetime, datetime] = {}
    for event in map(chain.decode, breaks):
        if isinstance(event.data, ev.LogBroken):
            # All that was written after the restore is later than what the witness had seen.
            seen_at = event.data.written_at or event.time
            if seen_at not in starts:
                survivor = await log.position_at(database, seen_at, event.position - 1)
                starts[seen_at] = await log.time_of(database, survivor)
            ends[starts[seen_at]] = event.time
    return [Gap(start, end, "the log lost events") for start, end in ends.items()]


def during(gaps: list[Gap], start: datetime, end: datetime | None) -> list[Gap]:
    return [g for g in gaps if (end is None or g.start <= end) and (g.end is None or g.end > start)]
