"""The `history` listing: holdings and notices in one order, oldest first, a page at a time."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Select,
    and_,
    func,
    literal,
    or_,
    select,
    tuple_,
)

from gpuledger.api.views.claims import Holding
from gpuledger.api.views.history import NoticeView
from gpuledger.core.log import events as ev
from gpuledger.core.model.claim_spec import spec_fields
from gpuledger.core.model.fields import EPOCH, WHOLE
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.core.steps import chunks
from gpuledger.store.database import Database
from gpuledger.store.history import gaps, gpu_lookup
from gpuledger.store.history.tables import claim_history, spans
from gpuledger.store.history.tables.claim_history import ClaimHistory
from gpuledger.store.history.tables.conditions import UNCLAIMED_USE
from gpuledger.store.pacing import UNPACED, Pace
from gpuledger.store.schema import claims, conditions, holdings, notices

# Notices of these types are for admins and auditors alone, wherever notices are shown.
TOKEN_TYPES = (ev.TokenIssued.type, ev.TokenRevoked.type)


class Filters(NamedTuple):
    """A listing's filters. A holding matches if any part of it is in [`start`, `end`)."""

    gpu: str | None = None
    task: str | None = None
    owner: str | None = None
    project: str | None = None
    node: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    with_tokens: bool = False


class Mark(NamedTuple):
    """The sort key of a holding or a notice. It also serves as the cursor between pages."""

    time_us: int
    position: int
    slot: int


BEGINNING = Mark(-1, 0, 0)
RECENT_HOLDINGS = 16  # of a GPU, among which to look for an exclusive one
HOLDINGS_AT_ONCE = 250


class Page(NamedTuple):
    holdings: list[Holding]
    notices: list[NoticeView]
    more_after: Mark | None


async def page(database: Database, wanted: Filters, after: Mark, limit: int, pace: Pace) -> Page:
    held = await holding_marks(database, wanted, after, limit + 1, pace)
    notice_views = await _notices(database, wanted, after, limit + 1, pace)
    ordered = sorted([*held, *notice_views])  # quick: both are in order already
    last = ordered[limit - 1] if len(ordered) > limit else None
    found, fleet = Page([], [], last), await gaps.fleet_wide(database)
    async for some in pace(chunks(held, HOLDINGS_AT_ONCE)):
        if shown := [mark for mark in some if not last or mark <= last]:
            found.holdings.extend(await _holdings(database, shown, fleet, pace))
    async for mark, notice in pace(notice_views.items()):
        if not last or mark <= last:
            found.notices.append(notice)
    return found


async def _holdings(
    database: Database, held: list[Mark], fleet: gaps.FleetWide, pace: Pace
) -> list[Holding]:
    histories = await claim_history.at(database, (mark.position for mark in held))
    shown_claims = [history.claim for history in histories.values()]
    since = min((claim.reserved_at for claim in shown_claims), default=EPOCH)
    ends = [claim.released_at for claim in shown_claims]
    until = max(filter(None, ends), default=None) if all(ends) else None
    nodes = {claim.node for claim in shown_claims}
    node_gaps = await gaps.by_node(database, nodes, since, until, fleet, pace)
    return [_holding(histories[mark.position], mark.slot, node_gaps) async for mark in pace(held)]


async def unconfirmed(database: Database, wanted: Filters, pace: Pace) -> list[Gap]:
    """The gaps that affect the whole listing, even where it has no holding to show them on."""
    found = gaps.during((await gaps.fleet_wide(database)).both(), wanted.start or EPOCH, wanted.end)
    if wanted.start and not (wanted.task or wanted.owner or wanted.project):
        nodes = [wanted.node] if wanted.node else None
        if wanted.gpu and not nodes:
            locations = await gpu_lookup.locations(database, wanted.gpu)
            start_us = to_us(wanted.start)
            nodes = [each.node for each in locations if each.start_us <= start_us < each.end_us]
        found += await gaps.silences_at(database, wanted.start, nodes, pace)
    return found


async def holding_marks(
    database: Database, wanted: Filters, after: Mark, limit: int, pace: Pace = UNPACED
) -> list[Mark]:
    """The keys of the holdings under way when the period starts, then of those begun in it."""
    start_us = to_us(wanted.start) if wanted.start else 0
    found: list[Mark] = []
    if wanted.start and after.time_us < start_us:
        if since := wanted.gpu and await _last_held_whole(database, wanted.gpu, start_us):
            begun: FromClause = claims
            query = _matching(claims, holdings.c.reserved_us, wanted, after, since)
            query = query.where(holdings.c.reserved_us < start_us)
        else:
            begun = spans.begun_before(start_us)
            query = _matching(begun, begun.c.reserved_us, wanted, after, 0)
        query = query.where(or_(begun.c.released_us.is_(None), begun.c.released_us > start_us))
        found += [Mark(*row) async for row in pace(await database.fetch(query.limit(limit)))]
    if len(found) < limit:
        time = holdings.c.reserved_us if wanted.gpu else claims.c.reserved_us  # the indexed one
        query = _matching(claims, time, wanted, after, start_us)
        rows = await database.fetch(query.limit(limit - len(found)))
        found += [Mark(*row) async for row in pace(rows)]
    return found


async def _last_held_whole(database: Database, gpu: str, before_us: int) -> int | None:
    """When the GPU was last granted whole, if recently. All earlier holdings had ended by then.

    This spares a question about one GPU from reading every claim that was live in the fleet.
    """
    latest = (
        select(holdings.c.position, holdings.c.reserved_us)
        .where(holdings.c.gpu == gpu, holdings.c.reserved_us < before_us)
        .order_by(holdings.c.reserved_us.desc())
        .limit(RECENT_HOLDINGS)
        .subquery()
    )
    share = select(claims.c.share_milli).where(claims.c.position == latest.c.position)
    query = select(func.max(latest.c.reserved_us)).where(share.scalar_subquery() == WHOLE)
    overlaps = select(notices).where(notices.c.gpu == gpu, notices.c.type == ev.GpuConflict.type)
    found: int | None = (await database.fetch(query.where(~overlaps.exists())))[0][0]
    return found


def _matching(
    source: FromClause, time: ColumnElement[int], wanted: Filters, after: Mark, start_us: int
) -> Select[int, int, int]:
    order = (time, source.c.position, holdings.c.slot)
    query = select(*order).join_from(source, holdings, holdings.c.position == source.c.position)
    if wanted.gpu:
        query = query.where(holdings.c.gpu == wanted.gpu)
    for name in ("task", "owner", "project", "node"):
        value = getattr(wanted, name)
        if name == "task" and value and value.endswith("@"):  # every pod of this name
            query = query.where(func.substr(source.c.task, 1, len(value)) == value)
        elif value:
            query = query.where(source.c[name] == value)
    return query.where(*_bounds(order, after, start_us, wanted.end)).order_by(*order)


def _bounds(
    order: Sequence[ColumnElement[Any]], after: Mark, start_us: int, end: datetime | None
) -> list[ColumnElement[bool]]:
    time = order[0]
    bounds = [time >= max(start_us, after.time_us)] if start_us or after != BEGINNING else []
    if after != BEGINNING:
        # Not one row comparison: this form gives the planner a plain range on time to estimate.
        rest = tuple_(*order[1:]) > tuple_(*(literal(part, BigInteger) for part in after[1:]))
        bounds.append(or_(time != after.time_us, rest))
    return [*bounds, time < to_us(end)] if end else bounds


async def _notices(
    database: Database, wanted: Filters, after: Mark, limit: int, pace: Pace
) -> dict[Mark, NoticeView]:
    if wanted.task or wanted.project:
        return {}  # notices have no task or project
    if wanted.owner:
        return await _unclaimed_use(database, wanted, after, limit, pace)
    order = (notices.c.time_us, notices.c.position, notices.c.slot)
    start_us = to_us(wanted.start) if wanted.start else 0
    query = select(notices).where(*_bounds(order, after, start_us, wanted.end))
    if not wanted.with_tokens:
        query = query.where(notices.c.type.not_in(TOKEN_TYPES))
    if wanted.node:
        query = query.where(notices.c.node == wanted.node)
    if wanted.gpu:
        query = query.where(await _concerns_gpu(database, wanted.gpu))
    return {
        Mark(row.time_us, row.position, row.slot): notice_view(row)
        async for row in pace(await database.fetch(query.order_by(*order).limit(limit)))
    }


def notice_view(row: Any) -> NoticeView:
    time = from_us(row.time_us)
    return NoticeView(row.position, time, row.type, row.actor, row.node, row.gpu, row.detail)


async def _unclaimed_use(
    database: Database, wanted: Filters, after: Mark, limit: int, pace: Pace
) -> dict[Mark, NoticeView]:
    """When an owner began and ended use with no claim. It may have begun before the period."""
    use = conditions.c
    filters = {use.owner: wanted.owner, use.node: wanted.node, use.gpu: wanted.gpu}
    matches = [column == value for column, value in filters.items() if value]
    matches.append(use.gpu.is_not(None))  # a silence has no GPU
    if wanted.start:
        matches.append(use.end_us > to_us(wanted.start))
    # A node's removal ends several uses at one position, so an end's slot is its start's position.
    ends = (use.end_us, use.end_position, use.position)
    edges = {
        f"{wanted.owner}, with no claim": (use.start_us, use.position, use.slot),
        f"the end of {wanted.owner}'s use with no claim": ends,
    }
    found = {}
    for detail, order in edges.items():
        query = (
            select(*order, notices.c.actor, use.node, use.gpu)
            .join_from(
                conditions, notices, (notices.c.position == order[1]) & (notices.c.slot == 0)
            )
            .where(*matches, *_bounds(order, after, 0, wanted.end))
        )
        rows = await database.fetch(query.order_by(*order).limit(limit))
        async for time_us, position, slot, actor, node, gpu in pace(rows):
            notice = NoticeView(position, from_us(time_us), UNCLAIMED_USE, actor, node, gpu, detail)
            found[Mark(time_us, position, slot)] = notice
    return {mark: found[mark] async for mark in pace(sorted(found))}


async def _concerns_gpu(database: Database, gpu: str) -> ColumnElement[bool]:
    """Matches a GPU's own notices, and those of each of its nodes while the GPU was there."""
    latest: dict[str, list[int]] = {}  # by node: the start and end of the GPU's last period there
    periods: list[tuple[str, list[int]]] = []
    for location in await gpu_lookup.locations(database, gpu):
        if location.node in latest and latest[location.node][1] == location.start_us:
            latest[location.node][1] = location.end_us  # only its index or health changed
        else:
            latest[location.node] = [location.start_us, location.end_us]
            periods.append((location.node, latest[location.node]))
    facts = (ev.NodeConnected, ev.NodeSilent, ev.NodeReturned, ev.CordonPlaced, ev.CordonLifted)
    of_its_node = [fact.type for fact in (*facts, ev.NodeRemoved, ev.FenceRaised, ev.FenceLifted)]
    return or_(
        notices.c.gpu == gpu,
        notices.c.type.in_([ev.LogBroken.type, ev.ClockStepped.type]),
        *(
            and_(
                notices.c.node == node,
                notices.c.time_us.between(start_us, end_us),
                notices.c.type.in_(of_its_node),
                notices.c.gpu.is_(None),
            )
            for node, (start_us, end_us) in periods
        ),
    )


def _holding(history: ClaimHistory, slot: int, node_gaps: dict[str, list[Gap]]) -> Holding:
    claim = history.claim
    gpu = claim.gpus[slot]
    return Holding(
        **spec_fields(claim, Holding),
        gpu=gpu.uuid,
        node=claim.node,
        index=gpu.index,
        model=gpu.model,
        simulated=gpu.simulated,
        share=claim.share_milli / WHOLE,
        claim=claim.id,
        enforcement=claim.enforcement,
        reserved_at=claim.reserved_at,
        assigned_at=claim.assigned_at,
        enforced_at=claim.enforced_at,
        released_at=claim.released_at,
        reserved_by=history.reserved_by,
        released_by=history.released_by,
        release_reason=claim.release_reason,
        note=claim.note,
        mean_utilisation=claim.summary.mean_utilisation if claim.summary else None,
        unconfirmed=gaps.during(node_gaps[claim.node], claim.reserved_at, claim.released_at)
        + gaps.of_claim(history),
        last_seen_at=claim.last_seen_at,
        exit_status=claim.exit_status,
        signal=claim.signal,
        out_of_memory=claim.out_of_memory,
        card_fraction=gpu.card_milli / WHOLE,
        array_index=claim.attempt.index if claim.attempt else None,
    )
