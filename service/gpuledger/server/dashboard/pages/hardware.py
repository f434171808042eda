"""The pages of one node and of one GPU: hardware, readings, and present and past holders."""

from typing import Any

from gpuledger.core import views
from gpuledger.core.model.fields import Name, NodeName, Note
from gpuledger.core.state.packed import to_us
from gpuledger.server import gpu_rows
from gpuledger.server.dashboard import lanes
from gpuledger.server.dashboard.page_call import Moment, Page, PageCall
from gpuledger.server.dashboard.pages.fleet import status_of
from gpuledger.server.dashboard.pages.timeline import DEFAULT_LENGTH
from gpuledger.server.http.routing import Query, Routes
from gpuledger.server.routes.fleet import no_such_node
from gpuledger.store.history import gpu_lookup, inventories, recent
from gpuledger.store.history.timeline import Window

MAX_RECENT = 20
REFRESH_SECONDS = 5

pages = Routes()


class MomentQuery(Query, frozen=True):
    at: Name | None = None


@pages("GET", "/nodes/{name}")
async def show_node(call: PageCall, name: NodeName, query: MomentQuery) -> Page:
    moment = await call.moment(query.at)
    past, state = await _history_values(call, moment, name, None), moment.state
    node = state.nodes.get(name)
    if not (node or await recent.has_joined(call.term.database, name, moment.time)):
        raise no_such_node(name, query.at)
    values = {
        "name": name,
        "node": node and views.node_view(state, node),
        "rows": [gpu_rows.row_of(state, node, gpu) for gpu in node.gpus] if node else [],
        "holds": state.holds_on(name),
        "closed": node and state.why_closed(node),
        "holders": [views.claim_view(claim, state) for claim in state.claims_on(name)],
    }
    return Page("node.html", past | values, None if query.at else REFRESH_SECONDS, moment)


@pages("GET", "/gpus/{name}")
async def show_gpu(call: PageCall, name: Note, query: MomentQuery) -> Page:
    moment = await call.moment(query.at)
    database, state = call.term.database, moment.state
    await call.term.derived.wait_for_history()
    uuid = await gpu_lookup.resolve(database, name, moment.time)
    stays = [
        s for s in await gpu_lookup.locations(database, uuid) if s.start_us <= to_us(moment.time)
    ]
    home = min(state.nodes_by_gpu.get(uuid, ()), default=stays[-1].node if stays else "")
    past = await _history_values(call, moment, home, uuid)
    node, gpu = state.nodes.get(home), state.nodes_by_gpu.get(uuid, {}).get(home)
    values = {
        "uuid": uuid,
        "home": home,
        "node": node and views.node_view(state, node),
        "row": gpu_rows.row_of(state, node, gpu) if node and gpu else None,
        "problem": gpu and gpu.problem,
        "is_cordoned": uuid in state.gpu_cordons,
        "holds": [hold for hold in state.holds_on(home) if uuid in hold.gpus],
        "holders": [views.claim_view(claim, state) for claim in state.holders_of(uuid)],
    }
    return Page("gpu.html", past | values, None if query.at else REFRESH_SECONDS, moment)


async def _history_values(
    call: PageCall, moment: Moment, node: str, gpu: str | None
) -> dict[str, Any]:
    database, until, today = call.term.database, moment.time, dict(call.state.nodes)
    await call.term.derived.wait_for_history()
    window = Window(until - DEFAULT_LENGTH, until)
    had = await inventories.during(database, window, today, node, call.pace) if node else {}
    ended = await recent.latest_ended_claims(database, node, gpu, until, MAX_RECENT + 1)
    return {
        "chart": await lanes.chart(call, window, {node: had.get(node, [])}, gpu),
        "earlier": [views.claim_view(record.claim) for record in ended],
        "notices": await recent.latest_notices(
            database, node, gpu, until, MAX_RECENT + 1, with_tokens=call.may_audit
        ),
        "limit": MAX_RECENT,
        "status_of": status_of,
    }
