"""Shared by offers and examinations: granting a waiter, promoting it, and surviving its faults."""

from collections.abc import Collection, Generator

from gpuledger.api.errors import Refusal
from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Fact
from gpuledger.core.scheduler import budgets, refusals
from gpuledger.core.scheduler.attempt import GrantAttempt
from gpuledger.core.scheduler.notes.queue_order import MIN_GPUS_OVERTAKEN
from gpuledger.core.scheduler.notes.scheduler_notes import Offer, Work
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state.queue import Waiter

MAX_STEPS = 2_000_000  # for one decision on one waiter: about a minute of the leader's time


def guarded(state: ServiceState, waiter: Waiter, work: Work) -> Work:
    """Run `work` while the waiter is queued. If it raises or never ends, set the waiter aside.

    Otherwise one bad waiter would bring down each leader in turn.
    """
    claim, notes = waiter.claim.id, state.notes
    reason = f"deciding it took over {MAX_STEPS:,} steps"
    for _ in range(MAX_STEPS):
        if (current := state.queue.waiting.get(claim)) is None or current.set_aside:
            return
        notes.deciding = claim
        try:
            facts = next(work)
        except StopIteration:
            return
        except Exception as error:
            notes.errors.append(error)
            reason = f"deciding it failed with {type(error).__name__}"
            break
        yield facts
    if claim in state.queue.waiting:
        yield [ev.ClaimSetAside(claim, reason)]


def may_be_served(state: ServiceState, waiter: Waiter) -> bool:
    """False while a restored log may have lost the waiter's grant, or its task is being ended."""
    return (
        waiter.position > state.awaited.waiters_upto
        and (waiter.claim.owner, waiter.claim.task) not in state.notes.ending_tasks
    )


def is_over_budget(state: ServiceState, waiter: Waiter) -> bool:
    """Such a waiter keeps its place, and no node, until the budget is renewed or raised."""
    return bool(budgets.why_spent(state, waiter.claim.owner, waiter.demand, state.notes.now))


def is_due_promotion(state: ServiceState, waiter: Waiter) -> bool:
    """Whether the waiter has been overtaken so often that it now goes before fair share.

    The threshold is twice the GPUs in use: with 100 in use, 200 granted to others. Further
    promotions only make the waiter keep more nodes, so they stop when there are no more to keep.
    """
    demand, promotions = waiter.demand, waiter.promotions
    if promotions and (demand.node or demand.nodes << promotions >= len(state.nodes)):
        return False
    patience = max(MIN_GPUS_OVERTAKEN, 2 * len(state.holders))
    return state.queue.overtaken_by(waiter) >= patience and waiter.line in state.notes.kept


def grant(
    attempt: GrantAttempt,
    waiter: Waiter,
    offer: Offer | None = None,
    among: Collection[str] | None = None,
) -> Generator[list[Fact] | None, None, bool]:
    """Grant the waiter if it fits, or cancel it if it is no longer allowed. True for either."""
    state, notes = attempt.state, attempt.state.notes
    if cancelled := _cancellation(state, waiter):
        yield [cancelled]
        return True
    if refusals.blocking_ceiling(attempt.fitting) or is_over_budget(state, waiter):
        return False
    proposal = yield from attempt.search(waits=True, offer=offer, among=among)
    if not proposal.placements:
        if waiter.demand.nodes > 1 and not (attempt.is_deferred or attempt.borrows):
            notes.nodes_short[waiter.line] = attempt.fitting.nodes_short
        return False
    if (attempt.position, attempt.now) != (state.position, notes.now):
        attempt = GrantAttempt.of(state, waiter, notes.now, attempt.borrows)
    if not may_be_served(state, waiter) or _cancellation(state, waiter):
        return False
    if facts := attempt.grant(proposal):
        notes.nodes_short.pop(waiter.line, None)
        yield facts
    else:  # other claims took the room during the search
        notes.examine_soon(waiter.line)
    return bool(facts)


def _cancellation(state: ServiceState, waiter: Waiter) -> ev.ClaimCancelled | None:
    claim = waiter.claim
    if claim.gang and (workers := state.gang_of(claim)):
        note = f"its grant was lost with the log's end, and a worker runs on {workers[0].node}"
        return ev.ClaimCancelled(claim.id, "cancelled", note)
    try:
        refusals.check_allowed(state, claim.owner, waiter.demand)
    except Refusal as refusal:  # the fleet or a quota has changed since it was queued
        return ev.ClaimCancelled(claim.id, "never_fits", str(refusal))
    return None
