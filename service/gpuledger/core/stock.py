"""An index of what can be handed out now, so that placement never walks the fleet."""

from collections import Counter

from gpuledger.core.fields import WHOLE
from gpuledger.core.records import Gpu

Model = str | None
Offer = tuple[Gpu, int]  # a GPU, and how many thousandths of it are free


class Stock:
    """Nodes, shelved by GPU model and by room.

    Room is in thousandths of a GPU. A node with three free cards of one model has a room of
    3000, and a card that is 40% taken is a room of 600, so one search serves both whole GPUs
    and shares. Dicts serve as sets that keep their order, which makes placement repeatable.
    """

    def __init__(self) -> None:
        self.offers: dict[str, list[Offer]] = {}  # only nodes that take new claims
        self.shelves: dict[Model, dict[int, dict[str, None]]] = {}
        self._shelved: dict[str, set[tuple[Model, int]]] = {}

    def update(self, node: str, offers: list[Offer] | None) -> None:
        """Replace a node's offers. None means that it takes no claims at all."""
        if offers is None:
            self.offers.pop(node, None)
        else:
            self.offers[node] = offers
        before = self._shelved.get(node, set())
        after = self._shelved[node] = rooms(offers or [])
        for model, room in before - after:
            shelf = self.shelves[model]
            del shelf[room][node]
            if not shelf[room]:
                del shelf[room]
            if not shelf:
                del self.shelves[model]
        for model, room in after - before:
            self.shelves.setdefault(model, {}).setdefault(room, {})[node] = None


def rooms(offers: list[Offer]) -> set[tuple[Model, int]]:
    whole: dict[Model, int] = {}
    parts = set()
    for gpu, free in offers:
        if free == WHOLE:
            whole[gpu.model] = whole.get(gpu.model, 0) + WHOLE
        else:
            parts.add((gpu.model, free))
    return parts.union(whole.items())


def sizes(gpus: tuple[Gpu, ...]) -> list[tuple[Model, int]]:
    """How many GPUs of each model there are: what an idle, healthy node could give."""
    return list(Counter(gpu.model for gpu in gpus).items())
