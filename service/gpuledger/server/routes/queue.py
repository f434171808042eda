"""The routes that show which claims wait, and why."""

from collections.abc import Container

from msgspec.structs import asdict

from gpuledger.api.codes import Reason
from gpuledger.api.forms.wording import show_demand
from gpuledger.api.views.sharing import QueuePage, Waiting, Why
from gpuledger.core.model.fields import Name, NodeName, Number
from gpuledger.core.scheduler.blockers import InTheWay, holders_in_the_way
from gpuledger.core.scheduler.why import why_waiting
from gpuledger.core.state.queue import Waiter
from gpuledger.core.steps import chunks
from gpuledger.core.views import claim_view
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Limit, Query, Routes
from gpuledger.server.routes.claims import find_claim

MAX_QUEUE_PAGE = 200  # each reason costs a search of the fleet, on the writer's thread

routes = Routes()


class QueueQuery(Query, frozen=True):
    node: NodeName | None = None
    owner: Name | None = None
    after: Number = 0
    limit: Limit = MAX_QUEUE_PAGE


class WhyQuery(Query, frozen=True):
    holders: bool = False


@routes("GET", "/v1/queue")
async def list_queue(call: Call, query: QueueQuery) -> QueuePage:
    """List the queued claims in order, each with the `reason` and `code` of its wait.

    `node` leaves out the claims that ask for another node. `after` is how many claims to skip. A
    page holds 200 at most, whatever the `limit`.
    """
    state, now = call.state, call.term.writer.now()
    size = min(query.limit, MAX_QUEUE_PAGE)
    owners = {query.owner} if query.owner else None
    found = await page_of_queue(call, query.node, owners, query.after, size + 1)
    shown = []
    for claim in found[:size]:
        if explained := await explain_wait(call, claim):
            waiter, reason = explained
            hours = round(state.queue.fair_share.gpu_hours(waiter.claim.owner, now), 6)
            view = asdict(claim_view(waiter.claim, state))
            view.update(wants=show_demand(waiter.demand), reason=reason.text, code=reason.code)
            shown.append(Waiting(**view, gpu_hours=hours))
    return QueuePage(now, shown, call.link(after=query.after + size) if found[size:] else None)


@routes("GET", "/v1/claims/{id}/why")
async def get_why(call: Call, id: Name, query: WhyQuery) -> Why:
    """Explain what keeps a claim waiting. A claim that is not queued has the code `not_waiting`.

    With `holders`, the reply names the claims in its way, and when their limits let it start.
    """
    in_the_way = InTheWay()
    if query.holders:
        search = holders_in_the_way(call.state, id, call.term.writer.now())
        in_the_way = await call.pace.finish(search)
    if explained := await explain_wait(call, id):
        waiter, reason = explained
        place = call.state.queue.place(waiter, call.term.writer.now())
        return Why(
            id,
            "queued",
            place,
            reason.text,
            reason.code,
            list(in_the_way.holders),
            in_the_way.start,
        )
    claim = await find_claim(call, id)
    ending = ": ".join(filter(None, [claim.release_reason, claim.note]))
    where = f" on {claim.node}" if claim.is_granted else ""
    text = f"nothing blocks it: it is {claim.state}{where}" + (ending and f" ({ending})")
    return Why(id, claim.state, None, text, "not_waiting")


async def page_of_queue(
    call: Call, node: str | None, owners: Container[str] | None, skip: int, limit: int
) -> list[str]:
    """The ids of up to `limit` matching waiters, in queue order, after the first `skip`."""
    queue, found = call.state.queue, list[str]()
    queue.sort(call.term.writer.now())
    async for some in call.pace(chunks(queue.ids_in_order(node), 256)):
        waiters = filter(None, map(queue.waiting.get, some))
        found += (each.claim.id for each in waiters if owners is None or each.claim.owner in owners)
        if len(found) >= skip + limit:
            break
    return found[skip : skip + limit]


async def explain_wait(call: Call, claim: str) -> tuple[Waiter, Reason] | None:
    """None if the claim is not queued, or has left the queue by the time its reason is found."""
    reason = await call.pace.finish(why_waiting(call.state, claim, call.term.writer.now()))
    waiter = call.state.queue.waiting.get(claim)
    return (waiter, reason) if waiter and reason else None
