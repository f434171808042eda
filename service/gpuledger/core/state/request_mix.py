"""Counts the shapes of recent grants, from which the placement policy predicts requests."""

from collections.abc import Iterable
from heapq import nlargest
from typing import NamedTuple

from msgspec import Struct

from gpuledger.core.model.resources import Resource

# Updates come after 4, 16, 64... grants, and then every 4,096.
FIRST_UPDATE, UPDATE_INTERVAL = 4, 4096
MAX_SHAPES = 256
# Amounts are rounded to this many bits. More bits tell nodes apart better, but make more classes.
CPU_BITS, MEM_BITS = 5, 3


class Shape(NamedTuple):
    """The size of a request, rounded in the same way as a NodeClass."""

    gpus: int
    share_milli: int
    cpus: int
    mem: int
    models: tuple[str, ...]


Weights = tuple[tuple[Shape, int], ...]


def shape_of(
    gpus: int, share_milli: int, resources: Iterable[Resource], models: tuple[str, ...]
) -> Shape:
    cpus = mem = 0
    for resource in resources:
        if resource.name == "cpus":
            cpus += resource.milli or 0
        elif resource.name == "mem":
            mem += resource.milli or 0
    return Shape(gpus, share_milli, rounded(cpus, CPU_BITS), rounded(mem, MEM_BITS), models)


class SavedMix(Struct, frozen=True):
    seen: int = 0
    next_lesson: int = FIRST_UPDATE
    counts: Weights = ()
    learnt: Weights = ()


class Mix:
    """`learnt` is updated only now and then, so that costs derived from it can be cached."""

    def __init__(self) -> None:
        self.restore(SavedMix())

    def restore(self, saved: SavedMix) -> None:
        self.learnt = saved.learnt
        self._seen, self._next_update = saved.seen, saved.next_lesson
        self._counts = dict(saved.counts)

    def note(self, shape: Shape) -> None:
        self._counts[shape] = self._counts.get(shape, 0) + 1
        self._seen += 1
        if self._seen >= self._next_update:
            self._next_update = min(self._seen * 4, self._seen + UPDATE_INTERVAL)
            self.learnt = tuple(nlargest(MAX_SHAPES, self._counts.items(), key=lambda c: c[1]))
            if self._seen > UPDATE_INTERVAL:  # older requests count for half each time
                self._counts = {shape: count // 2 for shape, count in self.learnt if count > 1}

    def saved(self) -> SavedMix:
        return SavedMix(self._seen, self._next_update, tuple(self._counts.items()), self.learnt)


def rounded(amount: int, bits: int) -> int:
    """Round down to this many leading bits: with 3 bits, 100 becomes 96."""
    dropped = amount.bit_length() - bits
    return amount >> dropped << dropped if dropped > 0 else amount
