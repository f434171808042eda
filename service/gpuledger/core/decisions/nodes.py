"""Nodes: their inventory, and whether their agent is heard."""

from collections.abc import Iterable
from datetime import datetime

from gpuledger.core import commands as cmd
from gpuledger.core import events as ev
from gpuledger.core.decisions.access import require_node
from gpuledger.core.errors import NotFound
from gpuledger.core.events import Fact
from gpuledger.core.fields import thousandths
from gpuledger.core.records import Gpu
from gpuledger.core.requests import GpuReport, Inventory
from gpuledger.core.state import State


def register(state: State, command: cmd.RegisterNode, now: datetime) -> list[Fact]:
    require_node(command.caller, command.node)
    return inventory_changes(state, command.node, command.inventory)


def heartbeat(state: State, command: cmd.Heartbeat, now: datetime) -> list[Fact]:
    require_node(command.caller, command.node)
    node = state.nodes.get(command.node)
    if node is None:
        raise NotFound(f"there is no node {command.node}; send a report first")
    if not node.has_agent:
        return [ev.NodeConnected(node.name, None)]
    return returned(state, node.name, node.gpus) if node.silent_since else []


def mark_silent(state: State, command: cmd.MarkSilent, now: datetime) -> list[Fact]:
    """Silence frees nothing: the tasks may well be running."""
    return [
        ev.NodeSilent(name, occurred_at=min(last_heard, now))
        for name, last_heard in command.last_heard.items()
        if state.nodes[name].has_agent and not state.nodes[name].silent_since
    ]


def returned(state: State, name: str, gpus: Iterable[Gpu]) -> list[Fact]:
    return [ev.NodeReturned(name), *_duplicates(state, name, [gpu.uuid for gpu in gpus])]


def inventory_changes(state: State, name: str, inventory: Inventory) -> list[Fact]:
    node = state.nodes.get(name)
    gpus = gpus_of(inventory)
    resources = {key: thousandths(amount) for key, amount in inventory.resources.items()}
    wanted = (gpus, resources, inventory.attributes, inventory.driver)
    if node and (node.gpus, node.resources_milli, node.attributes, node.driver) == wanted:
        return []

    before = {gpu.uuid: gpu for gpu in node.gpus} if node else {}
    after = {gpu.uuid: gpu for gpu in gpus}
    added = tuple(uuid for uuid in after if uuid not in before)
    removed = tuple(uuid for uuid in before if uuid not in after)
    changed = tuple(uuid for uuid in after if uuid in before and after[uuid] != before[uuid])
    facts: list[Fact] = [ev.NodeRegistered(name, *wanted, added, removed, changed)]
    if not (node and node.silent_since):
        facts += _duplicates(state, name, added)
    for claim in state.claims_on(name):
        # A card that is gone stays in its claim, so that it is not granted again elsewhere.
        current = tuple(after.get(gpu.uuid, gpu) for gpu in claim.gpus)
        if _numbers(current) != _numbers(claim.gpus):
            facts.append(ev.ClaimRenumbered(claim.id, current))
    return facts


def gpus_of(inventory: Inventory) -> tuple[Gpu, ...]:
    gpus = map(_gpu, inventory.gpus, inventory.indexes())
    return tuple(sorted(gpus, key=lambda gpu: gpu.index))


def _gpu(report: GpuReport, index: int) -> Gpu:
    has_usual_device = report.minor is not None and not report.simulated
    return Gpu(
        uuid=report.uuid,
        index=index,
        minor=report.minor,
        device=report.device or (f"/dev/nvidia{report.minor}" if has_usual_device else None),
        model=report.model,
        memory_mib=report.memory_mib,
        simulated=report.simulated,
        problem=report.problem,
    )


def _numbers(gpus: tuple[Gpu, ...]) -> list[tuple[int, int | None, str | None]]:
    return [(gpu.index, gpu.minor, gpu.device) for gpu in gpus]


def _duplicates(state: State, name: str, uuids: Iterable[str]) -> list[Fact]:
    return [
        ev.GpuDuplicated(name, uuid, tuple(twins))
        for uuid in uuids
        if (twins := state.live_twins(uuid, name))
    ]
