"""The usage report: GPU-hours over a window, as the log stood at one position.

Sums are whole microseconds times whole millionths of a card until the last step, so the order
of rows and the choice of database cannot change a figure. A long report is added up one range of
groups at a time, so memory holds only that range.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from types import MappingProxyType
from typing import Any, NamedTuple

from sqlalchemy import select

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.times import start_of_day
from gpuledger.api.protocol import MAX_PAGE
from gpuledger.api.views.history import UsageRow
from gpuledger.core.model.fields import MAX_POSITION
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.model.money import PRICE_DECIMALS
from gpuledger.core.state.billing import Billing
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.store.database import Database
from gpuledger.store.history import gaps, usage_queries
from gpuledger.store.history.rates import HELD_PER_GPU_HOUR, Interval, Rates, as_money
from gpuledger.store.history.tables import spans
from gpuledger.store.pacing import Pace
from gpuledger.store.schema import claims

KEYS = ("owner", "project", "node", "model", "task", "day", "month")
MAX_PERIODS = 7500  # twenty years, by day
GROUPS_AT_ONCE = MAX_PAGE + 1  # one more shows that there is another page

GroupKey = tuple[str, ...]  # a group's sort key: its owner, project and so on, with "" for a null


class Period(NamedTuple):
    start: datetime
    end: datetime
    label: dict[str, str]


class ReportSettings(NamedTuple):
    """The settings that all the periods of one report share. `fleet` is as of `as_of`.

    If `named` is given, the groups that it does not name are added up into one row. `only`
    has the owner or the project to which the report is limited.
    """

    database: Database
    keys: Sequence[str]
    as_of: int
    fleet: gaps.FleetWide
    pace: Pace
    named: Sequence[str] | None = None
    rates: Rates = Rates()
    only: Mapping[str, str] = MappingProxyType({})

    @property
    def shape(self) -> usage_queries.Shape:
        collation, is_priced = self.database.code_point_order, bool(self.rates.prices)
        return usage_queries.Shape(grouped(self.keys), collation, tuple(self.only), is_priced)

    def group_key(self, row: UsageRow) -> GroupKey:
        return tuple(getattr(row, key) or "" for key in grouped(self.keys))


class _KeyRange(NamedTuple):
    """A range of groups, by their sort keys. None is no bound."""

    after: GroupKey | None = None
    upto: GroupKey | None = None


class _TooManyGroups(Exception):
    pass


@dataclass(slots=True)
class Total:
    """One group's sums, in the units of rates.py."""

    held: int = 0
    assigned: int = 0
    busy: int | None = None
    unconfirmed: int = 0
    open_holdings: int = 0
    unpriced: int = 0
    cost: int = 0
    unconfirmed_cost: int = 0

    def add(self, held: int, unconfirmed: int, rate: int | None) -> None:
        self.held += held
        self.unconfirmed += unconfirmed
        if rate is None:
            self.unpriced += held
        else:
            self.cost += held * rate
            self.unconfirmed_cost += unconfirmed * rate

    def money(self, decimals: int) -> Decimal | None:
        """None if nothing of it has a price."""
        return None if self.unpriced == self.held else as_money(self.cost, decimals)


async def settings(
    database: Database, keys: Sequence[str], billing: Billing, as_of: int, pace: Pace
) -> ReportSettings:
    """For a report of all use, with the gaps and the prices that the log knew at `as_of`."""
    fleet, rates = await gaps.fleet_wide(database, as_of), Rates(billing.prices_as_of(as_of))
    return ReportSettings(database, keys, as_of, fleet, pace, rates=rates)


def parse_keys(text: str) -> list[str]:
    keys = list(dict.fromkeys(filter(None, (key.strip().lower() for key in text.split(",")))))
    if unknown := [key for key in keys if key not in KEYS]:
        raise Invalid(f"cannot group by {unknown[0]}; the choices are {', '.join(KEYS)}")
    return keys


def grouped(keys: Sequence[str]) -> tuple[str, ...]:
    """The keys to group by inside one period: all but the calendar's."""
    return tuple(key for key in keys if key not in ("day", "month"))


async def first_reservation(database: Database, as_of: int) -> datetime | None:
    query = select(claims.c.reserved_us).where(
        claims.c.position + 0 <= as_of, claims.c.span != spans.NEVER_GRANTED
    )
    rows = await database.fetch(query.order_by(claims.c.reserved_us).limit(1))
    return from_us(rows[0][0]) if rows else None


async def default_start(database: Database, as_of: int) -> datetime | None:
    """Where a report with no start begins. A misdated claim counts from when it was logged."""
    claim, known = claims.c, claims.c.position + 0 <= as_of
    dated = select(claim.reserved_us).where(
        known, claim.span != spans.NEVER_GRANTED, claim.misdated_until_us.is_(None)
    )
    misdated = select(claim.misdated_until_us).where(known, claim.misdated_until_us.is_not(None))
    times = [
        time_us
        for query in (dated, misdated)
        for (time_us,) in await database.fetch(query.order_by(*query.selected_columns).limit(1))
    ]
    return from_us(min(times)) if times else None


def periods(start: datetime, end: datetime, keys: Sequence[str], zone: tzinfo) -> list[Period]:
    """The window, cut at each local midnight or month's end if the keys ask for that."""
    found: list[Period] = []
    for period in _calendar_periods(start, end, keys, zone):
        if len(found) == MAX_PERIODS:
            raise Invalid(f"the report has over {MAX_PERIODS} periods; shorten it, or go by month")
        found.append(period)
    return found


async def rows(
    report: ReportSettings, period: Period, after: GroupKey | None = None
) -> AsyncIterator[UsageRow]:
    """One period's rows, in the order of their groups' sort keys."""
    keys = grouped(report.keys)
    async for place, total in totals_of(report, period, after):
        extra: dict[str, Any] = {k: n or None for k, n in zip(keys, place, strict=True)}
        extra |= period.label
        if report.rates.prices:
            extra["cost"] = total.money(PRICE_DECIMALS)
            extra["unpriced_gpu_hours"] = total.unpriced / HELD_PER_GPU_HOUR
        yield UsageRow(
            **extra,
            gpu_hours=total.held / HELD_PER_GPU_HOUR,
            assigned_gpu_hours=total.assigned / HELD_PER_GPU_HOUR,
            busy_gpu_hours=None if total.busy is None else total.busy / HELD_PER_GPU_HOUR,
            unconfirmed_gpu_hours=total.unconfirmed / HELD_PER_GPU_HOUR,
            busy_is_final=not total.open_holdings,
        )


async def totals_of(
    report: ReportSettings, period: Period, after: GroupKey | None = None
) -> AsyncIterator[tuple[GroupKey, Total]]:
    async for totals in _totals_by_range(report, period, after):
        async for place in report.pace(sorted(totals)):  # quick: a range is small
            if (total := totals.pop(place)).held:
                yield place, total


async def _totals_by_range(
    report: ReportSettings, period: Period, after: GroupKey | None
) -> AsyncIterator[dict[GroupKey, Total]]:
    if after is None:  # most periods have few groups, and need not pay for finding ranges
        try:
            whole = await _totals(report, period, _KeyRange())
        except _TooManyGroups:
            after = ("",) * len(grouped(report.keys))
            yield await _totals(report, period, _KeyRange(None, after))
        else:
            yield whole
            return
    while after:
        upto = await _end_of_range(report, period, after)
        yield await _totals(report, period, _KeyRange(after, upto))
        after = upto


async def _end_of_range(report: ReportSettings, period: Period, after: GroupKey) -> GroupKey | None:
    """The next range's last key, or None at the end. Reading only names is far cheaper."""
    query = usage_queries.nth_group(report.shape)
    values = _values(report, (period.start, period.end), _KeyRange(after))
    found = await report.database.fetch(query, values | {"skip": GROUPS_AT_ONCE - 1})
    return tuple(found[0]) if found else None


async def _totals(
    report: ReportSettings, period: Period, groups: _KeyRange
) -> dict[GroupKey, Total]:
    totals = defaultdict[GroupKey, Total](Total)
    for elapsed in billed_parts(report, period.start, period.end):
        await _add_up(totals, report, elapsed, groups)
        for lost in _inside(report.fleet.lost, *elapsed):
            # All use while events were lost is unconfirmed. Add the part not yet counted so.
            within = defaultdict[GroupKey, Total](Total)
            await _add_up(within, report, lost, groups)
            async for place, part in report.pace(within.items()):
                totals[place].unconfirmed += part.held - part.unconfirmed
                totals[place].unconfirmed_cost += part.cost - part.unconfirmed_cost
    return totals


def billed_parts(report: ReportSettings, start: datetime, end: datetime) -> Iterator[Interval]:
    """The parts of a window in which time really passed, cut wherever a price begins."""
    for elapsed in _outside(report.fleet.skipped, start, end):
        yield from report.rates.unchanged_parts(*elapsed)


async def _add_up(
    totals: defaultdict[GroupKey, Total],
    report: ReportSettings,
    interval: Interval,
    groups: _KeyRange,
) -> None:
    database, values = report.database, _values(report, interval, groups)
    # The first try reads all the groups at once, and gives up if they are too many.
    is_first_try = bool(grouped(report.keys)) and groups == _KeyRange()
    values["most"] = GROUPS_AT_ONCE if is_first_try else MAX_POSITION
    options = groups.after is not None, groups.upto is not None, report.named is not None
    is_compound = is_first_try and (len(grouped(report.keys)) > 1 or report.rates.prices)
    fetch = database.fetch_few_groups if is_compound else database.fetch
    for query in usage_queries.sums(report.shape, *options):
        found = await fetch(query, values)
        if is_first_try and max(len(found), len(totals)) >= GROUPS_AT_ONCE:
            raise _TooManyGroups
        async for row in report.pace(found):
            *place, model, is_preemptible, share, card_milli = row[:-5]
            held_us, assigned_us, busy, confirmed_us, still_open = row[-5:]
            total, millionths = totals[tuple(place)], share * card_milli
            held = int(held_us) * millionths
            rate = report.rates.at(interval[0], model, bool(is_preemptible))
            total.add(held, held - int(confirmed_us) * millionths, rate)
            total.assigned += int(assigned_us) * millionths
            total.open_holdings += int(still_open)
            if busy is not None:
                total.busy = (total.busy or 0) + int(busy) * 1000 * card_milli


def source_values(report: ReportSettings, interval: Interval) -> dict[str, Any]:
    """The parameters of `usage_queries.sources`."""
    only = {f"only_{column}": name for column, name in report.only.items()}
    return {"start": to_us(interval[0]), "end": to_us(interval[1]), "as_of": report.as_of, **only}


def _values(report: ReportSettings, interval: Interval, groups: _KeyRange) -> dict[str, Any]:
    values = source_values(report, interval)
    for bound, place in groups._asdict().items():
        values |= {f"{bound}_{number}": name for number, name in enumerate(place or ())}
    return values | {"named": report.named}


def _outside(covering: list[Gap], start: datetime, end: datetime) -> Iterator[Interval]:
    """The parts of a window that none of the gaps cover."""
    for gap in sorted(gaps.during(covering, start, end), key=lambda gap: gap.start):
        if gap.start > start:
            yield start, gap.start
        start = max(start, gap.end or end)
    if start < end:
        yield start, end


def _inside(covering: list[Gap], start: datetime, end: datetime) -> Iterator[Interval]:
    """The parts of a window that any of the gaps cover, without overlaps."""
    return _outside([Gap(*part, "") for part in _outside(covering, start, end)], start, end)


def _calendar_periods(
    start: datetime, end: datetime, keys: Sequence[str], zone: tzinfo
) -> Iterator[Period]:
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
