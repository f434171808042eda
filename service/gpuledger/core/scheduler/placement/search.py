"""Lists the nodes where a demand may fit, cheapest first. A share tries shared GPUs first.

Classes of nodes are compared, and their costs are cached until the mix of requests is updated. So
the work grows with how varied the fleet is, and not with how large.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import filterfalse, groupby, islice
from math import inf
from operator import itemgetter

from gpuledger.core.model.demand import Demand
from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.model_names import Model
from gpuledger.core.scheduler.placement.free_index import FreeIndex, Kind, NodeClass
from gpuledger.core.scheduler.placement.policies import POLICIES, Policy
from gpuledger.core.state.request_mix import Mix, Shape, shape_of
from gpuledger.core.steps import Steps, chunks

KindFilter = Callable[[Kind], bool] | None
NodeFilter = Callable[[str], bool] | None
Candidate = tuple[str, Model, int]  # a node, and the model and free thousandths of its GPUs

PARTS_COMPARED = 8  # nodes compared, for each model, among those with equally good shared GPUs
NODES_TRIED_FIRST = 16
SKIPS_IN_A_STEP = 128
COSTS_IN_A_STEP = 16
MAX_REMEMBERED = 200_000  # costs
_MAY_NOT_FIT = 1e9  # a penalty: rounding hides whether the node has enough CPUs or memory
_MIG_SLICE_COST = 1e12  # a penalty: a MIG slice is taken only if no whole card will do


class Search:
    def __init__(self, mix: Mix, supply: Counter[Model]) -> None:
        self.policy = "least-waste"  # a key of POLICIES
        self._mix, self._supply = mix, supply
        self._basis: object = None

    def candidates(
        self, index: FreeIndex, demand: Demand, may_have: KindFilter, skips: NodeFilter
    ) -> Iterator[Candidate | None]:
        """Nodes with the GPUs, and roughly the CPUs and memory. The caller checks the rest.

        None marks a step. `may_have` filters kinds of GPU, and `skips` rules out nodes.
        """
        if self._refresh():
            yield None
        shape = shape_of(demand.count, demand.share_milli, demand.resources, demand.models)
        if demand.is_share:
            yield from self._parts(index, demand, shape, may_have, skips)
        costs = self._costs(demand, shape, WHOLE)
        classes = [
            each
            for whole, alike in index.classes.items()
            if whole >= demand.count
            for each in alike
        ]
        if may_have:
            kinds = set(filter(may_have, {(each.model, each.memory_mib) for each in classes}))
            classes = [each for each in classes if (each.model, each.memory_mib) in kinds]
        if len(classes) > COSTS_IN_A_STEP:
            for some in chunks([each for each in classes if each not in costs], COSTS_IN_A_STEP):
                max(map(costs.__getitem__, some))  # fills the cache
                yield None
        for each in sorted(classes, key=costs.__getitem__):
            if costs[each] == inf:
                return
            for node in _nodes(index.classes.get(each.whole, {}).get(each, {}), skips):
                yield (node, each.model, WHOLE) if node else None

    def _parts(
        self,
        index: FreeIndex,
        demand: Demand,
        shape: Shape,
        may_have: KindFilter,
        skips: NodeFilter,
    ) -> Iterator[Candidate | None]:
        part_cost, groups = self._policy.part_cost, []
        for kind, rooms in list(index.parts.items()):
            if (share := demand.share_of(*kind)) and (may_have is None or may_have(kind)):
                model, slice_cost = kind[0], _slice_cost(kind[0])
                groups += [
                    (part_cost(model, room, share) + slice_cost, room, model, nodes)
                    for room, nodes in rooms.items()
                    if room >= share
                ]
                yield None
        groups.sort(key=itemgetter(0))
        for (_, room), equals in groupby(groups, itemgetter(0, 1)):
            costs = self._costs(demand, shape, room)
            streams = [(model, _nodes(nodes, skips)) for *_, model, nodes in equals]
            while True:
                some = []
                for model, nodes in streams:
                    some += yield from _next_that_fit(index, costs, model, nodes)
                if not some:
                    break
                for _, node, model in sorted(some, key=itemgetter(0)):
                    yield node, model, room

    def _costs(self, demand: Demand, shape: Shape, room: int) -> "_Costs":
        key = shape, demand.card_terms, room
        if (costs := self._known.get(key)) is None:
            costs = self._known[key] = _Costs(
                lambda node_class: self._cost(demand, shape, room, node_class)
            )
        return costs

    def _cost(self, demand: Demand, shape: Shape, room: int, node_class: NodeClass) -> float:
        self._remembered += 1
        share = demand.share_of(node_class.model, node_class.memory_mib) if demand.count else WHOLE
        if share is None or node_class.cpus < shape.cpus or node_class.mem < shape.mem:
            return inf
        if share != shape.share_milli:
            shape = shape._replace(share_milli=share)
        cost = self._policy.node_cost(node_class, shape, room)
        if 0 < shape.cpus == node_class.cpus or 0 < shape.mem == node_class.mem:
            cost += _MAY_NOT_FIT
        return cost + _slice_cost(node_class.model) if demand.count else cost

    def _refresh(self) -> bool:
        """Make the policy again if the mix has changed or the cache is full. True if so."""
        basis = self.policy, self._mix.learnt
        if basis != self._basis or self._remembered + len(self._known) > MAX_REMEMBERED:
            self._basis = basis
            self._policy: Policy = POLICIES[self.policy](self._mix.learnt, +self._supply)
            self._known: dict[tuple[Shape, Hashable, int], _Costs] = {}
            self._remembered: int = 0
            return True
        return False


class _Costs(dict[NodeClass, float]):
    def __init__(self, work_out: Callable[[NodeClass], float]) -> None:
        self._work_out = work_out

    def __missing__(self, node_class: NodeClass) -> float:
        cost = self[node_class] = self._work_out(node_class)
        return cost


def _nodes(nodes: dict[str, None], skips: NodeFilter) -> Iterator[str | None]:
    """The nodes, with None for a step. The first usually serves, so the rest are copied late."""
    few = list(islice(nodes, NODES_TRIED_FIRST))
    yield from filterfalse(skips, few) if skips else few
    yield None
    for some in chunks(list(nodes) if len(few) == NODES_TRIED_FIRST else (), SKIPS_IN_A_STEP):
        yield from [node for node in some if node not in few and not (skips and skips(node))]
        yield None


def _next_that_fit(
    index: FreeIndex, costs: _Costs, model: Model, nodes: Iterator[str | None]
) -> Steps[list[tuple[float, str, Model]]]:
    found = []
    for node in nodes:
        each = node and node in index.nodes and index.nodes[node].classes.get(model)
        if node and each and costs[each] != inf:
            found.append((costs[each], node, model))
            if len(found) == PARTS_COMPARED:
                break
        else:
            yield
    return found


def _slice_cost(model: Model) -> float:
    return _MIG_SLICE_COST if model and " MIG " in model else 0
