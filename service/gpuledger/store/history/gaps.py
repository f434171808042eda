"""Finds gaps: the periods that an answer about the past must mark as unconfirmed.

For the whole fleet: events were lost, or the ledger's clock jumped forward. For a node: it was
silent. For a claim: nobody saw it end, or its node gave it an implausible start.
"""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Row, Select, func, select

from gpuledger.core.log import chain
from gpuledger.core.log import events as ev
from gpuledger.core.log.chain import Entry
from gpuledger.core.log.events import Event
from gpuledger.core.model.fields import EPOCH, MAX_POSITION
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.state.clock_changes import Correction, corrected, corrected_event
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.store import log
from gpuledger.store.database import Database
from gpuledger.store.history.tables.claim_history import ClaimHistory
from gpuledger.store.history.tables.conditions import SILENCE
from gpuledger.store.pacing import UNPACED, Pace
from gpuledger.store.schema import claims, conditions, events, notices

MOST_LISTED = 100  # of each kind, in one report

_Query = Select[*tuple[Any, ...]]

CLOCK_STEPS = (
    select(events)
    .join_from(notices, events, notices.c.position == events.c.position)
    .where(notices.c.type.in_([ev.ClockStepped.type, ev.ClockSetBack.type]))
    .order_by(notices.c.position)
)


class FleetWide(NamedTuple):
    lost: list[Gap]  # the log lost the events of these periods
    skipped: list[Gap]  # the clock jumped over these periods, so no time really passed in them

    def both(self) -> list[Gap]:
        return self.lost + self.skipped


async def clock_steps(database: Database) -> list[Event]:
    """Each event that moved the ledger's clock, forward or back, oldest first."""
    return [chain.decode(Entry._make(row)) for row in await database.fetch(CLOCK_STEPS)]


async def fleet_wide(database: Database, as_of: int = MAX_POSITION) -> FleetWide:
    steps = await clock_steps(database)
    # History is redated in place, so a later correction counts even as of an earlier position.
    known = (e for e in steps if e.position <= as_of or isinstance(e.data, ev.ClockSetBack))
    return FleetWide(await _lost_periods(database, as_of), clock_jumps(known))


def clock_jumps(among: Iterable[Event]) -> list[Gap]:
    """The periods that the ledger's clock jumped over, less what was set back later."""
    reason = "no time passed while the ledger's clock skipped"
    found: list[Gap] = []
    for event in among:
        if isinstance(event.data, ev.ClockStepped):
            lands_at = event.time + timedelta(seconds=event.data.seconds)
            found.append(Gap(event.time, lands_at, reason))
        elif isinstance(event.data, ev.ClockSetBack):
            true = Correction(event).time
            moved = [(true(gap.start), true(gap.end or gap.start)) for gap in found]
            found = [Gap(start, end, reason) for start, end in moved if end > start]
    return found


async def by_node(
    database: Database,
    nodes: Iterable[str],
    start: datetime = EPOCH,
    end: datetime | None = None,
    fleet: FleetWide | None = None,
    pace: Pace = UNPACED,
) -> dict[str, list[Gap]]:
    """For each node, its silences and then the fleet's gaps, from `start` to `end` inclusive."""
    gaps: dict[str, list[Gap]] = {node: [] for node in nodes}
    query = _silences(start, end).where(conditions.c.node.in_(list(gaps)))
    async for row in pace(await database.fetch(query)):
        gaps[row.node].append(_silence(row))
    everywhere = during((fleet or await fleet_wide(database)).both(), start, end)
    return {node: silences + everywhere for node, silences in gaps.items()}


async def silences_at(
    database: Database, at: datetime, nodes: Iterable[str] | None, pace: Pace
) -> list[Gap]:
    where = [] if nodes is None else [conditions.c.node.in_(list(nodes))]
    rows = await database.fetch(_silences(at, at).where(*where))
    return [_silence(row) async for row in pace(rows)]


def of_claim(history: ClaimHistory) -> list[Gap]:
    claim, found = history.claim, []
    if history.misdated_until:
        found.append(_misdated(claim.id, claim.reserved_at, history.misdated_until))
    if claim.last_seen_at and claim.released_at:
        found.append(_unseen_end(claim.id, claim.last_seen_at, claim.released_at))
    return found


async def in_report(
    database: Database, start: datetime, end: datetime, as_of: int, fleet: FleetWide
) -> tuple[list[Gap], int]:
    """A usage report's gaps, as the log knew them at `as_of`, and how many more are left out."""
    claim, start_us, end_us = claims.c, to_us(start), to_us(end)
    silent = _silences(start, end).where(
        conditions.c.start_us < end_us, conditions.c.position + 0 <= as_of
    )
    unseen = (
        select(claim.id, claim.last_seen_us, claim.released_us)
        .where(claim.last_seen_us < end_us, claim.released_us > start_us)
        .where(claim.released_position <= as_of)
        .order_by(claim.last_seen_us, claim.position)
    )
    misdated = (
        select(claim.id, claim.reserved_us, claim.misdated_until_us)
        .where(claim.misdated_until_us > start_us, claim.reserved_us + 0 < end_us)
        .where(claim.position + 0 <= as_of)
        .order_by(claim.misdated_until_us, claim.position)
    )
    kinds: list[tuple[_Query, Callable[[Any], Gap]]] = [
        (silent, lambda row: _silence(row, as_of)),
        (unseen, lambda row: _unseen_end(row.id, *map(from_us, row[1:]))),
        (misdated, lambda row: _misdated(row.id, *map(from_us, row[1:]))),
    ]
    listed, left_out = during(fleet.both(), start, end), 0
    for query, gap_of in kinds:
        rows = await database.fetch(query.limit(MOST_LISTED))
        listed += map(gap_of, rows)
        if len(rows) == MOST_LISTED:
            counting = select(func.count()).select_from(query.order_by(None).subquery())
            left_out += (await database.fetch(counting))[0][0] - MOST_LISTED
    return sorted(listed, key=lambda gap: gap.start), left_out


async def _lost_periods(database: Database, as_of: int) -> list[Gap]:
    """Each loss of events: from the last event that survived, to the last report of the loss."""
    query = select(notices.c.position).where(notices.c.type == ev.LogBroken.type)
    breaks = [entry for entry in await log.selected(database, query) if entry.position <= as_of]
    ends: dict[datetime, datetime] = {}
    starts: dict[datetime, datetime] = {}
    corrections = await log.corrections(database) if breaks else []
    for event in (corrected_event(chain.decode(entry), corrections) for entry in breaks):
        if isinstance(event.data, ev.LogBroken):
            # Events written since the restore are later than the lost event that the witness saw.
            written = event.data.written_at
            seen_at = corrected(written, event.position, corrections) if written else event.time
            if seen_at not in starts:
                survivor = await log.position_at(database, seen_at, event.position - 1)
                starts[seen_at] = await log.time_of(database, survivor)
            ends[starts[seen_at]] = event.time
    return [Gap(start, end, "the log lost events") for start, end in ends.items()]


def during(gaps: list[Gap], start: datetime, end: datetime | None) -> list[Gap]:
    return [g for g in gaps if (end is None or g.start <= end) and (g.end is None or g.end > start)]


def _silences(start: datetime, end: datetime | None) -> _Query:
    row = conditions.c
    begun = [row.start_us <= to_us(end)] if end else []
    query = select(conditions).where(row.type == SILENCE, row.end_us > to_us(start), *begun)
    return query.order_by(row.start_us, row.position)


def _silence(row: Row[*tuple[Any, ...]], as_of: int = MAX_POSITION) -> Gap:
    has_ended = row.end_position is not None and row.end_position <= as_of
    end = from_us(row.end_us) if has_ended else None
    subject = f"the {row.owner} of node {row.node}" if row.owner else f"node {row.node}"
    return Gap(from_us(row.start_us), end, f"{subject} was silent")


def _unseen_end(claim: str, last_seen: datetime, released: datetime) -> Gap:
    return Gap(last_seen, released, f"claim {claim} ended at an unknown time")


def _misdated(claim: str, reserved: datetime, written: datetime) -> Gap:
    return Gap(reserved, written, f"claim {claim} began at an unknown time")
