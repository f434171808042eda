"""One node, and one GPU: what it is, how it does, who holds it and who did."""

from typing import Any

from gpuledger.core import views
from gpuledger.core.errors import NotFound
from gpuledger.core.fields import NodeName, Note
from gpuledger.server import census
from gpuledger.server.dashboard import lanes
from gpuledger.server.dashboard.pages.fleet import look_of
from gpuledger.server.dashboard.pages.timeline import USUAL_LENGTH
from gpuledger.server.dashboard.visit import Page, Visit
from gpuledger.server.routing import Routes
from gpuledger.store import cards, timeline
from gpuledger.store.timeline import Window

LATEST = 20
REFRESH_SECONDS = 5

pages = Routes()


@pages("GET", "/nodes/{name}")
async def show_node(call: Visit, name: NodeName) -> Page:
    await call.term.derived.history_ready()
    past, state = await _past(call, name, None), call.state
    node = state.nodes.get(name)
    if not (node or past["notices"]):
        raise NotFound(f"there is no node {name}")
    values = {
        "name": name,
        "node": node and views.node_view(state, node),
        "cards": [census.card(state, node, gpu) for gpu in node.gpus] if node else [],
        "closed": node and state.why_closed(node),
        "holders": [views.claim_view(claim, state) for claim in state.claims_on(name)],
    }
    return Page("node.html", past | values, REFRESH_SECONDS)


@pages("GET", "/gpus/{name}")
async def show_gpu(call: Visit, name: Note) -> Page:
    database, state = call.term.database, call.state
    await call.term.derived.history_ready()
    uuid = await cards.resolve(database, name, call.now)
    stays = await cards.stays(database, uuid)
    home = min(state.homes.get(uuid, ()), default=stays[-1].node if stays else "")
    past = await _past(call, home, uuid)
    node, gpu = state.nodes.get(home), state.homes.get(uuid, {}).get(home)
    values = {
        "uuid": uuid,
        "home": home,
        "node": node and views.node_view(state, node),
        "card": census.card(state, node, gpu) if node and gpu else None,
        "problem": gpu and gpu.problem,
        "holders": [views.claim_view(claim, state) for claim in state.holders_of(uuid)],
    }
    return Page("gpu.html", past | values, REFRESH_SECONDS)


async def _past(call: Visit, node: str, gpu: str | None) -> dict[str, Any]:
    database = call.term.database
    told = await timeline.latest_claims(database, node, gpu, LATEST)
    return {
        "chart": await lanes.chart(call, Window(call.now - USUAL_LENGTH, call.now), [node], gpu),
        "earlier": [views.claim_view(story.claim) for story in told if story.claim.released_at],
        "notices": await timeline.latest_notices(database, node, gpu, LATEST),
        "look_of": look_of,
    }
