"""The usage page: GPU-hours and cost by owner, project, model or node, as a chart and as CSV."""

import csv
import io
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from math import ceil
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.spreadsheets import csv_cell
from gpuledger.api.forms.times import start_of_day
from gpuledger.api.views.history import UsageRow
from gpuledger.core.model.fields import Name
from gpuledger.core.model.log_gaps import Gap
from gpuledger.server import time_travel
from gpuledger.server.dashboard import charts
from gpuledger.server.dashboard.filters import clock
from gpuledger.server.dashboard.page_call import Download, Page, PageCall
from gpuledger.server.http.routing import Query, Routes
from gpuledger.store.history import gaps, usage
from gpuledger.store.history.rates import Rates
from gpuledger.store.history.timeline import Window

DEFAULT_DAYS = 7
PRESET_DAYS = (DEFAULT_DAYS, 30, 90, 365)
LONGEST_BY_DAY = timedelta(days=93)
LONGEST = timedelta(days=3660)
MAX_ROWS = 200  # the CSV has them all
FIGURES = ("gpu_hours", "assigned_gpu_hours", "busy_gpu_hours")
WARNINGS_IN_A_ROW = 5
PART_CHARACTERS = 2**16

pages = Routes()


class UsageQuery(Query, frozen=True, rename={"start": "from", "end": "to"}):
    by: Literal["owner", "project", "model", "node"] = "owner"
    start: Name | None = None
    end: Name | None = None


class CsvQuery(UsageQuery, frozen=True):
    rows: Literal["periods", "totals"] = "periods"  # each day or month, or as the page's table


class Report(NamedTuple):
    window: Window
    unit: str  # day or month
    question: usage.ReportSettings
    periods: list[usage.Period]
    unconfirmed: list[Gap]
    more_unconfirmed: int  # how many were too many to list
    currency: str | None

    @property
    def has_prices(self) -> bool:
        return bool(self.question.rates.prices)

    @property
    def whole(self) -> usage.Period:
        return usage.Period(*self.window, {})


@dataclass
class Totals:
    """The totals of a whole report, with the rows of its MAX_ROWS largest groups."""

    groups: int = 0
    held: float = 0
    assigned: float = 0
    busy: float | None = None
    unconfirmed: float = 0
    unpriced: float = 0
    cost: Decimal | None = None  # None while nothing has a price
    is_final: bool = True
    heaviest: list[UsageRow] = field(default_factory=list)

    def add(self, row: UsageRow) -> None:
        self.groups += 1
        self.held += row.gpu_hours
        self.assigned += row.assigned_gpu_hours
        self.unconfirmed += row.unconfirmed_gpu_hours
        self.is_final &= row.busy_is_final
        if row.busy_gpu_hours is not None:
            self.busy = (self.busy or 0) + row.busy_gpu_hours
        self.unpriced += row.unpriced_gpu_hours or 0
        if isinstance(row.cost, Decimal):
            self.cost = (self.cost or 0) + row.cost
        insort(self.heaviest, row, key=lambda each: -each.gpu_hours)
        del self.heaviest[MAX_ROWS:]


@pages("GET", "/usage")
async def show_usage(call: PageCall, query: UsageQuery) -> Page:
    report, totals = await _report(call, query), Totals()
    # Rank over the whole period first, so that each column needs to keep only the top groups.
    async for row in usage.rows(report.question, report.whole):
        totals.add(row)
    ranking = {getattr(row, query.by) or "": row for row in totals.heaviest}
    colours = charts.colours(Counter({name: row.gpu_hours for name, row in ranking.items()}))
    columns, coloured = {}, report.question._replace(named=list(colours), rates=Rates())
    for period in report.periods:
        column = columns[period.label[report.unit]] = defaultdict[int, float](float)
        async for row in usage.rows(coloured, period):
            column[colours.get(getattr(row, query.by) or "", 0)] += row.gpu_hours
    highest = max((sum(column.values()) for column in columns.values()), default=0)
    step = charts.round_step(highest)
    today = call.now.astimezone(call.zone).date()
    values = {
        "query": query,
        "report": report,
        "totals": totals,
        "ranking": ranking,
        "colours": colours,
        "names": {colour: name for name, colour in colours.items()},
        "columns": columns,
        "step": step,
        "steps": max(1, ceil(highest / step)),
        "presets": {
            days: start_of_day(today - timedelta(days=days - 1), call.zone) for days in PRESET_DAYS
        },
        "today": start_of_day(today, call.zone),
    }
    return Page("usage.html", values, None if report.window.end < call.now else 60)


@pages("GET", "/usage.csv")
async def download_usage(call: PageCall, query: CsvQuery) -> Download:
    parts = _csv(await _report(call, query), query, call.zone)
    return Download(f"usage-by-{query.by}.csv", "text/csv; charset=utf-8", parts)


async def _csv(report: Report, query: CsvQuery, zone: ZoneInfo) -> AsyncIterator[bytes]:
    # New columns go last, for programs that read them by number.
    is_split = query.rows == "periods"
    first = (*[report.unit] * is_split, query.by, *FIGURES)
    last = "unconfirmed_gpu_hours", "busy_is_final"
    money = ["cost", "currency", "unpriced_gpu_hours"] * report.has_prices
    about = [*(time.astimezone(zone).isoformat() for time in report.window), zone.key]
    text = io.StringIO()
    csv.writer(text).writerow([*first, "from", "to", "tz", *last, "warnings", *money])
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)

    def write(row: UsageRow, warnings: str) -> None:
        cells = [*attrgetter(*first)(row), *about, *attrgetter(*last)(row), warnings]
        if money:  # a cost that is unknown is empty, and never 0
            cost = row.cost if isinstance(row.cost, Decimal) else None
            cells += [cost, report.currency, row.unpriced_gpu_hours or 0.0]
        table.writerow(map(csv_cell, cells))

    for period in report.periods if is_split else [report.whole]:
        warnings, is_empty = _warnings(report, Window(period.start, period.end), zone), True
        async for row in usage.rows(report.question, period):
            write(row, warnings)
            is_empty = False
            if text.tell() >= PART_CHARACTERS:
                yield text.getvalue().encode()
                text.truncate(text.seek(0))
        if warnings and is_empty:  # or lost events would read as a day with no use
            keys: dict[str, Any] = {**period.label, query.by: ""}
            write(UsageRow(**keys), warnings)
    yield text.getvalue().encode()


def _warnings(report: Report, period: Window, zone: ZoneInfo) -> str:
    found = [gap for gap in gaps.during(report.unconfirmed, *period) if gap.start < period.end]
    sentences = [
        f"Unconfirmed: {gap.reason} from {clock(gap.start, zone)} "
        + (f"to {clock(gap.end, zone)}." if gap.end else "on.")
        for gap in found[:WARNINGS_IN_A_ROW]
    ]
    if found[WARNINGS_IN_A_ROW:] or report.more_unconfirmed:
        sentences.append("The report has more unconfirmed periods than are named here.")
    return " ".join(sentences)


async def _report(call: PageCall, query: UsageQuery) -> Report:
    # Does not reuse the REST route, which writes an event so that "now" has a position.
    start, end = time_travel.parse_period(call, query.start, query.end, call.zone.key)
    end = min(end or call.now, call.now)
    last_day = (end - timedelta(microseconds=1)).astimezone(call.zone).date()
    start = start or start_of_day(last_day - timedelta(days=DEFAULT_DAYS - 1), call.zone)
    if not timedelta(0) <= end - start <= LONGEST:
        raise Invalid("a report starts in the past, and covers ten years at most")
    unit = "day" if end - start <= LONGEST_BY_DAY else "month"
    keys, position = (query.by, unit), await call.term.derived.wait_for_history()
    database, periods = call.term.database, usage.periods(start, end, keys, call.zone)
    billing = call.state.billing
    question = await usage.settings(database, keys, billing, position, call.pace)
    unconfirmed = await gaps.in_report(database, start, end, position, question.fleet)
    return Report(Window(start, end), unit, question, periods, *unconfirmed, billing.currency)
