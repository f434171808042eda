"""Who waits, and why."""

import asyncio
from itertools import islice
from time import monotonic

from msgspec.structs import asdict

from gpuledger.core.decisions.why import why_waiting
from gpuledger.core.fields import Name, NodeName, Number
from gpuledger.core.sharing_views import QueuePage, Waiting, Why
from gpuledger.core.views import claim_view
from gpuledger.server.routes.claims import find
from gpuledger.server.routing import Call, Limit, Query, Routes

LONGEST_PAGE = 200  # each reason takes a look at the fleet, on the writer's time
BUSY_SECONDS = 0.005

routes = Routes()


class QueueQuery(Query, frozen=True):
    node: NodeName | None = None
    owner: Name | None = None
    after: Number = 0
    limit: Limit = LONGEST_PAGE


@routes("GET", "/v1/queue")
async def list_queue(call: Call, query: QueueQuery) -> QueuePage:
    """The claims that wait, in order. `node` leaves out those that must have another.

    `after` is how many to skip. A page holds 200 at most, whatever the `limit`.
    """
    state, now = call.state, call.term.writer.now()
    queue, end = state.queue, query.after + min(query.limit, LONGEST_PAGE)
    queue.sort(now)
    every = queue.everyone([query.node] if query.node else None)
    wanted = (each.claim.id for each in every if query.owner in (None, each.claim.owner))
    found = list(islice(wanted, query.after, end + 1))
    shown, rested = [], monotonic()
    for claim in found[: end - query.after]:
        if monotonic() - rested > BUSY_SECONDS:
            await asyncio.sleep(0)
            rested = monotonic()
        if waiter := queue.waiting.get(claim):
            reason = why_waiting(state, waiter, now)
            hours = round(queue.fair_share.gpu_hours(waiter.claim.owner, now), 6)
            view = asdict(claim_view(waiter.claim, state))
            shown.append(Waiting(**view, wants=str(waiter.demand), reason=reason, gpu_hours=hours))
    return QueuePage(now, shown, call.link(after=end) if len(found) > end - query.after else None)


@routes("GET", "/v1/claims/{id}/why")
async def get_why(call: Call, id: Name) -> Why:
    """What blocks a claim, in a sentence."""
    claim, now = await find(call, id), call.term.writer.now()
    if waiter := call.state.queue.waiting.get(id):
        reason = why_waiting(call.state, waiter, now)
        return Why(id, claim.state, call.state.queue.place(waiter, now), reason)
    ending = ": ".join(filter(None, [claim.release_reason, claim.note]))
    where = f" on {claim.node}" if claim.is_granted else ""
    reason = f"nothing blocks it: it is {claim.state}{where}" + (ending and f" ({ending})")
    return Why(id, claim.state, None, reason)
