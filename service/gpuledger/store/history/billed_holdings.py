"""The holdings behind a statement's rows, each with its hours and cost in that month."""

from typing import Any

from sqlalchemy import Row, select, tuple_

from gpuledger.api.views.billing import BilledHolding
from gpuledger.core.model.money import PRICE_DECIMALS, Month
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.store.history import usage, usage_queries
from gpuledger.store.history.rates import HELD_PER_GPU_HOUR
from gpuledger.store.schema import holdings

Place = tuple[int, int, int]  # a holding's start, its claim's position, and its slot

_OF_CLAIM = "id task owner project node share_milli preemptible released_us released_position"


async def page(
    report: usage.ReportSettings, month: Month, no_project: bool, after: Place, limit: int
) -> tuple[list[BilledHolding], Place | None]:
    """Oldest first, with the place after which the next page starts. A page can be short."""
    values = usage.source_values(report, (month.start, month.end))
    rows: list[Row[*tuple[Any, ...]]] = []
    for source, overlaps in usage_queries.sources(tuple(report.only)):
        claim = source.c
        place = claim.reserved_us, claim.position, holdings.c.slot
        query = (
            select(*place, *(claim[name] for name in _OF_CLAIM.split()))
            .add_columns(holdings.c.gpu, holdings.c.model, holdings.c.card_milli)
            .join_from(source, holdings, holdings.c.position == claim.position)
            .where(*overlaps, claim.reserved_us >= after[0], tuple_(*place) > after)
            .where(*([claim.project.is_(None)] if no_project else []))
        )
        rows += await report.database.fetch(query.order_by(*place).limit(limit - len(rows)), values)
    found = [each async for row in report.pace(rows) if (each := _billed(report, month, row))]
    last = rows[-1] if len(rows) == limit else None
    return found, last and (last.reserved_us, last.position, last.slot)


def _billed(report: usage.ReportSettings, month: Month, row: Any) -> BilledHolding | None:
    has_ended = row.released_position is not None and row.released_position <= report.as_of
    start = max(month.start, from_us(row.reserved_us))
    end = min(month.end, from_us(row.released_us)) if has_ended else month.end
    total = usage.Total()
    for since, until in usage.billed_parts(report, start, end):
        held = (to_us(until) - to_us(since)) * row.share_milli * row.card_milli
        total.add(held, 0, report.rates.at(since, row.model, bool(row.preemptible)))
    if not total.held:
        return None
    return BilledHolding(
        *(row.project, row.owner, row.task, row.id, row.node, row.gpu, row.model, start, end),
        preemptible=bool(row.preemptible),
        gpu_hours=total.held / HELD_PER_GPU_HOUR,
        unpriced_gpu_hours=total.unpriced / HELD_PER_GPU_HOUR,
        cost=total.money(PRICE_DECIMALS),
    )
