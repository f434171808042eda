"""Making room for a waiter by ending the fewest preemptible claims."""

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import combinations, islice
from typing import NamedTuple

from gpuledger.core import events as ev
from gpuledger.core.decisions import claims
from gpuledger.core.decisions.fitting import Seat
from gpuledger.core.decisions.keeping import can_preempt
from gpuledger.core.decisions.turn import Turn
from gpuledger.core.demand import Model
from gpuledger.core.events import Fact
from gpuledger.core.records import Claim
from gpuledger.core.scheduling.queue import Waiter
from gpuledger.core.scheduling.quotas import accounts_of

MAX_TRIES = 300  # sets of victims on one node: all there are among 8 claims
AT_ONCE = 64  # claims of one line whose victims may be in their grace period together

# How many claims end. Among equals, spare those within their quota, then the higher priority.
Cost = tuple[int, bool, int]
_FREE: Cost = (0, False, 0)


class Clearing(NamedTuple):
    cost: Cost
    seat: Seat
    victims: list[Claim]


def clearings(
    turn: Turn, kept: tuple[str, ...], promised: Mapping[str, int] = {}
) -> list[Clearing]:
    """The cheapest way to a seat on each of as many nodes as it needs, or none.

    Seats that are `promised` on a node, to those before it in its line, do not count.
    """
    wanted, teams = turn.demand.nodes, dict[Model, list[Clearing]]()
    best: list[Clearing] = []
    for least, name in sorted(_prospects(turn, kept), key=lambda prospect: prospect[0]):
        if best and best[-1].cost <= least:
            break
        clearing = _clear(turn, name, promised.get(name, 0))
        if clearing and not any(turn.in_the_way_of(clearing.seat)):
            team = teams.setdefault(turn.fitting.team_of(clearing.seat), [])
            seats = [*(each.seat for each in team[: wanted - 1]), clearing.seat]
            if turn.demand.mixed_models and turn.fitting.ceiling_on_seats(seats):
                continue
            insort(team, clearing, key=lambda each: each.cost)
            if len(team) >= wanted and (not best or _costs(team[:wanted]) < _costs(best)):
                best = team[:wanted]
    return best


def for_the_next_in_line(
    turn: Turn, first: Waiter, kept: tuple[str, ...]
) -> tuple[Claim, list[Clearing]] | None:
    """Or else one user's many like claims would each sit out a grace period in turn."""
    state, fitting = turn.state, turn.fitting
    line = list(islice(state.queue.lines[first.line], AT_ONCE))
    if len(line) == 1 or turn.demand.nodes > 1:
        return None
    coming: list[Seat] = []
    for name in kept:
        going, _ = _candidates(turn, name)
        coming += islice(fitting.seats_without(name, going), len(line))
    if len(coming) >= len(line):
        return None
    found = clearings(turn, kept, Counter(seat.node for seat in coming))
    if not found or fitting.ceiling_on_seats([*coming, found[0].seat]):
        return None
    return state.queue.waiting[line[len(coming)]].claim, found


def evict(turn: Turn, by: Claim, found: list[Clearing], grace: float) -> list[Fact]:
    """A gang is of no use in part, so all of it goes."""
    state = turn.state
    victims = {m.id: m for each in found for victim in each.victims for m in state.gang_of(victim)}
    if victims and not _is_within_quota(turn, by, found):
        return []
    note = f"for claim {by.id} of {by.owner}"
    facts: list[Fact] = []
    for victim in victims.values():
        if victim.state == "reserved":  # nothing has started in it
            facts.append(claims.released(state, victim, "preempted", note))
        elif victim.state == "assigned":
            until = turn.now + timedelta(seconds=grace)
            end = None if victim.supervisor else min(until, victim.expires_at or until)
            facts.append(ev.ClaimReleasing(victim.id, "preempted", note, by.id, end))
    return facts


def _is_within_quota(turn: Turn, by: Claim, found: list[Clearing]) -> bool:
    """Beside the waiters whose victims are ending already."""
    state, ceilings = turn.state, turn.fitting.ceilings
    ending = (state.claims[claim] for here in state.preemptible.values() for claim in here)
    models = (
        {c.yields_to: c.gpus[0].model for c in ending if c.yields_to and c.gpus} if ceilings else {}
    )
    others = [
        state.queue.waiting[claim]
        for claim in (models.keys() & state.queue.waiting.keys()) - {by.id}
    ]
    for ceiling in ceilings:
        wanted = [(gpu.model, each.seat.share_milli) for each in found for gpu in each.seat.gpus]
        for other in others:
            if ceiling.account in accounts_of(other.claim.owner, other.claim.project):
                demand = other.demand
                wanted.append(
                    (models[other.claim.id], demand.count * demand.nodes * demand.share_milli)
                )
        if ceiling.is_passed_by(wanted):
            return False
    return True


def _prospects(turn: Turn, kept: tuple[str, ...]) -> Iterator[tuple[Cost, str]]:
    """Nodes where it might work, each with the least that it could cost."""
    state, demand, stock = turn.state, turn.demand, turn.state.stock()
    ready = {seat.node: None for seat in turn.fitting.seats()} if demand.nodes > 1 else {}
    yield from ((_FREE, name) for name in ready)
    for name in [demand.node] if demand.node else dict.fromkeys([*kept, *state.preemptible]):
        if name in ready or name not in stock.nodes:
            continue
        going, yielding = _candidates(turn, name)
        missing = demand.count - len(stock.nodes[name].offers) - sum(len(c.gpus) for c in going)
        if (going or yielding) and missing <= sum(len(claim.gpus) for claim in yielding):
            if going and missing <= 0:
                yield _FREE, name
            else:
                largest = max(len(claim.gpus) for claim in yielding) or 1
                yield (max(1, -(-missing // largest)), *min(map(_worth, yielding))), name


def _candidates(turn: Turn, name: str) -> tuple[list[Claim], list[Claim]]:
    """The node's claims that are ending anyway, and those that it may end."""
    going, yielding = [], []
    for claim in turn.state.claims_on(name):
        if claim.state != "releasing":
            if can_preempt(turn.demand, claim):
                yielding.append(claim)
        elif not claim.stuck:
            going.append(claim)
    return going, yielding


def _clear(turn: Turn, name: str, promised: int) -> Clearing | None:
    going, yielding = _candidates(turn, name)
    sizes = {claim.id: len(turn.state.gang_of(claim)) for claim in yielding}

    def cost(victims: list[Claim]) -> Cost:
        return (sum(sizes[v.id] for v in victims), *max(map(_worth, victims))) if victims else _FREE

    def tried(victims: list[Claim]) -> Clearing | None:
        seat = next(islice(turn.fitting.seats_without(name, going + victims), promised, None), None)
        return Clearing(cost(victims), seat, victims) if seat else None

    if best := tried([]):
        return best
    if not (best := tried(yielding)):
        return None
    # The youngest have the least work to lose.
    yielding.sort(key=lambda claim: (_worth(claim), -claim.reserved_at.timestamp()))
    for spared in sorted(yielding, key=lambda claim: -claim.gpu_milli)[::-1][:MAX_TRIES]:
        best = tried([victim for victim in best.victims if victim is not spared]) or best
    smaller = (combinations(yielding, count) for count in range(1, best.cost[0] + 1))
    for victims in map(list, islice((each for sets in smaller for each in sets), MAX_TRIES)):
        if cost(victims) < best.cost:
            best = tried(victims) or best
    return best


def _worth(claim: Claim) -> tuple[bool, int]:
    return not claim.borrowed, claim.priority


def _costs(team: list[Clearing]) -> tuple[int, Cost]:
    return sum(each.cost[0] for each in team), team[-1].cost
