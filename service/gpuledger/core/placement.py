"""Best fit: which node and which GPUs. The policy reads the stock and never writes."""

import re
from collections.abc import Callable, Iterator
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

    if demand.node:
        on_offer = sorted(rooms(stock.offers[demand.node]), key=repr)
    else:
        on_offer = [(model, room) for model, shelf in stock.shelves.items() for room in shelf]
    needed = demand.count * demand.share_milli
    fitting = [(model, room) for model, room in on_offer if room >= needed]
    if demand.models:
        fitting = [(model, room) for model, room in fitting if demand.accepts(model)]

    # Whoever asks for a GPU means a whole card, if there is one, and not a MIG slice.
    for model, room in sorted(fitting, key=lambda fit: (" MIG " in (fit[0] or ""), fit[1])):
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


@lru_cache(maxsize=4096)
def _is_called(model: Model, name: str) -> bool:
    """Whole words, in any case: "a100" is an "NVIDIA A100-SXM4-80GB", and "A10" is not."""
    wanted = _words(name)
    return model is not None and (
        model == name or (bool(wanted.strip()) and wanted in _words(model))
    )


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
