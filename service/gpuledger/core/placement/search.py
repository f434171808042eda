"""The places where a demand may fit, cheapest first.

Lots are compared, and not nodes, and their costs are remembered until the mix is learnt anew. So
the work follows how varied the fleet is, and not how large.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from math import inf
from operator import itemgetter

from gpuledger.core.demand import Demand, Model
from gpuledger.core.fields import WHOLE
from gpuledger.core.placement.mix import Mix, Shape, shape_of
from gpuledger.core.placement.policies import POLICIES, Policy
from gpuledger.core.placement.stock import Kind, Lot, Stock

Candidate = tuple[str, Model, int]  # a node, and the model and room of the GPUs to take there

PARTS_COMPARED = 8  # nodes, for each model, among those whose parts are equally good
MAX_REMEMBERED = 200_000  # costs
_MAY_NOT_FIT = 1e9  # the lot and the request round to the same, so only the node can tell
_SLICE = 1e12  # whoever asks for a GPU means a whole card, if there is one


class Search:
    def __init__(self, mix: Mix, supply: Counter[Model], policy: str = "least-waste") -> None:
        self.policy = policy
        self._mix, self._supply = mix, supply
        self.looked = 0  # nodes, ever: the measure of the work that it has caused
        self._basis: object = None

    def candidates(
        self, stock: Stock, demand: Demand, may_have: Callable[[Kind], bool] | None = None
    ) -> Iterator[Candidate]:
        """All that have the GPUs and nearly the CPUs and memory. The caller checks the rest."""
        self._refresh()
        shape = shape_of(demand.count, demand.share_milli, demand.resources, demand.models)
        if demand.share_milli < WHOLE or demand.gpu_memory_mib:
            yield from self._parts(stock, demand, shape, may_have)
        cost = self._costs(demand, shape, WHOLE).__getitem__
        lots = [
            lot for whole, alike in stock.lots.items() if whole >= demand.count for lot in alike
        ]
        if may_have:
            lots = [lot for lot in lots if may_have((lot.model, lot.memory_mib))]
        for lot in sorted(lots, key=cost):
            if cost(lot) == inf:
                return
            for node in stock.lots[lot.whole][lot]:
                yield node, lot.model, WHOLE

    def _parts(
        self, stock: Stock, demand: Demand, shape: Shape, may_have: Callable[[Kind], bool] | None
    ) -> Iterator[Candidate]:
        part_cost = self._policy.part_cost
        shelves = [
            (part_cost(kind[0], room, share) + _slice_cost(kind[0]), room, kind[0], nodes)
            for kind, rooms in stock.parts.items()
            if (share := demand.share_of(*kind)) and (may_have is None or may_have(kind))
            for room, nodes in rooms.items()
            if room >= share
        ]
        shelves.sort(key=itemgetter(0))
        for (_, room), equals in groupby(shelves, itemgetter(0, 1)):
            costs = self._costs(demand, shape, room)
            streams = [_fitting(stock, costs, model, nodes) for *_, model, nodes in equals]
            while some := [each for s in streams for each in islice(s, PARTS_COMPARED)]:
                for _, node, model in sorted(some, key=itemgetter(0)):
                    yield node, model, room

    def _costs(self, demand: Demand, shape: Shape, room: int) -> "_Costs":
        key = shape, demand.gpu_memory_mib, room
        if (costs := self._known.get(key)) is None:
            costs = self._known[key] = _Costs(lambda lot: self._cost(demand, shape, room, lot))
        return costs

    def _cost(self, demand: Demand, shape: Shape, room: int, lot: Lot) -> float:
        self._remembered += 1
        share = demand.share_of(lot.model, lot.memory_mib) if demand.count else WHOLE
        if share is None or lot.cpus < shape.cpus or lot.mem < shape.mem:
            return inf
        if share != shape.share_milli:
            shape = shape._replace(share_milli=share)
        cost = self._policy.node_cost(lot, shape, room)
        if 0 < shape.cpus == lot.cpus or 0 < shape.mem == lot.mem:
            cost += _MAY_NOT_FIT
        return cost + _slice_cost(lot.model) if demand.count else cost

    def _refresh(self) -> None:
        basis = self.policy, self._mix.learnt
        if basis != self._basis or self._remembered + len(self._known) > MAX_REMEMBERED:
            self._basis = basis
            self._policy: Policy = POLICIES[self.policy](self._mix.learnt, +self._supply)
            self._known: dict[tuple[Shape, int | None, int], _Costs] = {}
            self._remembered: int = 0


class _Costs(dict[Lot, float]):
    def __init__(self, work_out: Callable[[Lot], float]) -> None:
        self._work_out = work_out

    def __missing__(self, lot: Lot) -> float:
        cost = self[lot] = self._work_out(lot)
        return cost


def _fitting(
    stock: Stock, costs: _Costs, model: Model, nodes: dict[str, None]
) -> Iterator[tuple[float, str, Model]]:
    for node in nodes:
        if (cost := costs[stock.nodes[node].lots[model]]) != inf:
            yield cost, node, model


def _slice_cost(model: Model) -> float:
    return _SLICE if model and " MIG " in model else 0
