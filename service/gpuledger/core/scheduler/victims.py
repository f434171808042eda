"""Chooses the claims to preempt so that a waiter fits: the fewest, then the least important.

Example: a waiter needs 2 GPUs. Ending one claim of 4 GPUs beats ending two claims of 1. Between
single victims, one that borrows goes first, then the lower priority, then the younger.

Trying sets of victims on a node is costly, so this is a branch and bound: each node gets a rough
lower bound on its cost, then a refined one, and is tried only if it could still be the cheapest.
"""

from bisect import insort
from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush
from itertools import accumulate, combinations, islice
from operator import itemgetter
from typing import NamedTuple

from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import MAX_WAITING, WHOLE
from gpuledger.core.model.model_names import Model
from gpuledger.core.model.resources import amount_of
from gpuledger.core.scheduler.attempt import GrantAttempt
from gpuledger.core.scheduler.backfill import beats, can_preempt
from gpuledger.core.scheduler.notes.scheduler_notes import FailedSearch, need_of
from gpuledger.core.scheduler.placement.fitting import Placement
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.steps import Steps

MAX_TRIES = 300  # sets of victims on one node: all there are among 8 claims
MAX_KINDS_CHECKED = 256  # distinct (borrowed, priority) pairs to check before a search

# How many claims end, and then the `_importance` of the most important victim. Lower is cheaper.
Cost = tuple[int, bool, int]
_FREE: Cost = (0, False, 0)


class VictimSet(NamedTuple):
    """The claims to end on one node, and the placement that the waiter then gets."""

    cost: Cost
    placement: Placement
    victims: list[Claim]


_Order = tuple[Cost, Cost, int]  # compares with the first three fields of a _CandidateNode
_RankedSet = tuple[_Order, VictimSet]


class _CandidateNode(NamedTuple):
    """An entry in the search's heap. The lowest is looked at next, and wins a tie."""

    least: Cost  # the best lower bound so far
    rough: Cost  # the lower bound from the number of GPUs alone
    number: int
    node: str
    is_refined: bool


def cheapest(
    attempt: GrantAttempt, kept: tuple[str, ...], promised: Mapping[str, int] = {}
) -> Steps[list[VictimSet]]:
    """The cheapest victim set on each of as many nodes as the demand needs, or an empty list.

    `promised` counts, by node, the placements that will go to earlier waiters of the same line.
    After a failed search, the next looks first at only the nodes that could now differ.
    """
    notes, key = attempt.state.notes, _search_key(attempt, promised)
    if not _may_preempt_anyone(attempt):
        return []
    version = notes.version
    if earlier := notes.failed_searches.get(key):
        doubtful = [*notes.changed_since(earlier.version), *earlier.blocked]
        if not (yield from _can_preempt_on_any(attempt, doubtful, promised)):
            notes.failed_searches[key] = earlier._replace(version=version)
            return []
    found, blocked = yield from _search(attempt, kept, promised)
    if len(notes.failed_searches) >= MAX_WAITING:
        notes.failed_searches.clear()
    if found:
        notes.failed_searches.pop(key, None)
    else:
        notes.failed_searches[key] = FailedSearch(version, tuple(blocked))
    return found


def still_makes_room(attempt: GrantAttempt, victim_set: VictimSet, promised: int) -> bool:
    """Whether the victim set still works on the node as it is now. Victims may have ended."""
    name, chosen = victim_set.placement.node, {victim.id for victim in victim_set.victims}
    ending, preemptible = ending_and_preemptible(attempt, name)
    victims = [claim for claim in preemptible if claim.id in chosen]
    return _has_room_without(attempt, name, ending + victims, promised)


def fits_without_victims(attempt: GrantAttempt, name: str, promised: int) -> bool:
    """Whether the demand fits now, or will once the claims that are already ending have gone."""
    if attempt.demand.node not in (None, name):
        return False
    ending, _ = ending_and_preemptible(attempt, name)
    return _has_room_without(attempt, name, ending, promised)


def ending_and_preemptible(attempt: GrantAttempt, name: str) -> tuple[list[Claim], list[Claim]]:
    """The node's claims that are already ending, and those that this demand may preempt."""
    ending, preemptible = [], []
    for claim in attempt.state.claims_on(name):
        if claim.state != "releasing":
            if can_preempt(attempt.demand, claim):
                preemptible.append(claim)
        elif not claim.stuck:
            ending.append(claim)
    return ending, preemptible


def _search(
    attempt: GrantAttempt, kept: tuple[str, ...], promised: Mapping[str, int]
) -> Steps[tuple[list[VictimSet], list[str]]]:
    """The best victim sets, and the nodes that only a quota or a waiter ahead ruled out."""
    wanted, fitting, blocked = attempt.demand.nodes, attempt.fitting, []
    by_model: dict[Model, list[_RankedSet]] = {}
    best: list[_RankedSet] = []
    candidates = yield from _candidate_nodes(attempt, kept)
    while candidates and not (best and best[-1][0] <= candidates[0][:3]):
        yield
        candidate = heappop(candidates)
        if not candidate.is_refined:
            if least := _least_cost(attempt, candidate.node):
                heappush(
                    candidates,
                    candidate._replace(least=max(least, candidate.rough), is_refined=True),
                )
            continue
        victim_set = yield from _cheapest_on(
            attempt, candidate.node, promised.get(candidate.node, 0)
        )
        if not victim_set:
            continue
        same_model = by_model.setdefault(fitting.gang_model(victim_set.placement), [])
        together = (
            *(each.placement for _, each in islice(same_model, wanted - 1)),
            victim_set.placement,
        )
        is_over_quota = attempt.demand.mixed_models and fitting.ceiling_exceeded_by(together)
        if is_over_quota or any(attempt.waiters_hindered_by(victim_set.placement)):
            blocked.append(candidate.node)
            continue
        insort(
            same_model,
            ((victim_set.cost, candidate.rough, candidate.number), victim_set),
            key=itemgetter(0),
        )
        if len(same_model) >= wanted and (not best or _costs(same_model[:wanted]) < _costs(best)):
            best = same_model[:wanted]
    return [victim_set for _, victim_set in best], blocked


def _candidate_nodes(attempt: GrantAttempt, kept: tuple[str, ...]) -> Steps[list[_CandidateNode]]:
    """A heap of the nodes that might serve, by rough cost. A gang can use free nodes too."""
    state, demand = attempt.state, attempt.demand
    rough: dict[str, Cost] = {}
    for placement in attempt.fitting.placements() if demand.nodes > 1 else ():
        if placement:
            rough[placement.node] = _FREE
        yield
    for name in [demand.node] if demand.node else dict.fromkeys([*kept, *state.preemptible]):
        if name not in rough and (cost := _rough_cost(attempt, name)):
            rough[name] = cost
        yield
    found = [
        _CandidateNode(c, c, number, name, False) for number, (name, c) in enumerate(rough.items())
    ]
    heapify(found)
    return found


def _rough_cost(attempt: GrantAttempt, name: str) -> Cost | None:
    if (entry := attempt.state.free_on(name)) is None:
        return None
    ending, preemptible = ending_and_preemptible(attempt, name)
    sizes = [len(claim.gpus) for claim in preemptible]
    missing = attempt.demand.count - len(entry.free_gpus) - sum(len(claim.gpus) for claim in ending)
    if not (ending or preemptible) or missing > sum(sizes):
        return None
    if ending and missing <= 0:
        return _FREE
    return (max(1, -(-missing // (max(sizes) or 1))), *min(map(_importance, preemptible)))


def _least_cost(attempt: GrantAttempt, name: str) -> Cost | None:
    """The refined lower bound. None if no victims on this node would be enough."""
    state = attempt.state
    if state.free_on(name) is None or not attempt.fitting.suits(state.nodes[name]):
        return None
    ending, preemptible = ending_and_preemptible(attempt, name)
    fewest = _fewest_victims(attempt, name, ending, preemptible)
    if fewest > len(preemptible):
        return None
    if not fewest:
        return _FREE
    sizes = sorted(_size(state, claim) for claim in preemptible)
    return (sum(sizes[:fewest]), *sorted(map(_importance, preemptible))[fewest - 1])


def _fewest_victims(
    attempt: GrantAttempt, name: str, ending: list[Claim], preemptible: list[Claim]
) -> int:
    """A lower bound, from what the demand lacks most. Above len(preemptible) if none would do."""
    state, demand, node = attempt.state, attempt.demand, attempt.state.nodes[name]
    freed: dict[str, int] = {}
    shares: dict[str, list[int]] = {}
    for claim in ending:
        for gpu in claim.gpus:
            freed[gpu.uuid] = freed.get(gpu.uuid, 0) + claim.share_milli
    for claim in preemptible:
        for gpu in claim.gpus:
            shares.setdefault(gpu.uuid, []).append(claim.share_milli)
    never, on_each = len(preemptible) + 1, []
    for gpu in node.gpus:
        if share := attempt.fitting.share_of(gpu):
            needed = WHOLE if gpu.one_process else share
            lacking = needed - state.free_milli(gpu.uuid) - freed.get(gpu.uuid, 0)
            on_each.append(_fewest_to_free(lacking, shares.get(gpu.uuid, ()), never))
    if len(on_each) < demand.count:
        return never
    on_each = sorted(on_each)[: demand.count]
    largest = max((len(claim.gpus) for claim in preemptible), default=1) or 1
    needs = [*on_each, -(-sum(on_each) // largest)]
    for want in demand.resources:
        pools = [pool for pool in node.resources if pool.name == want.name]
        if want.milli is not None and len(pools) == 1 and pools[0].milli is not None:
            held = amount_of(state.booked_on(name).taken(), want.name)
            held -= sum(amount_of(claim.resources, want.name) for claim in ending)
            amounts = [amount_of(claim.resources, want.name) for claim in preemptible]
            needs.append(
                _fewest_to_free(
                    want.milli - pools[0].milli + held if want.milli else 0, amounts, never
                )
            )
    return max(needs)


def _fewest_to_free(lacking: int, amounts: Iterable[int], never: int) -> int:
    for count, total in enumerate(accumulate(sorted(amounts, reverse=True), initial=0)):
        if total >= lacking:
            return count
    return never


def _cheapest_on(attempt: GrantAttempt, name: str, promised: int) -> Steps[VictimSet | None]:
    """Start with every preemptible claim, spare what can be spared, and then try smaller sets."""
    if (least := _least_cost(attempt, name)) is None:
        return None
    ending, preemptible = ending_and_preemptible(attempt, name)
    fewest = _fewest_victims(attempt, name, ending, preemptible)
    sizes = {claim.id: _size(attempt.state, claim) for claim in preemptible}

    def cost(victims: list[Claim]) -> Cost:
        return (
            (sum(sizes[v.id] for v in victims), *max(map(_importance, victims)))
            if victims
            else _FREE
        )

    def try_ending(victims: list[Claim]) -> VictimSet | None:
        placement = _placement_without(attempt, name, ending + victims, promised)
        return VictimSet(cost(victims), placement, victims) if placement else None

    if not fewest and (best := try_ending([])):
        return best
    if not (best := try_ending(preemptible)):
        return None
    # The youngest have the least work to lose.
    preemptible.sort(key=lambda claim: (_importance(claim), -claim.reserved_at.timestamp()))
    # Spare the smallest first, and among equals the most important.
    for spared in sorted(preemptible, key=lambda claim: -claim.gpu_milli)[::-1][:MAX_TRIES]:
        if len(best.victims) > fewest:
            best = try_ending([victim for victim in best.victims if victim is not spared]) or best
            yield
    smaller = (combinations(preemptible, count) for count in range(fewest or 1, best.cost[0] + 1))
    for victims in map(list, islice((each for sets in smaller for each in sets), MAX_TRIES)):
        if best.cost <= least:
            break
        if cost(victims) < best.cost:
            best = try_ending(victims) or best
        yield
    return best


def _can_preempt_on_any(
    attempt: GrantAttempt, nodes: list[str], promised: Mapping[str, int]
) -> Steps[bool]:
    for name in nodes:
        if attempt.demand.node in (None, name) and _least_cost(attempt, name):
            ending, preemptible = ending_and_preemptible(attempt, name)
            if _has_room_without(attempt, name, ending + preemptible, promised.get(name, 0)):
                return True
        yield
    return False


def _has_room_without(attempt: GrantAttempt, name: str, gone: list[Claim], promised: int) -> bool:
    """Whether the demand would fit without these claims, and hinder no waiter ahead."""
    placement = _placement_without(attempt, name, gone, promised)
    return placement is not None and not any(attempt.waiters_hindered_by(placement))


def _placement_without(
    attempt: GrantAttempt, name: str, gone: list[Claim], promised: int
) -> Placement | None:
    return next(islice(attempt.fitting.placements_without(name, gone), promised, None), None)


def _may_preempt_anyone(attempt: GrantAttempt) -> bool:
    demand, kinds = attempt.demand, attempt.state.preemptible_kinds
    if len(kinds) > MAX_KINDS_CHECKED:
        return True
    return any(beats(demand, priority, borrowed) for borrowed, priority in kinds)


def _search_key(attempt: GrantAttempt, promised: Mapping[str, int]) -> object:
    """All that a search depends on but the nodes. Lines with equal keys share a failed search."""
    demand = attempt.demand
    where = demand.node, demand.nodes, demand.attributes, demand.job_nodes
    terms = where, demand.priority, demand.preemptible
    ceilings = tuple(c for c in attempt.fitting.ceilings if c.model or demand.mixed_models)
    owner = (attempt.claimant.owner, demand.by_admin, demand.transient) if demand.uuids else None
    return need_of(demand), terms, ceilings, owner, tuple(promised.items())


def _size(state: ServiceState, claim: Claim) -> int:
    """How many claims end with this victim. A gang is preempted whole."""
    if not claim.gang:
        return 1
    # A gang from before its size was recorded is alone in its task.
    return claim.nodes if claim.nodes > 1 else len(state.in_task[claim.task])


def _importance(claim: Claim) -> tuple[bool, int]:
    return not claim.borrowed, claim.priority


def _costs(same_model: list[_RankedSet]) -> tuple[int, _Order]:
    """Compares a gang's choices: by the claims that end in all, then by the costliest node."""
    return sum(victim_set.cost[0] for _, victim_set in same_model), same_model[-1][0]
