"""GPU-hours over a window, as the log stood at one position.

Sums are whole microseconds times whole thousandths of a GPU until the last step, so the order
of rows and the choice of database cannot change a figure.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Select,
    and_,
    case,
    func,
    literal,
    select,
)

from gpuledger.core.answers import UsageRow
from gpuledger.core.errors import Invalid
from gpuledger.core.fields import WHOLE
from gpuledger.core.times import start_of_day
from gpuledger.store import spans
from gpuledger.store.database import Database
from gpuledger.store.schema import claims, from_us, holdings, to_us

KEYS = ("owner", "project", "node", "model", "day", "month")
MAX_PERIODS = 7500  # twenty years, by day
_UNITS_PER_GPU_HOUR = 3600 * 1_000_000 * WHOLE


class Period(NamedTuple):
    start: datetime
    end: datetime
    label: dict[str, str]


@dataclass
class _Total:
    held: int = 0
    assigned: int = 0
    busy: int | None = None


def parse_keys(text: str) -> list[str]:
    keys = list(dict.fromkeys(filter(None, (key.strip().lower() for key in text.split(",")))))
    if unknown := [key for key in keys if key not in KEYS]:
        raise Invalid(f"cannot group by {unknown[0]}; the choices are {', '.join(KEYS)}")
    return keys


async def first_reservation(database: Database, as_of: int) -> datetime | None:
    query = select(claims.c.reserved_us).where(
        claims.c.position + 0 <= as_of, claims.c.span != spans.NEVER_GRANTED
    )
    rows = await database.fetch(query.order_by(claims.c.reserved_us).limit(1))
    return from_us(rows[0][0]) if rows else None


def periods(start: datetime, end: datetime, keys: Sequence[str], zone: tzinfo) -> list[Period]:
    """The window, cut at each local midnight or month's end if the keys ask for that."""
    found: list[Period] = []
    for period in _cut(start, end, keys, zone):
        if len(found) == MAX_PERIODS:
            raise Invalid(f"that is over {MAX_PERIODS} periods; shorten the window, or go by month")
        found.append(period)
    return found


async def rows(
    database: Database, period: Period, keys: Sequence[str], as_of: int
) -> list[UsageRow]:
    grouped = [key for key in keys if key not in period.label]
    start_us, end_us = to_us(period.start), to_us(period.end)
    queries = [
        _sums(spans.begun_before(start_us), grouped, start_us, end_us, as_of),
        _sums(claims, grouped, start_us, end_us, as_of).where(
            claims.c.reserved_us >= start_us, claims.c.reserved_us < end_us
        ),
    ]
    totals: dict[tuple[Any, ...], _Total] = {}
    for query in queries:
        for *group, share_milli, held_us, assigned_us, busy in await database.fetch(query):
            total = totals.setdefault(tuple(group), _Total())
            total.held += int(held_us) * share_milli
            total.assigned += int(assigned_us) * share_milli
            if busy is not None:
                total.busy = (total.busy or 0) + int(busy) * 1000
    return [
        UsageRow(
            **dict(zip(grouped, group, strict=True), **period.label),
            gpu_hours=total.held / _UNITS_PER_GPU_HOUR,
            assigned_gpu_hours=total.assigned / _UNITS_PER_GPU_HOUR,
            busy_gpu_hours=None if total.busy is None else total.busy / _UNITS_PER_GPU_HOUR,
        )
        for group, total in sorted(totals.items(), key=lambda t: [k or "" for k in t[0]])
        if total.held
    ]


def _cut(start: datetime, end: datetime, keys: Sequence[str], zone: tzinfo) -> Iterator[Period]:
    day = start.astimezone(zone).date()
    while start < end:
        names = {"day": day.isoformat(), "month": f"{day:%Y-%m}"}
        label = {key: name for key, name in names.items() if key in keys}
        if "day" in keys:
            day += timedelta(days=1)
        else:
            day = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
        until = min(end, start_of_day(day, zone)) if label else end
        if until > start:
            yield Period(start, until, label)
            start = until


def _sums(
    source: FromClause, keys: Sequence[str], start_us: int, end_us: int, as_of: int
) -> Select[*tuple[Any, ...]]:
    claim = source.c
    start, end = literal(start_us, BigInteger), literal(end_us, BigInteger)
    ended_inside = and_(claim.released_position <= as_of, claim.released_us < end)
    until = case((ended_inside, claim.released_us), else_=end)

    def length(since: ColumnElement[int]) -> ColumnElement[int]:
        clipped = case((since > start, since), else_=start)
        return case((until > clipped, until - clipped), else_=0)

    assigned = case((claim.assigned_position <= as_of, length(claim.assigned_us)), else_=0)
    held = length(claim.reserved_us)
    # In milliseconds, or the sum of a large fleet's year would overflow 64 bits.
    busy = case((claim.released_position <= as_of, held // 1000 * claim.busy_milli))
    groups = [holdings.c.model if key == "model" else claim[key] for key in keys]
    return (
        select(*groups, claim.share_milli, *map(func.sum, (held, assigned, busy)))
        .join_from(source, holdings, holdings.c.position == claim.position)
        .where(claim.position + 0 <= as_of)  # the sum keeps the planner on the index of times
        .group_by(*groups, claim.share_milli)
    )
