"""What a claim asks of a node besides GPUs: resources to be granted, and attributes to match."""

from collections.abc import Sequence

from gpuledger.core import grammar
from gpuledger.core.errors import Impossible, NoRoom, Refusal
from gpuledger.core.records import Node
from gpuledger.core.requests import ClaimRequest
from gpuledger.core.resources import Resource, grant
from gpuledger.core.state import State


class Needs:
    def __init__(self, state: State, request: ClaimRequest) -> None:
        self.are_any = bool(request.resources or request.attributes)
        self.granted: tuple[Resource, ...] = ()  # on the last node that met them
        self._state = state
        self._request = request
        self._wants = grammar.from_wire(request.resources) if request.resources else ()

    def __str__(self) -> str:
        return grammar.to_text({**self._request.resources, **self._request.attributes})

    def are_met_on(self, name: str) -> bool:
        if not self.are_any:
            return True
        node = self._state.nodes[name]
        if not self._is_selected(node):
            return False
        taken = [resource for claim in self._state.claims_on(name) for resource in claim.resources]
        outcome = grant(node.resources, taken, self._wants, self._request.project)
        if isinstance(outcome, Resource):
            return False
        self.granted = outcome
        return True

    def refusal(self, nodes: Sequence[Node]) -> Refusal:
        """Why none of these nodes, which have the GPUs for it, meets the needs."""
        where = f"node {nodes[0].name}" if len(nodes) == 1 else "any node with such GPUs"
        selected = list(filter(self._is_selected, nodes))
        if not selected:
            attributes = grammar.to_text(self._request.attributes)
            return Impossible(f"the attributes {attributes} do not match {where}")
        for node in selected:
            outcome = grant(node.resources, (), self._wants, self._request.project)
            if not isinstance(outcome, Resource):
                return NoRoom(f"no room now for {self} on {where}")
            lacking = grammar.to_text(grammar.to_wire([outcome]))
        return Impossible(f"{lacking} can never fit {where}, less what is set aside for projects")

    def _is_selected(self, node: Node) -> bool:
        wanted = self._request.attributes.items()
        return all(grammar.matches(node.attributes.get(name), value) for name, value in wanted)
