"""Draws up a month's statement from the history tables. Closing and auditing both use this.

What is learnt about a closed month is found by counting it again. The difference from all that has
been billed for it so far is a correction. So statements and corrections add up to a fresh count.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace
from sqlalchemy import func, select

from gpuledger.core.log import chain
from gpuledger.core.log import events as ev
from gpuledger.core.log.errors import BadLog
from gpuledger.core.model.money import NO_COST, Amendment, Line, LineKey, Month, Statement, Waiver
from gpuledger.core.state.billing import Billing, Closed
from gpuledger.core.state.packed import to_us
from gpuledger.store import log
from gpuledger.store.database import Database
from gpuledger.store.history import usage
from gpuledger.store.history.rates import as_money, as_nano_hours
from gpuledger.store.pacing import Pace
from gpuledger.store.schema import late_events


async def settings(
    database: Database, billing: Billing, as_of: int, pace: Pace
) -> usage.ReportSettings:
    return await usage.settings(database, ("project", "owner", "model"), billing, as_of, pace)


async def draw_up(
    database: Database, billing: Billing, month: Month, as_of: int, pace: Pace
) -> Statement:
    """For an open month. The tables must have reached `as_of`, and `billing` be as of then."""
    report = await settings(database, billing, as_of, pace)
    known_until = min(month.end, await log.time_of(database, as_of))
    lines = await _count(report, replace(month, end=known_until))
    amendments: list[Amendment] = []
    if month.name == billing.next_to_close:
        for closed in await _maybe_changed(report, billing):
            billed = await _billed_for(database, billing, closed)
            counted = await _count(report, closed.month)
            amendments += _differences(billing, closed.month, counted, billed)
    amendments += _differences(billing, month, lines, lines)
    amendments += (a for a in billing.adjustments if billing.is_due_in(month.name, a.month))
    return Statement(month, as_of, billing.currency, tuple(lines), tuple(amendments))


async def stored(database: Database, closed: Closed) -> Statement:
    for event in map(chain.decode, await log.at(database, [closed.position])):
        if isinstance(event.data, ev.MonthClosed):
            return event.data.statement
    raise BadLog(closed.position, f"the statement of {closed.month.name} is missing")


async def _count(report: usage.ReportSettings, month: Month) -> list[Line]:
    period = usage.Period(month.start, month.end, {})
    return [
        Line(
            project or None,
            owner,
            model or None,
            as_nano_hours(total.held),
            total.money(2),
            as_nano_hours(total.unpriced),
            as_nano_hours(total.unconfirmed),
            as_money(total.unconfirmed_cost, 2),
        )
        async for (project, owner, model), total in usage.totals_of(report, period)
    ]


async def _maybe_changed(report: usage.ReportSettings, billing: Billing) -> list[Closed]:
    """The closed months that the events since the last close can have changed."""
    last = billing.closed[-1].as_of
    if billing.set_back_at > last:
        return list(billing.closed)
    since = late_events.c.position > last, late_events.c.position <= report.as_of
    query = select(func.min(late_events.c.occurred_us)).where(*since)
    ((earliest_us,),) = await report.database.fetch(query)
    waived = {waiver.month for waiver in billing.waivers}  # what is unconfirmed can still grow
    return [
        closed
        for closed in billing.closed
        if closed.month.name in waived
        or (earliest_us is not None and earliest_us < to_us(closed.month.end))
    ]


async def _billed_for(database: Database, billing: Billing, closed: Closed) -> list[Line]:
    """Its own lines, and the corrections to them since. Adjustments stand apart."""
    lines = list[Line]()
    for later in billing.closed[billing.closed.index(closed) :]:
        statement = await stored(database, later)
        lines += statement.lines if later is closed else ()
        lines += (
            each.line
            for each in statement.amendments
            if each.month == closed.month.name and each.kind != "adjustment"
        )
    return lines


def _differences(
    billing: Billing, month: Month, counted: Iterable[Line], billed: Iterable[Line]
) -> Iterator[Amendment]:
    waivers = {w.project: w for w in billing.waivers if w.month == month.name}
    if not waivers and counted is billed:
        return
    signed: dict[LineKey, list[tuple[int, Line]]] = defaultdict(list)
    waived: dict[LineKey, Waiver] = {}
    for line in counted:
        waiver = waivers.get(line.project) or waivers.get(None)
        if waiver and line.unconfirmed_nano_hours:
            waived[line.key], line = waiver, _confirmed_part(line)
        signed[line.key].append((1, line))
    for line in billed:
        signed[line.key].append((-1, line))

    for key, parts in signed.items():
        hours = sum(sign * line.nano_hours for sign, line in parts)
        unpriced = sum(sign * line.unpriced_nano_hours for sign, line in parts)
        costs = [sign * line.cost for sign, line in parts if line.cost is not None]
        line = Line(*key, hours, sum(costs, NO_COST) if costs else None, unpriced)
        if not (hours or unpriced or line.cost):
            continue
        if waiver := waived.get(key):
            yield Amendment(month.name, "waiver", line, waiver.reason)
        else:
            yield Amendment(month.name, "recount", line)


def _confirmed_part(line: Line) -> Line:
    hours = line.nano_hours - line.unconfirmed_nano_hours
    cost = None if line.cost is None else line.cost - line.unconfirmed_cost
    return Line(*line.key, hours, cost, min(hours, line.unpriced_nano_hours))
