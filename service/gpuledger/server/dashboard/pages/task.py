"""The page of one task: its workers, their GPUs and usage, and their events."""

from datetime import datetime, timedelta

from gpuledger.api.errors import NotFound
from gpuledger.api.forms.wording import show_demand
from gpuledger.api.views.claims import ClaimView
from gpuledger.core.log import chain
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import Name, Position
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.model.readings import FRESH_SECONDS
from gpuledger.core.scheduler.why import why_waiting
from gpuledger.core.state.clock_changes import corrected_event
from gpuledger.core.views import claim_view
from gpuledger.server.dashboard import urls
from gpuledger.server.dashboard.page_call import Moment, Page, PageCall, Redirect
from gpuledger.server.http.routing import Query, Routes
from gpuledger.server.routes.claims import history_record
from gpuledger.store import log
from gpuledger.store.history import gaps, task_owners, who
from gpuledger.store.history.tables import claim_history
from gpuledger.store.history.tables.claim_history import ClaimHistory

CLAIMS_PER_PAGE = 50
MAX_EVENTS = 500
MAX_OWNERS = 200
REFRESH_SECONDS = 5

pages = Routes()


class TaskQuery(Query, frozen=True):
    name: Name
    owner: Name | None = None
    after: Position = 0
    at: Name | None = None


@pages("GET", "/task")
async def show_task(call: PageCall, query: TaskQuery) -> Page:
    # Does not reuse the REST route, where reading a queued claim keeps it in the queue.
    moment, database = await call.moment(query.at), call.term.database
    state, refresh_seconds = moment.state, None if query.at else REFRESH_SECONDS
    await call.term.derived.wait_for_history()
    owners = await task_owners.owners(database, query.name)
    if len(owners) > 1 and not query.owner:
        choice = {"name": query.name, "owners": owners, "limit": MAX_OWNERS}
        return Page("task_owners.html", choice, refresh_seconds, moment)

    owner = query.owner or (owners[0].name if owners else "")
    found = await claim_history.of_task(
        database, query.name, query.after, CLAIMS_PER_PAGE + 1, owner=owner
    )
    found = [record for record in found if _claim_at(moment, record)]
    if not found:
        whose = f" of {query.owner}" if query.owner else ""
        verb = "was" if query.at else "is"
        raise NotFound(f"there {verb} no task {query.name}{whose}", "no_such_task")
    records = found[:CLAIMS_PER_PAGE]
    more_after = records[-1].position if len(found) > len(records) else None
    same_name = filter(None, map(state.live, state.in_task.get(query.name, ())))
    live = [claim for claim in same_name if claim.owner == owner][:CLAIMS_PER_PAGE]
    if more_after and not query.after:  # a much reused name has its live claims last: add them
        later = (await claim_history.of_claims(database, [claim.id for claim in live])).values()
        records += [record for record in later if record.position > more_after]

    claims, reasons, of_claim = [], {}, dict[int, Claim]()
    async for record in call.pace(records):
        claim = _claim_at(moment, record) or record.claim
        claims.append(claim_view(claim, state))
        of_claim |= {position: claim for position in record.positions if position <= claim.position}
        if waiter := state.queue.waiting.get(claim.id):
            why = (
                None if query.at else await call.pace.finish(why_waiting(state, claim.id, call.now))
            )
            reasons[claim.id] = show_demand(waiter.demand), why and why.text
    claims.sort(key=lambda claim: claim.state == "released")

    entries = await log.at(database, sorted(of_claim)[-MAX_EVENTS:])
    corrections = await log.corrections(database)
    granted = [claim for claim in claims if claim.node and claim.reserved_at]
    unconfirmed = await gaps.by_node(
        database, {claim.node or "" for claim in granted}, end=moment.time
    )
    skipped = (await gaps.fleet_wide(database)).skipped
    values = {
        "name": query.name,
        "owner": owner,
        "other_owners": len(owners) - 1,
        "first": claim_view(live[0], state) if live else claims[0],
        "claims": claims,
        "reasons": reasons,
        "gpus_now": sum(len(claim.gpus) * claim.share for claim in claims if not claim.released_at),
        "gpu_hours": sum(_gpu_hours(claim, moment.time, skipped) for claim in granted),
        "is_unconfirmed": any(
            _is_unconfirmed(claim, unconfirmed[claim.node or ""]) for claim in granted
        ),
        "steps": [
            (of_claim[entry.position], who.step(corrected_event(chain.decode(entry), corrections)))
            async for entry in call.pace(reversed(entries))
        ],
        "steps_left_out": len(of_claim) - len(entries),
        "more_after": more_after,
        "fresh_seconds": FRESH_SECONDS,
    }
    return Page("task.html", values, refresh_seconds, moment)


@pages("GET", "/claims/{id}")
async def go_to_claim(call: PageCall, id: Name) -> Redirect:
    """Lead from a claim's id to its place on its task's page."""
    record = await history_record(call, id)
    claim, database = record.claim, call.term.database
    first = await claim_history.of_task(database, claim.task, 0, CLAIMS_PER_PAGE, owner=claim.owner)
    after = None if any(each.claim.id == id for each in first) else record.position - 1
    task = urls.page("/task", name=claim.task, owner=claim.owner, after=after)
    return Redirect(f"{task}#claim-{claim.id}")


def _claim_at(moment: Moment, record: ClaimHistory) -> Claim | None:
    """The claim as it was at `moment`. None if it had not been requested yet."""
    if not moment.at:
        return record.claim
    was_requested = record.positions[0] <= moment.state.position
    return moment.state.live(record.claim.id) or (record.claim if was_requested else None)


def _gpu_hours(claim: ClaimView, now: datetime, skipped: list[Gap]) -> float:
    """Leaves out any period that the ledger's clock skipped, as a usage report does."""
    held = claim_history.time_passed(claim.reserved_at or now, claim.released_at or now, skipped)
    return held / timedelta(hours=1) * len(claim.gpus) * claim.share


def _is_unconfirmed(claim: ClaimView, node_gaps: list[Gap]) -> bool:
    overlapping = claim.reserved_at and gaps.during(node_gaps, claim.reserved_at, claim.released_at)
    return bool(claim.last_seen_at or overlapping)
