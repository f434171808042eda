"""Rebuilds the state at a position or a time, from the nearest snapshot and later events."""

from datetime import datetime

from sqlalchemy import select

from gpuledger.core.log import chain
from gpuledger.core.log import events as ev
from gpuledger.core.log.replay import Fold
from gpuledger.core.model.fields import MAX_POSITION
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state import clock_changes, snapshot
from gpuledger.core.state.apply import apply
from gpuledger.core.state.packed import to_us
from gpuledger.store import log, snapshots
from gpuledger.store.database import Database
from gpuledger.store.pacing import UNPACED, Pace
from gpuledger.store.schema import late_events

EVENTS_AT_ONCE = 16
CATCH_UP_SLICE_SECONDS = 0.005  # between slices, callers are redirected and keep-alives are sent


async def replay(
    database: Database, upto: int = MAX_POSITION, *, save: bool = False, pace: Pace = UNPACED
) -> Fold[ServiceState]:
    """The state at `upto`. `save` leaves snapshots on the way, so a long replay happens once."""
    fold = Fold(ServiceState())
    if found := await snapshots.newest(database, upto, pace):
        fold.head, saved = found
        async for _ in pace(snapshot.restore_in_steps(saved, fold.state)):
            pass
        fold.state.notes.reset()  # or the restored waiters would count as new arrivals
    return await _replay_tail(database, fold, upto, save, pace)


async def catch_up(
    database: Database, fold: Fold[ServiceState] | None, *, save: bool = False
) -> Fold[ServiceState]:
    """Bring `fold` up to the log's end, or replay afresh if the log has lost the fold's head."""
    pace = Pace(CATCH_UP_SLICE_SECONDS)
    if fold is None or not await log.contains(database, fold.head):
        return await replay(database, save=save, pace=pace)
    return await _replay_tail(database, fold, MAX_POSITION, save, pace)


async def _replay_tail(
    database: Database, fold: Fold[ServiceState], upto: int, save: bool, pace: Pace
) -> Fold[ServiceState]:
    saved = fold.head.position
    async for entries in log.pages(database, fold.head.position, upto):
        async for first in pace(range(0, len(entries), EVENTS_AT_ONCE)):
            fold.take(entries[first : first + EVENTS_AT_ONCE])
        if save and fold.head.position - saved >= snapshot.interval(fold.state):
            await snapshots.save(database, fold.head, snapshot.take(fold.state), pace)
            saved = fold.head.position
    return fold


async def replay_to_time(
    database: Database, time: datetime, known_upto: int, pace: Pace
) -> Fold[ServiceState]:
    """The state at `time`, including facts that had happened by then but were logged later.

    The history tables must have reached `known_upto`.
    """
    fold = await replay(database, await log.position_at(database, time, known_upto), pace=pace)
    state = fold.state
    written = state.position, state.time
    late = select(late_events.c.position).where(
        late_events.c.position > state.position,
        late_events.c.position <= known_upto,
        late_events.c.occurred_us <= to_us(time),
    )
    async for entry in pace(await log.selected(database, late)):
        event = chain.decode(entry)
        if _can_apply(state, event.data):
            apply(state, event)
    state.position, state.time = written
    for correction in await log.corrections(database):
        if correction.position > state.position and state.time >= correction.since:
            clock_changes.set_back(state, correction)  # the clock was ahead then
    return fold


def _can_apply(state: ServiceState, fact: ev.Fact) -> bool:
    """Whether a late fact fits: a node's clock can date it before its claim or node existed."""
    if isinstance(fact, ev.ClaimFact):
        return isinstance(fact, ev.ClaimReserved) != (fact.claim in state.claims)
    return isinstance(fact, ev.NodeFact) and fact.node in state.nodes
