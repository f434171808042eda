"""An index of what can be handed out now, so that placement never walks the fleet.

Nodes with about the same room form a class: 1,000 idle nodes of one type are one entry to compare.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.model_names import Model
from gpuledger.core.model.node import Gpu
from gpuledger.core.state.request_mix import CPU_BITS, MEM_BITS, rounded
from gpuledger.core.state.sparse import drop_member

FreeGpu = tuple[Gpu, int]  # a GPU, and how many thousandths of it are free
Kind = tuple[Model, int | None]  # a model, with its memory in MiB

USEFUL_PART = WHOLE // 4  # the policies ignore a smaller free part of a shared GPU

_Outer = TypeVar("_Outer")
_Inner = TypeVar("_Inner")


class NodeClass(NamedTuple):
    """What a node has free of one model, rounded so that many nodes are alike."""

    model: Model
    memory_mib: int | None
    cards: int  # free or not
    whole: int  # cards that are wholly free
    parts: int  # shared cards with a useful part left
    cpus: int
    mem: int


class FreeNode(NamedTuple):
    free_gpus: list[FreeGpu]
    classes: dict[Model, NodeClass]
    parts: dict[tuple[Kind, int], None]  # the kind and free thousandths of its shared GPUs


class FreeIndex:
    """The nodes that take claims. Dicts serve as sets that keep their order, to be repeatable."""

    def __init__(self) -> None:
        self.nodes: dict[str, FreeNode] = {}
        self.classes: dict[int, dict[NodeClass, dict[str, None]]] = {}  # by whole GPUs free
        self.parts: dict[Kind, dict[int, dict[str, None]]] = {}  # by kind and thousandths free

    def update(self, node: str, new: FreeNode | None) -> None:
        """None means that the node takes no claims at all."""
        old = self.nodes.pop(node, _NOTHING)
        if new:
            self.nodes[node] = new
        new = new or _NOTHING
        if old.classes != new.classes:
            for node_class in old.classes.values():
                _remove_node(self.classes, node_class.whole, node_class, node)
            for node_class in new.classes.values():
                self.classes.setdefault(node_class.whole, {}).setdefault(node_class, {})[node] = (
                    None
                )
        if old.parts != new.parts:
            for part in old.parts:
                if part not in new.parts:
                    _remove_node(self.parts, *part, node)
            for kind, room in new.parts:
                self.parts.setdefault(kind, {}).setdefault(room, {})[node] = None

    def subset(self, nodes: Iterable[str]) -> "FreeIndex":
        part = FreeIndex()
        for node in nodes:
            part.update(node, self.nodes.get(node))
        return part


def free_node(
    sizes: dict[Model, tuple[int, int | None]], free_gpus: list[FreeGpu], cpus: int, mem: int
) -> FreeNode:
    cpus, mem = rounded(cpus, CPU_BITS), rounded(mem, MEM_BITS)
    whole, useful = dict.fromkeys(sizes, 0), dict.fromkeys(sizes, 0)
    parts: dict[tuple[Kind, int], None] = {}
    for gpu, free in free_gpus:
        if free == WHOLE:
            whole[gpu.model] += 1
        else:
            parts[(gpu.model, gpu.memory_mib), free] = None
            useful[gpu.model] += free >= USEFUL_PART
    classes = {
        model: NodeClass(model, memory_mib, cards, whole[model], useful[model], cpus, mem)
        for model, (cards, memory_mib) in sizes.items()
    }
    return FreeNode(free_gpus, classes or {None: NodeClass(None, None, 0, 0, 0, cpus, mem)}, parts)


_NOTHING = FreeNode([], {}, {})


def _remove_node(
    index: dict[_Outer, dict[_Inner, dict[str, None]]], outer: _Outer, inner: _Inner, node: str
) -> None:
    drop_member(index[outer], inner, node)
    if not index[outer]:
        del index[outer]
