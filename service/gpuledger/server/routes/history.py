"""The routes for questions about the past. Every role may call them."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.months import end_of_month, parse_month, start_of_month
from gpuledger.api.forms.times import parse_zone
from gpuledger.api.protocol import MAX_PAGE
from gpuledger.api.views.history import HistoryPage, Usage, Who
from gpuledger.core import commands as cmd
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.fields import Name, NodeName, Note, Position
from gpuledger.server import time_travel
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Limit, Query, Routes
from gpuledger.store import log
from gpuledger.store.history import gaps, gpu_lookup, listing, usage, who

FRESH_ENOUGH = timedelta(milliseconds=250)
BAD_CURSOR = "`after` is not a valid cursor for this listing; follow the `next` link unchanged"

routes = Routes()


class PeriodQuery(Query, frozen=True, rename={"start": "from", "end": "to"}):
    start: Name | None = None
    end: Name | None = None
    after: str | None = None


class HistoryQuery(PeriodQuery, frozen=True):
    tz: Name = "UTC"
    gpu: Note | None = None
    task: Name | None = None
    owner: Name | None = None
    project: Name | None = None
    node: NodeName | None = None
    limit: Limit = 1000


class UsageQuery(PeriodQuery, frozen=True):
    tz: Name | None = None
    month: Name | None = None
    owner: Name | None = None
    project: Name | None = None
    by: Name = "owner"
    as_of: Position | None = None
    limit: Limit = MAX_PAGE


class WhoQuery(Query, frozen=True):
    gpu: Note
    at: Name | None = None
    tz: Name = "UTC"


class _Cursor(NamedTuple):
    """Where a page of usage starts: in a period, after a group. Older links give rows to skip."""

    period: int
    skip: int = 0
    after: usage.GroupKey | None = None

    def __str__(self) -> str:
        if self.after is None:
            return f"{self.period}.{self.skip}"
        return f"{self.period}~{urlsafe_b64encode(msgspec.json.encode(self.after)).decode()}"

    @classmethod
    def parse(cls, text: str, names: int) -> "_Cursor":
        period, has_group, group = text.partition("~")
        if not has_group:
            number, skip = cursor_numbers(text, 2)
            return cls(number, skip)
        with suppress(ValueError, msgspec.DecodeError):
            after = msgspec.json.decode(urlsafe_b64decode(group), type=tuple[Note, ...])
            if len(after) == names:
                return cls(cursor_numbers(period, 1)[0], after=after)
        raise Invalid(BAD_CURSOR)


@routes("GET", "/v1/who")
async def get_who(call: Call, query: WhoQuery) -> Who:
    """Find who held a GPU, now or `at` a time, and any cordon, fault or use without a claim.

    `gpu` is a UUID, a unique prefix of a UUID, or NODE:INDEX as it was at that time.
    """
    at = time_travel.parse_past_time(call, query.at, query.tz)
    position = await call.term.derived.wait_for_history()
    return await who.who(call.term.database, query.gpu, at, position)


@routes("GET", "/v1/history")
async def get_history(call: Call, query: HistoryQuery) -> HistoryPage:
    """List the holdings that overlap a period, oldest first, with notices about GPUs and nodes.

    As `gpu`, NODE:INDEX means the GPU that was there at the period's end. With `owner`, the notices
    are of that owner's use without a claim. Only admins and auditors see notices about tokens.
    A `task` that ends in `@` matches each task that starts so, as the pods of one name do.
    """
    database, pace = call.term.database, call.pace
    start, end = time_travel.parse_period(call, query.start, query.end, query.tz)
    after = listing.Mark(*cursor_numbers(query.after, 3)) if query.after else listing.BEGINNING
    position = await call.term.derived.wait_for_history()
    gpu = query.gpu and await gpu_lookup.resolve(database, query.gpu, end or call.term.writer.now())
    filters = (gpu, query.task, query.owner, query.project, query.node)
    wanted = listing.Filters(*filters, start, end, call.may_audit)
    page = await listing.page(database, wanted, after, query.limit, pace)
    more = None
    if page.more_after:
        place = ".".join(map(str, page.more_after))
        more = call.link(**_absolute(start, end), **({"gpu": gpu} if gpu else {}), after=place)
    unconfirmed = [] if query.after else await listing.unconfirmed(database, wanted, pace)
    return await long_replies.send(
        call,
        HistoryPage(position, [], [], more),
        holdings=await long_replies.encode_list(pace, page.holdings),
        notices=await long_replies.encode_list(pace, page.notices),
        unconfirmed=await long_replies.encode_list(pace, unconfirmed),
    )


@routes("GET", "/v1/usage")
async def get_usage(call: Call, query: UsageQuery) -> Usage:
    """Sum GPU-hours held and assigned, `by` any of owner, project, node, model, task, day, month.

    `month` is a window like 2026-11, which without `tz` is the same as that month's statement.
    Open claims count up to now. Pass the reply's log position as `as_of` to repeat it exactly.
    """
    database, keys = call.term.database, usage.parse_keys(query.by)
    asked_start, asked_end, tz = _window(call, query)
    resumed = _Cursor.parse(query.after, len(usage.grouped(keys))) if query.after else _Cursor(0)
    if query.as_of is None:
        mark_clock(call, asked_end)
    as_of = call.state.position if query.as_of is None else query.as_of
    time_travel.check_position(call, as_of)
    await call.term.derived.wait_for_history()

    known_until = await log.time_of(database, as_of)
    end = min(asked_end or known_until, known_until)
    find_first = usage.first_reservation if asked_start else usage.default_start
    first = await find_first(database, as_of) or end
    periods = usage.periods(max(asked_start or first, first), end, keys, parse_zone(tz))

    billing = call.state.billing
    only = {key: name for key in ("owner", "project") if (name := getattr(query, key))}
    question = (await usage.settings(database, keys, billing, as_of, call.pace))._replace(only=only)
    rows, cursor = await _usage_page(question, periods, resumed, query.limit)
    period = {} if query.month else _absolute(asked_start, asked_end)
    more = call.link(**period, as_of=as_of, after=str(cursor)) if cursor else None
    shown = asked_start or min(first, end), asked_end or max(end, asked_start or end)
    unconfirmed, left_out = await gaps.in_report(database, *shown, as_of, question.fleet)
    report = Usage(as_of, *shown, tz, keys, unconfirmed, [], more, left_out)
    if question.rates.prices:
        report = replace(report, has_prices=True, currency=billing.currency)
    return await long_replies.send(call, report, rows=rows)


def _window(call: Call, query: UsageQuery) -> tuple[datetime | None, datetime | None, str]:
    if not query.month:
        tz = query.tz or "UTC"
        parse_zone(tz)
        return *time_travel.parse_period(call, query.start, query.end, tz), tz
    if query.start or query.end:
        raise Invalid("give `month`, or `from` and `to`, not both")
    name = parse_month(query.month)
    if query.tz:
        zone = parse_zone(query.tz)
        return start_of_month(name, zone), end_of_month(name, zone), query.tz
    month = call.state.billing.month(name)
    return month.start, month.end, month.zone


async def _usage_page(
    question: usage.ReportSettings, periods: list[usage.Period], start: _Cursor, limit: int
) -> tuple[long_replies.JsonList, _Cursor | None]:
    """One page of rows, and where the next page starts, if there is one."""
    rows, skip, after = long_replies.JsonList(), start.skip, start.after
    for number in range(start.period, len(periods)):
        async for row in usage.rows(question, periods[number], after):
            if rows.count == limit:
                return rows, _Cursor(number, after=after)
            if skip:
                skip -= 1
            else:
                rows.add(row)
            after = question.group_key(row)
        skip, after = 0, None
    return rows, None


def mark_clock(call: Call, end: datetime | None) -> None:
    """A report ends at the time of its position's event, so "up to now" needs a new event."""
    last = call.state.time
    if (end is None or end > last) and call.term.writer.now() - last > FRESH_ENOUGH:
        call.submit(cmd.MarkClock(replace(SYSTEM, via=call.caller.name)))


def _absolute(start: datetime | None, end: datetime | None) -> dict[str, str]:
    """The period in absolute times for the next page's link, since "2h ago" would have moved."""
    return {name: time.isoformat() for name, time in (("from", start), ("to", end)) if time}


def cursor_numbers(after: str, parts: int) -> list[int]:
    if not re.fullmatch(r"\.".join(["[0-9]{1,18}"] * parts), after):
        raise Invalid(BAD_CURSOR)
    return [int(part) for part in after.split(".")]
