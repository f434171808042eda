"""Best fit: which node and which GPUs. The policy reads the stock and never writes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from gpuledger.core.fields import WHOLE
from gpuledger.core.records import Gpu
from gpuledger.core.stock import Model, Stock, rooms


class Demand(Struct, frozen=True):
    count: int
    share_milli: int = WHOLE
    models: tuple[str, ...] = ()
    node: str | None = None
    project: str | None = None

    def accepts(self, model: Model) -> bool:
        return not self.models or any(_is_called(model, name) for name in self.models)

    def may_have(self, gpu: Gpu) -> bool:
        return gpu.project in (None, self.project)


class Placement(NamedTuple):
    node: str
    gpus: tuple[Gpu, ...]


def place(stock: Stock, demand: Demand, suits: Callable[[str], bool]) -> Placement | None:
    """The smallest room that holds the demand, all of one model, on a node that `suits`."""
    return next((found for found in _candidates(stock, demand) if suits(found.node)), None)


def _candidates(stock: Stock, demand: Demand) -> Iterator[Placement]:
    if demand.node and demand.node not in stock.offers:
        return
    if demand.count == 0:
        yield from (
            Placement(node, ()) for node in ([demand.node] if demand.node else stock.offers)
        )
        return

    needed = demand.count * demand.share_milli
    fitting: list[tuple[bool, int, str, Model]] = []
    for model, sizes in _rooms_by_model(stock, demand.node).items():
        if demand.accepts(model):
            # Whoever asks for a GPU means a whole card, if there is one, and not a MIG slice.
            name = model or ""
            is_slice = " MIG " in name
            fitting += [(is_slice, room, name, model) for room in sizes if room >= needed]

    for _, room, _, model in sorted(fitting):
        for node in [demand.node] if demand.node else stock.shelves[model][room]:
            gpus = [
                gpu
                for gpu, free in stock.offers[node]
                if free == min(room, WHOLE) and gpu.model == model and demand.may_have(gpu)
            ]
            if demand.project:
                gpus.sort(key=lambda gpu: gpu.project is None)  # its own first
            if len(gpus) >= demand.count:
                yield Placement(node, tuple(gpus[: demand.count]))


def _rooms_by_model(stock: Stock, node: str | None) -> Mapping[Model, Iterable[int]]:
    if node is None:
        return stock.shelves
    found: dict[Model, list[int]] = {}
    for model, room in rooms(stock.offers[node]):
        found.setdefault(model, []).append(room)
    return found


@lru_cache(maxsize=4096)
def _is_called(model: Model, name: str) -> bool:
    """Whole words, in any case: "a100" is an "NVIDIA A100-SXM4-80GB", and "A10" is not."""
    wanted = _words(name)
    return model is not None and (
        model == name or (bool(wanted.strip()) and wanted in _words(model))
    )


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
