"""`db rebuild --check`: compares the derived tables with the log, read-only, in flat memory.

A service may be running meanwhile, so only what the history cursor covered at the start is checked.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Table, func, select

from gpuledger.core.log import chain
from gpuledger.core.log import events as ev
from gpuledger.core.log.chain import GENESIS, Head
from gpuledger.core.log.events import Event
from gpuledger.core.log.replay import Fold
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.state import snapshot
from gpuledger.core.state.clock_changes import Correction
from gpuledger.core.state.state import State
from gpuledger.core.steps import chunks
from gpuledger.store import log, schema, snapshots
from gpuledger.store.database import Database
from gpuledger.store.history import gaps
from gpuledger.store.history.tables import claim_history, conditions, projection, redating
from gpuledger.store.history.tables.claim_history import ClaimHistory

Rows = Sequence[tuple[Any, ...]]
_TABLES = (schema.claims, schema.holdings, schema.notices, schema.conditions, schema.late_events)


async def differences(
    database: Database, upto: int, done: Callable[[float], None] = lambda position: None
) -> AsyncIterator[str]:
    """A sentence for each difference. Raises BadLog if the log itself is damaged."""
    cursor = await _cursor(database)
    if cursor is None:
        yield "history_cursor is empty, or does not match this log or this version"
    corrections, jumps = await log.corrections(database), (await gaps.fleet_wide(database)).skipped
    checker = _Checker(database, (cursor or GENESIS).position, corrections, jumps)
    upto = max(upto, checker.upto)

    fold = Fold(State())
    saved = select(schema.snapshots.c.position).where(
        schema.snapshots.c.version == snapshot.VERSION
    )
    stops = {position for (position,) in await database.fetch(saved)}
    end = (await log.head(database)).position
    for stop in sorted({*stops, upto}):
        async for entries in log.pages(database, fold.head.position, stop):
            fold.take(entries)
            covered = [chain.decode(entry) for entry in entries if entry.position <= checker.upto]
            for difference in await checker.take(covered):
                yield difference
            done(entries[-1].position)
        if stop in stops and (
            stop > end
            or await snapshots.newest(database, stop) != (fold.head, snapshot.take(fold.state))
        ):
            yield f"the snapshot at position {stop} is damaged, or is not what the log gives"
    for difference in await checker.finish():
        yield difference


async def _cursor(database: Database) -> Head | None:
    rows = await database.fetch(select(schema.history_cursor))
    if not rows:
        return None if (await log.head(database)).position else GENESIS
    position, hash_, version = rows[0]
    head = Head(position, hash_)
    trusted = (
        len(rows) == 1 and version == projection.VERSION and await log.contains(database, head)
    )
    return head if trusted else None


class _Checker:
    """Works out the history rows from the log, and checks each against its table once final."""

    def __init__(
        self, database: Database, upto: int, corrections: list[Correction], clock_jumps: list[Gap]
    ) -> None:
        self.upto = upto
        self._pending = corrections  # not reached yet, but already applied to the stored rows
        self._database = database
        self._live: dict[str, ClaimHistory] = {}
        self._conditions = conditions.Tracker()
        self._clock_jumps = clock_jumps
        self._expected = Counter[str]()

    async def take(self, batch: list[Event]) -> list[str]:
        expected: dict[Table, list[tuple[Any, ...]]] = {table: [] for table in _TABLES}
        for event in batch:
            for table, rows in self._rows_of(event):
                if table is not schema.claims:
                    rows = redating.redated_rows(table, rows, self._pending)
                expected[table] += rows
            if isinstance(event.data, ev.ClockSetBack):
                correction = Correction(event)
                self._pending = [each for each in self._pending if each.position > event.position]
                for claim_id, history in self._live.items():
                    self._live[claim_id] = redating.redated(history, [correction])
                self._conditions.redate(partial(redating.redated_us, correction=correction))
        return [
            difference
            for table, rows in expected.items()
            for difference in await self._compare(table, rows)
        ]

    async def finish(self) -> list[str]:
        live = [claim_history.claim_row(each, self._clock_jumps) for each in self._live.values()]
        found = await self._compare(schema.claims, live, self._changed_since)
        ongoing = self._conditions.still_open()
        found += await self._compare(schema.conditions, ongoing, self._ended_since)
        now_at = select(func.coalesce(func.max(schema.history_cursor.c.position), 0))
        for table in _TABLES:
            position = table.c.position
            checked = (position <= self.upto) | (position > now_at.scalar_subquery())
            ((stored,),) = await self._database.fetch(select(func.count()).where(checked))
            if (extra := stored - self._expected[table.name]) > 0:
                found.append(f"{table.name} has {extra} more rows than the log gives")
        return found

    def _rows_of(self, event: Event) -> Iterator[tuple[Table, Rows]]:
        """The rows that this event makes final, apart from later corrections of the clock."""
        yield schema.late_events, projection.late_rows([event])
        if not isinstance(fact := event.data, ev.ClaimFact):
            yield schema.notices, projection.notice_rows(event)
            yield schema.conditions, self._conditions.take(event)
            return
        history = claim_history.add_event(self._live.get(fact.claim), event)
        self._live[fact.claim] = history
        if isinstance(fact, ev.ClaimReserved):
            yield schema.holdings, claim_history.holding_rows(history)
        elif isinstance(fact, ev.ClaimReleased | ev.ClaimCancelled):
            final = redating.redated(self._live.pop(fact.claim), self._pending)
            yield schema.claims, [claim_history.claim_row(final, self._clock_jumps)]

    async def _compare(
        self, table: Table, rows: Rows, excused: Callable[[tuple[Any, ...]], Any] | None = None
    ) -> list[str]:
        found = []
        for wanted in chunks(rows, log.PAGE):
            query = select(table).where(table.c.position.in_({row[0] for row in wanted}))
            stored = set(map(tuple, await self._database.fetch(query)))
            present = {row[0] for row in stored}
            for row in wanted:
                self._expected[table.name] += row[0] in present
                if row not in stored and not (excused and await excused(row)):
                    fault = "differs from the log" if row[0] in present else "is missing"
                    found.append(f"{table.name}: a row for position {row[0]} {fault}")
        return found

    async def _ended_since(self, row: tuple[Any, ...]) -> bool:
        """Whether a running service has ended this condition since the check began."""
        cursor, stored = await _cursor(self._database), schema.conditions.c
        query = select(stored.position).where(
            stored.position == row[0],
            stored.slot == row[1],
            stored.end_position.between(self.upto + 1, (cursor or GENESIS).position),
        )
        return bool(await self._database.fetch(query))

    async def _changed_since(self, row: tuple[Any, ...]) -> bool:
        """Whether a running service has changed this live claim since the check began."""
        cursor = await _cursor(self._database)
        if cursor is None or cursor.position == self.upto:
            return False
        history = (await claim_history.of_claims(self._database, [row[1]])).get(row[1])
        return history is not None and history.positions[-1] > self.upto
