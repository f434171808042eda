"""Finds where one demand fits: now, once some claims have ended, or on an idle node.

search.py proposes nodes, cheapest first. `Fitting` checks each exactly, against GPUs, resources,
attributes and quotas. It knows nothing of the queue: attempt.py adds that.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from gpuledger.api.codes import Reason
from gpuledger.api.forms import resource_text
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.demand import Demand
from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.model_names import Model
from gpuledger.core.model.node import Gpu, Node, part_of_card
from gpuledger.core.model.resources import Resource, grant
from gpuledger.core.scheduler.placement.free_index import FreeGpu, Kind
from gpuledger.core.scheduler.placement.links import best_linked, steps_to_choose
from gpuledger.core.scheduler.placement.search import NodeFilter
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state.quotas import Ceiling
from gpuledger.core.steps import Steps


class Placement(NamedTuple):
    """What one claim gets on one node."""

    node: str
    gpus: tuple[Gpu, ...]
    share_milli: int
    resources: tuple[Resource, ...]

    def leaves(self, free_gpus: list[FreeGpu]) -> list[FreeGpu]:
        """What is left of `free_gpus` after this placement."""
        return [
            (g, (0 if g.one_process else free - self.share_milli) if g in self.gpus else free)
            for g, free in free_gpus
        ]


class Fitting:
    def __init__(
        self, state: ServiceState, owner: str, demand: Demand, ceilings: Sequence[Ceiling] = ()
    ) -> None:
        self.state, self.owner, self.demand, self.ceilings = state, owner, demand, ceilings
        self.nodes_short = 0  # after a failed `find`: at least this many nodes were lacking
        self._link_steps = 0  # how many steps the last choice of linked GPUs counts as

    def find(
        self,
        allows: Callable[[Placement], bool],
        skips: NodeFilter = None,
        among: Collection[str] | None = None,
    ) -> Steps[list[Placement]]:
        """An allowed placement on each of as many nodes as the demand needs, or an empty list."""
        demand, by_model = self.demand, dict[Model, dict[str, Placement]]()
        yield from self.state.refresh_free_index()
        if demand.nodes > 1 and not demand.mixed_models:
            self.nodes_short = demand.nodes - self._nodes_with_room()
            if self.nodes_short > 0:
                return []
        for placement in self.placements(skips, among):
            if placement and allows(placement):
                same_model = by_model.setdefault(self.gang_model(placement), {})
                if not (
                    demand.mixed_models
                    and self.ceiling_exceeded_by([*same_model.values(), placement])
                ):
                    same_model.setdefault(placement.node, placement)
                if len(same_model) == demand.nodes:
                    return list(same_model.values())
            yield
        self.nodes_short = demand.nodes - max(map(len, by_model.values()), default=0)
        return []

    def placements(
        self, skips: NodeFilter = None, among: Collection[str] | None = None
    ) -> Iterator[Placement | None]:
        """Every placement that is free now, the policy's choice first. None marks a step.

        A node can come more than once. `among` limits the search to some nodes, which must be few.
        """
        state, demand, version = self.state, self.demand, self.state.notes.version
        if demand.node:
            among = [demand.node] if among is None or demand.node in among else []
        if not demand.uuids:
            index = state.free_index() if among is None else state.free_index().subset(among)
            may_have = self.is_within_quota if self.ceilings else None
            for candidate in state.search.candidates(index, demand, may_have, skips):
                yield candidate and self._as_indexed(*candidate)
                if self._link_steps:
                    yield from repeat(None, self._link_steps)
                    self._link_steps = 0
        if demand.uuids or demand.mixed_models:
            for name in list(state.mixed_nodes if among is None else among):
                yield self.placement_on(name)
                yield from repeat(None, self._link_steps)
                self._link_steps = 0
        # The search may have missed a node that changed during a pause.
        if state.notes.version != version:
            changed = state.notes.changed_since(version)
            for name in changed if among is None else [n for n in changed if n in among]:
                yield self.placement_on(name)

    def placement_on(self, name: str) -> Placement | None:
        if (entry := self.state.free_on(name)) is None or self.demand.node not in (None, name):
            return None
        free_gpus = self.free_gpus(name) if self.demand.uuids else entry.free_gpus
        return self._placement(self.state.nodes[name], free_gpus)

    def _as_indexed(self, name: str, model: Model, room: int) -> Placement | None:
        if (entry := self.state.free_on(name)) is None:
            return None
        free_gpus = [each for each in entry.free_gpus if each[1] == room and each[0].model == model]
        return self._placement(self.state.nodes[name], free_gpus)

    def placement_without(self, name: str, gone: Collection[Claim]) -> Placement | None:
        """The placement on this node, if the claims in `gone` had ended."""
        return next(self.placements_without(name, gone), None)

    def placements_without(self, name: str, gone: Collection[Claim]) -> Iterator[Placement]:
        """The same, for as many such claims as fit together. With no GPUs, that can be endless."""
        if self.state.free_on(name) is None:
            return
        node, ids = self.state.nodes[name], {claim.id for claim in gone}
        stay = (claim for claim in self.state.claims_on(name) if claim.id not in ids)
        taken = [r for claim in stay for r in claim.resources] if self.demand.resources else []
        free_gpus = self.free_gpus(name, gone)
        while placement := self._placement(node, free_gpus, taken):
            yield placement
            free_gpus, taken = placement.leaves(free_gpus), [*taken, *placement.resources]

    def placement_if_empty(self, name: str) -> Placement | None:
        """The placement on this node if all its claims had ended. Withheld GPUs stay withheld."""
        if name not in self.state.nodes or not self.suits(self.state.nodes[name]):
            return None
        return self.placement_without(name, self.state.claims_on(name))

    def placement_if_healthy(self, node: Node) -> Placement | None:
        """The placement on this node if it were idle, open and had no GPU withheld."""
        return self._placement(
            node, [(g, WHOLE) for g in node.gpus if not node.cannot_confine(g)], []
        )

    def free_gpus(self, name: str, gone: Collection[Claim] = ()) -> list[FreeGpu]:
        state = self.state
        if (entry := state.free_on(name)) is None:
            return []
        if not gone and not self.demand.uuids:
            return entry.free_gpus
        node = state.nodes[name]
        free = {gpu.uuid: state.free_milli(gpu.uuid) for gpu in node.gpus}
        for claim in gone:
            for gpu in claim.gpus:
                if gpu.uuid in free:
                    free[gpu.uuid] += claim.share_milli
        offered = (g for g in node.gpus if free[g.uuid] >= (WHOLE if g.one_process else 1))
        return [(g, free[g.uuid]) for g in offered if not self.why_withheld(node, g)]

    def why_withheld(self, node: Node, gpu: Gpu) -> Reason | None:
        """A GPU in use with no claim can still be leased by name, by its user or an admin."""
        demand = self.demand
        users = set(node.users_outside(gpu.uuid)) if demand.uuids and not demand.transient else None
        if users and (demand.by_admin or users == {self.owner}):
            return self.state.why_unusable(node, gpu)
        return self.state.why_withheld(node, gpu)

    def taken(self, name: str) -> list[Resource]:
        return self.state.booked_on(name).taken() if self.demand.resources else []

    def share_of(self, gpu: Gpu) -> int | None:
        """The thousandths of this GPU that the demand would take. None if it cannot use the GPU."""
        demand = self.demand
        if not demand.count or gpu.project not in (None, demand.project):
            return None
        if gpu.parent and not demand.takes_slice(gpu.model):
            return None
        if demand.uuids:
            return demand.share_of(gpu.model, gpu.memory_mib) if gpu.uuid in demand.uuids else None
        if self.ceilings and not self.is_within_quota((gpu.model, gpu.memory_mib), gpu.card_milli):
            return None
        return demand.share_of(gpu.model, gpu.memory_mib)

    def is_within_quota(self, kind: Kind, card_milli: int | None = None) -> bool:
        count = 1 if self.demand.mixed_models else self.demand.count * self.demand.nodes
        return not self._exceeded_by([(kind[0], self.quota_milli(kind, card_milli) * count)])

    def quota_milli(self, kind: Kind, card_milli: int | None = None) -> int:
        """What one such GPU would take of a quota. Without `card_milli`, the least that it can."""
        card_milli = card_milli or self.state.least_card_milli.get(kind[0], WHOLE)
        return part_of_card(self.demand.share_of(*kind) or 0, card_milli)

    def exceeded_ceiling(self, kind: Kind, count: int) -> Ceiling | None:
        """The quota that the demand would exceed with `count` GPUs of this kind."""
        return self._exceeded_by([(kind[0], self.quota_milli(kind) * count)])

    def ceiling_exceeded_by_gpus(self, gpus: Iterable[Gpu]) -> Ceiling | None:
        return self._exceeded_by(
            [(g.model, self.quota_milli((g.model, g.memory_mib), g.card_milli)) for g in gpus]
        )

    def ceiling_exceeded_by(self, placements: Iterable[Placement]) -> Ceiling | None:
        return (
            self.ceiling_exceeded_by_gpus(g for s in placements for g in s.gpus)
            if self.ceilings
            else None
        )

    def gang_model(self, placement: Placement) -> Model:
        """What all of a gang's placements must have in common. None if any model will do."""
        return placement.gpus[0].model if placement.gpus and not self.demand.mixed_models else None

    def choose_gpus(
        self, node: Node, free_gpus: list[FreeGpu], linked: bool = False
    ) -> Sequence[Gpu] | None:
        """The GPUs to take, or None if too few will do. `linked` asks for the best-linked set."""
        demand, count = self.demand, self.demand.count
        if len(free_gpus) < count:
            return None
        usable = [gpu for gpu, free in free_gpus if (share := self.share_of(gpu)) and share <= free]
        if len(usable) < count or not count:
            return None if count else ()
        if demand.uuids:
            over = self.ceilings and self.ceiling_exceeded_by_gpus(usable)
            return None if over else sorted(usable, key=lambda gpu: demand.uuids.index(gpu.uuid))
        groups: Iterable[list[Gpu]] = [usable]
        if node.name in self.state.mixed_nodes:
            alike = ([g for g in usable if g.model == m] for m in self.state.sizes[node.name])
            groups = chain(alike, groups if demand.mixed_models else ())
        if demand.mixed_models and self.ceilings:
            groups = map(self._within_quota, groups)
        for group in groups:
            if len(group) >= count:
                if linked and node.links:
                    self._link_steps = steps_to_choose(len(group), count)
                return _chosen(group, demand, node.links if linked else {})
        return None

    def resources_on(self, node: Node, taken: list[Resource]) -> tuple[Resource, ...] | None:
        demand = self.demand
        outcome = grant(node.resources, taken, demand.resources, demand.project)
        return None if isinstance(outcome, Resource) else outcome

    def suits(self, node: Node) -> bool:
        """Whether the demand may go to this node, whatever the node has free."""
        return self.matches_attributes(node) and self.may_run_job(node)

    def may_run_job(self, node: Node) -> bool:
        nodes = self.demand.job_nodes
        return nodes is None or (
            node.takes_jobs
            and nodes.allow(node.name, node.trusted)
            and node.name not in nodes.avoid
        )

    def matches_attributes(self, node: Node) -> bool:
        return all(
            resource_text.matches(node.attributes.get(k), v) for k, v in self.demand.attributes
        )

    def _exceeded_by(self, wanted: list[tuple[Model, int]]) -> Ceiling | None:
        return next((ceiling for ceiling in self.ceilings if ceiling.is_exceeded_by(wanted)), None)

    def _within_quota(self, gpus: list[Gpu]) -> list[Gpu]:
        """A subset of the GPUs from which every choice is within the quotas."""
        if len({gpu.model for gpu in gpus}) == 1:
            return [] if self.ceiling_exceeded_by_gpus(gpus[: self.demand.count]) else gpus
        allowed: list[Gpu] = []
        for gpu in gpus:
            allowed += [] if self.ceiling_exceeded_by_gpus([*allowed, gpu]) else [gpu]
        return allowed

    def _placement(
        self, node: Node, free_gpus: list[FreeGpu], taken: list[Resource] | None = None
    ) -> Placement | None:
        """`taken` replaces the resources in use, for a what-if question. That skips the links."""
        demand = self.demand
        if (demand.attributes or demand.job_nodes) and not self.suits(node):
            return None
        resources = self._resources_now(node) if taken is None else self.resources_on(node, taken)
        if resources is None:
            return None
        if (gpus := self.choose_gpus(node, free_gpus, linked=taken is None)) is None:
            return None
        return Placement(
            node.name, tuple(gpus), (gpus and self.share_of(gpus[0])) or WHOLE, resources
        )

    def _resources_now(self, node: Node) -> tuple[Resource, ...] | None:
        wants = self.demand.resources
        if not wants or self.state.booked_on(node.name).has_enough_amounts(node.resources, wants):
            return wants
        return self.resources_on(node, self.taken(node.name))

    def _nodes_with_room(self) -> int:
        """An upper bound, so that a gang that cannot start need not try every node."""
        demand, index = self.demand, self.state.free_index()
        least = 0 if demand.is_share else demand.count
        classes = (alike for whole, alike in index.classes.items() if whole >= least)
        return sum(len(nodes) for alike in classes for nodes in alike.values())


def _chosen(gpus: list[Gpu], demand: Demand, links: dict[str, dict[str, str]]) -> Sequence[Gpu]:
    """The best-linked GPUs, taking those set aside for the demand's project first."""
    own = [gpu for gpu in gpus if gpu.project] if demand.project else []
    if len(own) >= demand.count:
        return best_linked(own, demand.count, links)
    ordered = own + [gpu for gpu in gpus if not gpu.project] if own else gpus
    return best_linked(ordered, demand.count, links, first=len(own))
