"""Who held one GPU at one moment."""

from datetime import datetime, timedelta

from msgspec.structs import asdict
from sqlalchemy import select

from gpuledger.core import chain
from gpuledger.core import events as ev
from gpuledger.core.answers import Holder, Step, Who
from gpuledger.core.apply import advance
from gpuledger.core.events import Event
from gpuledger.core.fields import WHOLE
from gpuledger.core.notices import claim_detail
from gpuledger.core.views import claim_view
from gpuledger.store import cards, gaps, history, log, stories
from gpuledger.store.database import Database
from gpuledger.store.schema import notices, to_us
from gpuledger.store.stories import Story


async def who(database: Database, name: str, at: datetime, position: int) -> Who:
    gpu = await cards.resolve(database, name, at)
    moment = history.Wanted(gpu=gpu, start=at, end=at + timedelta(microseconds=1))
    found = await history.marks(database, moment, history.BEGINNING, limit=2 * WHOLE)
    holders = [
        await _holder(database, story, at)
        for story in (await stories.at(database, (mark.position for mark in found))).values()
        if story.claim.released_at is None or story.claim.released_at > at
    ]
    holders.sort(key=lambda holder: holder.reserved_at or at)

    node, index = None, None
    for stay in await cards.stays(database, gpu):
        if stay.start_us <= to_us(at) < stay.end_us:
            node, index = stay.node, stay.gpu_index
    for holder in holders[:1]:  # where two nodes reported it, the holder's is the one that counts
        node, index = holder.node, next(g.index for g in holder.gpus if g.uuid == gpu)

    if node:
        doubts = (await gaps.by_node(database, [node]))[node]
    else:
        doubts = await gaps.lost_stretches(database)
    hold = await _hold(database, gpu, at)
    return Who(gpu, node, index, at, position, holders, hold, gaps.during(doubts, at, at))


async def events_of(database: Database, story: Story) -> list[Event]:
    return [chain.decode(entry) for entry in await log.at(database, story.positions)]


def step(event: Event) -> Step:
    fact = event.data
    detail = claim_detail(fact)
    return Step(
        event.position, event.occurred_at, event.time, event.type, event.actor, fact.via, detail
    )


async def _holder(database: Database, story: Story, at: datetime) -> Holder:
    events = await events_of(database, story)
    claim = advance(None, events[0])
    for event in events[1:]:
        if event.occurred_at <= at:
            claim = advance(claim, event)
    return Holder(**asdict(claim_view(claim)), steps=tuple(map(step, events)))


async def _hold(database: Database, gpu: str, at: datetime) -> str | None:
    query = (
        select(notices.c.position)
        .where(notices.c.gpu == gpu, notices.c.time_us <= to_us(at))
        .where(notices.c.type.in_([ev.HoldPlaced.type, ev.HoldLifted.type]))
    )
    holds = {}
    for entry in await log.at(database, [position for (position,) in await database.fetch(query)]):
        match chain.decode(entry).data:
            case ev.HoldPlaced(claim=claim, reason=reason):
                holds[claim] = f"claim {claim} may still have been running: {reason}"
            case ev.HoldLifted(claim=claim):
                holds.pop(claim, None)
    return "; ".join(holds.values()) or None
