"""GPUs down the side, time across."""

from datetime import timedelta

from gpuledger.core.errors import Invalid
from gpuledger.core.fields import EPOCH, Name, Number
from gpuledger.server.dashboard import lanes
from gpuledger.server.dashboard.pages.fleet import NO_MODEL
from gpuledger.server.dashboard.visit import Page, Visit
from gpuledger.server.routes import moments
from gpuledger.server.routing import Query, Routes
from gpuledger.store import timeline
from gpuledger.store.timeline import Window

USUAL_LENGTH = timedelta(hours=24)
SHORTEST, LONGEST = timedelta(minutes=1), timedelta(days=366)
NODES_ON_A_PAGE = 16
OVERVIEW_STEPS = 240
TROUBLES_SHOWN = 30

pages = Routes()


class TimelineQuery(Query, frozen=True, rename={"start": "from", "end": "to"}):
    start: Name | None = None
    end: Name | None = None
    model: Name | None = None
    owner: Name | None = None
    node: Name | None = None
    after: Number = 0


@pages("GET", "/timeline")
async def show_timeline(call: Visit, query: TimelineQuery) -> Page:
    database, state = call.term.database, call.state
    window = _window(call, query)
    await call.term.derived.history_ready()

    models = {
        node.name: {gpu.model or NO_MODEL for gpu in node.gpus}
        async for node in call.pace(list(state.nodes.values()))
        if node.gpus
    }
    if query.owner:
        names = await timeline.nodes_used_by(database, window, query.owner)
    else:
        names = {*models, *await timeline.nodes_removed_since(database, window.start)}
    matching = [
        name
        for name in sorted(names)
        if query.model in (None, *models.get(name, ()))
        and (query.node or "").strip().lower() in name.lower()
    ]
    shown = matching[query.after : query.after + NODES_ON_A_PAGE]
    present = [state.nodes[name] for name in shown if name in state.nodes]
    held = await timeline.gpus_held(database, window, OVERVIEW_STEPS)
    values = {
        "query": query,
        "chart": await lanes.chart(call, window, shown),
        "is_simulated": any(gpu.simulated for node in present for gpu in node.gpus),
        "held": held,
        "ceiling": max(len(state.homes), *held, 1),
        "troubles": await timeline.troubles(database, window, TROUBLES_SHOWN),
        "models": sorted(set().union(*models.values())),
        "matching": len(matching),
        "page_size": NODES_ON_A_PAGE,
    }
    return Page("timeline.html", values, None if window.end < call.now else 15)


def _window(call: Visit, query: TimelineQuery) -> Window:
    start, end = moments.period(call, query.start, query.end, call.zone.key)
    end = min(end or call.now, call.now)
    start = start or max(EPOCH, end - USUAL_LENGTH)
    # "1m ago" is read a moment after `now` was.
    if not SHORTEST - timedelta(seconds=1) <= end - start <= LONGEST:
        raise Invalid("a timeline shows from one minute to 366 days, all of it in the past")
    return Window(start, end)
