"""Who waits, in order, and why."""

from itertools import islice

from gpuledger.core.decisions.why import why_waiting
from gpuledger.core.fields import Name, Number
from gpuledger.server.dashboard.visit import Page, Visit
from gpuledger.server.routing import Query, Routes

CLAIMS_ON_A_PAGE = 50

pages = Routes()


class QueueQuery(Query, frozen=True):
    owner: Name | None = None
    after: Number = 0


@pages("GET", "/queue")
async def show_queue(call: Visit, query: QueueQuery) -> Page:
    state, queue = call.state, call.state.queue
    queue.sort(call.now)
    matching = state.waiter_counts[query.owner] if query.owner else len(queue.waiting)
    wanted = (waiter for waiter in queue.everyone() if query.owner in (None, waiter.claim.owner))
    shown = [
        waiter.claim.id for waiter in islice(wanted, query.after, query.after + CLAIMS_ON_A_PAGE)
    ]
    values = {
        "query": query,
        "matching": matching,
        "page_size": CLAIMS_ON_A_PAGE,
        "owners": sorted(+state.waiter_counts),
        "rows": [
            (queue.place(waiter, call.now), waiter, why_waiting(state, waiter, call.now))
            async for claim in call.pace(shown)
            if (waiter := queue.waiting.get(claim))  # unless it was granted meanwhile
        ],
    }
    return Page("queue.html", values, 3)
