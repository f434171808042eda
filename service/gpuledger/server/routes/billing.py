"""The routes for prices and months. Every role may read them."""

from datetime import timedelta
from decimal import Decimal

from msgspec.structs import replace

from gpuledger.api.errors import Conflict
from gpuledger.api.forms.months import parse_month
from gpuledger.api.forms.times import parse_zone
from gpuledger.api.requests import billing as rq
from gpuledger.api.statement_totals import total_of
from gpuledger.api.views import billing as views
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.access import require_admin
from gpuledger.core.decisions.billing import month_to_close
from gpuledger.core.model.fields import Name, Position
from gpuledger.core.model.model_names import Model, spelling
from gpuledger.core.model.money import NANO, Line, Month, Statement, price_of
from gpuledger.server import time_travel
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Limit, Query, Routes
from gpuledger.server.routes.history import cursor_numbers, mark_clock
from gpuledger.store import log
from gpuledger.store.history import billed_holdings, statements

_RECOUNTED = "it was reported late, or the ledger's clock was corrected"

routes = Routes()


class HoldingsQuery(Query, frozen=True):
    project: Name | None = None
    no_project: bool = False
    as_of: Position | None = None
    after: str | None = None
    limit: Limit = 5000


@routes("GET", "/v1/prices")
async def list_prices(call: Call) -> views.PriceList:
    """List every price, past and future, by model and time."""
    billing, now = call.state.billing, call.term.writer.now()
    prices, pace = billing.prices_as_of(call.state.position), call.pace
    latest = {(spelling(price.model), price.since): price for price in prices}
    shown = [
        views.PriceView(price.model, price.amount, price.preemptible_amount, price.since)
        for _, price in sorted(latest.items())
    ]
    unpriced = [m async for m in pace(list(+call.state.supply)) if not price_of(m, now, prices)]
    return views.PriceList(billing.currency, shown, unpriced)


@routes("POST", "/v1/prices")
async def set_price(call: Call, body: rq.PriceRequest) -> views.PriceList:
    """Set a price, and list them all. It cannot begin in a closed month. Admins only."""
    call.submit(cmd.SetPrice(call.caller, body))
    return await list_prices(call)


@routes("GET", "/v1/months")
async def list_months(call: Call) -> views.MonthList:
    """List the closed months."""
    billing = call.state.billing
    closed = [
        views.ClosedMonth(c.month.name, c.as_of, c.month.zone, c.month.start, c.month.end)
        for c in billing.closed
    ]
    return views.MonthList(billing.zone, closed, billing.next_to_close)


@routes("PUT", "/v1/months")
async def set_zone(call: Call, body: rq.ZoneRequest) -> views.MonthList:
    """Set the zone at whose midnight months end and budgets renew. Admins only."""
    call.submit(cmd.SetZone(call.caller, body.tz))
    return await list_months(call)


@routes("GET", "/v1/months/{month}")
async def get_month(call: Call, month: Name) -> views.StatementView:
    """Get the statement of a month, named like 2026-11. An open month's is as it stands now."""
    name = parse_month(month)
    if closed := call.state.billing.closing_of(name):
        await call.term.writer.wait_for_commit()
        return await _send(call, await statements.stored(call.term.database, closed), closed=True)
    return await _send(call, await _draw_up(call, call.state.billing.month(name)), closed=False)


@routes("GET", "/v1/months/{month}/holdings")
async def list_holdings(call: Call, month: Name, query: HoldingsQuery) -> views.BilledHoldingPage:
    """List the holdings behind a statement's rows, oldest first: all, or one `project`'s.

    `no_project` asks for those that have none. `as_of` is the statement's `position`.
    """
    billing, database = call.state.billing, call.term.database
    closed, period = billing.closing_of(name := parse_month(month)), billing.month(name)
    if not (closed or query.as_of):
        mark_clock(call, period.end)
    as_of = closed.as_of if closed else query.as_of or call.state.position
    time_travel.check_position(call, as_of)
    await call.term.derived.wait_for_history()

    period = replace(period, end=min(period.end, await log.time_of(database, as_of)))
    report = await statements.settings(database, billing, as_of, call.pace)
    report = report._replace(only={"project": query.project} if query.project else {})
    time, position, slot = cursor_numbers(query.after or "0.0.0", 3)
    found, last = await billed_holdings.page(
        report, period, query.no_project, (time, position, slot), query.limit
    )
    more = last and call.link(as_of=as_of, after=".".join(map(str, last)))
    listed = await long_replies.encode_list(report.pace, found)
    return await long_replies.send(call, views.BilledHoldingPage([], more), holdings=listed)


@routes("POST", "/v1/months/{month}/close")
async def close_month(call: Call, month: Name, body: rq.CloseRequest) -> views.StatementView:
    """Fix a month's statement for good. Months close in order, once they have ended. Admins only.

    Repeating it is harmless.
    """
    require_admin(call.caller, "close a month")
    await call.acquire_slot()
    name, zone = parse_month(month), body.tz and parse_zone(body.tz).key
    if closed := call.state.billing.closing_of(name):
        if zone not in (None, closed.month.zone):
            raise Conflict(f"{name} is closed already, in {closed.month.zone}", "month_closed")
        return await get_month(call, name)

    writer = call.term.writer
    # A ledger whose clock is ahead must not close a month that has yet to end for everyone else.
    now = writer.now() - timedelta(seconds=max(0, writer.clock.ahead_seconds()))
    period = month_to_close(call.state.billing, name, zone, now)
    # The last event must be dated after the month. A clock.stepped is dated before its step.
    call.submit(cmd.MarkClock(call.caller, even_if_idle=True))
    statement = await _draw_up(call, period)
    call.check_token()
    call.submit(cmd.CloseMonth(call.caller, statement))
    return await _send(call, statement, closed=True)


@routes("POST", "/v1/months/{month}/adjustments")
async def adjust_month(call: Call, month: Name, body: rq.AdjustmentRequest) -> views.MonthList:
    """Credit or charge an owner, with the reason. Admins only.

    It shows as a correction: in that month while it is open, and else in the next open month.
    """
    call.submit(cmd.Adjust(call.caller, parse_month(month), body))
    return await list_months(call)


@routes("POST", "/v1/months/{month}/waivers")
async def waive_month(call: Call, month: Name, body: rq.WaiverRequest) -> views.MonthList:
    """Waive a month's unconfirmed hours. It shows as an adjustment does. Admins only."""
    call.submit(cmd.Waive(call.caller, parse_month(month), body))
    return await list_months(call)


async def _draw_up(call: Call, month: Month) -> Statement:
    mark_clock(call, month.end)
    billing, as_of = call.state.billing, call.state.position
    await call.term.derived.wait_for_history()
    return await statements.draw_up(call.term.database, billing, month, as_of, call.pace)


async def _send(call: Call, statement: Statement, *, closed: bool) -> views.StatementView:
    month, pace = statement.month, call.pace
    rows = [views.StatementRow(*_figures(line)) async for line in pace(statement.lines)]
    corrections = [
        views.CorrectionRow(*_figures(each.line), each.month, each.kind, each.reason or _RECOUNTED)
        async for each in pace(statement.amendments)
    ]
    heading = month.name, closed, statement.as_of, month.zone, month.start, month.end
    total = total_of([*rows, *corrections])
    return await long_replies.send(
        call,
        views.StatementView(*heading, statement.currency, total, [], []),
        rows=await long_replies.encode_list(pace, rows),
        corrections=await long_replies.encode_list(pace, corrections),
    )


def _figures(
    line: Line,
) -> tuple[str | None, str, Model, float, Decimal | None, float, float, Decimal]:
    apart = line.unpriced_nano_hours / NANO, line.unconfirmed_nano_hours / NANO
    return *line.key, line.nano_hours / NANO, line.cost, *apart, line.unconfirmed_cost
