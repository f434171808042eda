"""One task: its workers, their GPUs and usage, and all that happened to them."""

from datetime import datetime, timedelta
from itertools import islice

from gpuledger.core import chain
from gpuledger.core.decisions.why import why_waiting
from gpuledger.core.errors import NotFound
from gpuledger.core.fields import Name, Position
from gpuledger.core.readings import FRESH_SECONDS
from gpuledger.core.views import ClaimView, claim_view
from gpuledger.server.dashboard.visit import Page, Visit
from gpuledger.server.routing import Query, Routes
from gpuledger.store import log, stories, who

CLAIMS_ON_A_PAGE = 50
MOST_EVENTS = 500

pages = Routes()


class TaskQuery(Query, frozen=True):
    name: Name
    after: Position = 0


@pages("GET", "/task")
async def show_task(call: Visit, query: TaskQuery) -> Page:
    # Not by way of the REST route: to look at a queued claim there is to keep it in the queue.
    database, state = call.term.database, call.state
    await call.term.derived.history_ready()
    found = await stories.of_task(database, query.name, query.after, CLAIMS_ON_A_PAGE + 1)
    if not found:
        raise NotFound(f"there is no task {query.name}")
    told = found[:CLAIMS_ON_A_PAGE]
    more_after = told[-1].position if len(found) > len(told) else None
    live = list(islice(state.in_task.get(query.name, ()), CLAIMS_ON_A_PAGE))
    if more_after and not query.after:  # a name that is used again and again has its live ones last
        later = (await stories.of_claims(database, live)).values()
        told += [story for story in later if story.position > more_after]
    claims, reasons = [], {}
    async for story in call.pace(told):
        claims.append(claim_view(story.claim, state))
        if waiter := state.queue.waiting.get(story.claim.id):
            reasons[waiter.claim.id] = waiter.demand, why_waiting(state, waiter, call.now)
    claims.sort(key=lambda claim: claim.state == "released")

    of_claim = {position: story.claim for story in told for position in story.positions}
    entries = await log.at(database, sorted(of_claim)[-MOST_EVENTS:])
    values = {
        "name": query.name,
        "task_state": next(filter(None, map(state.live, live)), claims[0]).state,
        "claims": claims,
        "reasons": reasons,
        "gpus_now": sum(len(claim.gpus) * claim.share for claim in claims if not claim.released_at),
        "gpu_hours": sum(_gpu_hours(claim, call.now) for claim in claims),
        "steps": [
            (of_claim[entry.position], who.step(chain.decode(entry)))
            async for entry in call.pace(reversed(entries))
        ],
        "steps_left_out": len(of_claim) - len(entries),
        "more_after": more_after,
        "fresh_seconds": FRESH_SECONDS,
    }
    return Page("task.html", values, 5)


def _gpu_hours(claim: ClaimView, now: datetime) -> float:
    held = (claim.released_at or now) - claim.reserved_at if claim.reserved_at else timedelta(0)
    return held / timedelta(hours=1) * len(claim.gpus) * claim.share
