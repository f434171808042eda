"""The fleet, now or as it was: what is free, who has the rest, and whether they use it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from gpuledger.core.fields import WHOLE, GpuState, Name
from gpuledger.core.records import Claim, Node
from gpuledger.server import census
from gpuledger.server.census import Card
from gpuledger.server.dashboard.visit import Page, Visit
from gpuledger.server.routes import moments
from gpuledger.server.routing import Query, Routes

MOST_TILES = 256  # with more GPUs than this on show, each is a small square
IDLE_PERCENT = 5
NO_MODEL = "unknown model"

Look = GpuState | Literal["idle"]

pages = Routes()


class FleetQuery(Query, frozen=True):
    model: Name | None = None
    owner: Name | None = None
    state: Literal[GpuState, "idle", "held"] | None = None
    node: Name | None = None
    at: Name | None = None

    def admits(self, card: Card) -> bool:
        held = "held" if card.holders else None
        return (
            self.model in (None, card.gpu.model or NO_MODEL)
            and self.state in (None, card.gpu.state, look_of(card), held)
            and (not self.owner or any(claim.owner == self.owner for claim in card.holders))
            and (not self.node or self.node.strip().lower() in card.gpu.node.lower())
        )


@dataclass
class Use:
    """GPUs held. Those with no reading are left out of the mean, and never count as idle."""

    milli: int = 0
    idle_milli: int = 0
    measured_milli: int = 0
    busy: float = 0

    def add(self, card: Card, claim: Claim) -> None:
        self.milli += claim.share_milli
        if card.utilisation is not None:
            self.measured_milli += claim.share_milli
            self.busy += claim.share_milli * card.utilisation
        if look_of(card) == "idle":
            self.idle_milli += claim.share_milli

    @property
    def gpus(self) -> float:
        return self.milli / WHOLE

    @property
    def utilisation(self) -> float | None:
        return self.busy / self.measured_milli if self.measured_milli else None


@dataclass
class Totals:
    looks: Counter[str] = field(default_factory=Counter)
    models: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    owners: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    held: Use = field(default_factory=Use)
    simulated: int = 0
    closed_nodes: list[Node] = field(default_factory=list)
    withheld: list[Card] = field(default_factory=list)  # on nodes that are open

    def add(self, node: Node, cards: list[Card]) -> None:
        if is_closed := bool(node.silent_since or node.cordon):
            self.closed_nodes.append(node)
        sliced = census.sliced(node)
        for card in cards:
            look = look_of(card)
            self.looks[look] += 1
            self.models[card.gpu.model or NO_MODEL][look] += 1
            self.simulated += card.gpu.simulated
            # That another scheduler hands out a GPU needs nobody's attention.
            is_theirs = node.scheduler and card.gpu.reason == node.why_not_ours
            if look == "withheld" and not (is_closed or is_theirs or card.gpu.uuid in sliced):
                self.withheld.append(card)
            for claim in card.holders:
                self.held.add(card, claim)
                self.owners[claim.owner].add(card, claim)


def look_of(card: Card) -> Look:
    """Its state, with those set apart that are assigned and not in use."""
    is_unused = card.utilisation is not None and card.utilisation < IDLE_PERCENT
    return "idle" if is_unused and card.gpu.state == "assigned" else card.gpu.state


def caption(card: Card) -> str:
    gpu = card.gpu
    lines = [f"{gpu.node}:{gpu.index}, {look_of(card)}"]
    lines += [f"{claim.owner}: {claim.task}" for claim in card.holders[:4]]
    if card.holders and card.utilisation is not None:
        lines.append(f"{card.utilisation:.0f}% busy")
    return "\n".join([*lines, gpu.reason] if gpu.reason else lines)


def tally(cards: list[Card]) -> str:
    return ", ".join(f"{count} {look}" for look, count in Counter(map(look_of, cards)).items())


@pages("GET", "/")
async def fleet(call: Visit, query: FleetQuery) -> Page:
    then = await moments.state_at(call, query.at, call.zone.key)
    totals, matching = Totals(), 0
    by_model = defaultdict[str, list[tuple[Node, list[Card]]]](list)
    async for node, cards in call.pace(await census.take(then.state, call.pace)):
        totals.add(node, cards)
        if shown := list(filter(query.admits, cards)):
            models = sorted({card.gpu.model or NO_MODEL for card in shown})
            by_model[" and ".join(models)].append((node, shown))
            matching += len(shown)
    is_dense = matching > MOST_TILES
    for members in by_model.values():
        members.sort(key=lambda member: -len(member[1]))  # nodes of one size make even rows
    values = {
        "query": query,
        "then": then,
        "totals": totals,
        "owners": sorted(totals.owners.items(), key=lambda pair: (-pair[1].milli, pair[0])),
        # Jinja keeps its values in a cycle. An iterator lets each model's cards go once they are
        # written, where a list would leave them all to one long pause of the collector.
        "groups": [(model, len(each), iter(each)) for model, each in sorted(by_model.items())],
        "matching": matching,
        "is_dense": is_dense,
        "nodes": len(then.state.nodes),
        "waiting": len(then.state.queue.waiting),
        "breaks": list(then.state.breaks),
        "look_of": look_of,
        "caption": caption,
        "tally": tally,
        "hour": timedelta(hours=1),
    }
    is_large = totals.looks.total() > MOST_TILES
    return Page("fleet.html", values, None if query.at else 5 if is_large else 2)
