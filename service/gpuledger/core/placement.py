"""Best fit: which node and which GPUs. The policy reads the stock and never writes."""

import re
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

    def accepts(self, model: Model) -> bool:
        return not self.models or any(_is_called(model, name) for name in self.models)


class Placement(NamedTuple):
    node: str
    gpus: tuple[Gpu, ...]


def place(stock: Stock, demand: Demand) -> Placement | None:
    """The smallest room that holds the demand, all of one model, or None."""
    if not stock.offers or (demand.node and demand.node not in stock.offers):
        return None
    if demand.count == 0:
        return Placement(demand.node or next(iter(stock.offers)), ())

    if demand.node:
        on_offer = sorted(rooms(stock.offers[demand.node]), key=repr)
    else:
        on_offer = [(model, room) for model, shelf in stock.shelves.items() for room in shelf]
    needed = demand.count * demand.share_milli
    fitting = [(model, room) for model, room in on_offer if room >= needed]
    if demand.models:
        fitting = [(model, room) for model, room in fitting if demand.accepts(model)]
    if not fitting:
        return None

    model, room = min(fitting, key=lambda fit: fit[1])
    node = demand.node or next(iter(stock.shelves[model][room]))
    wanted_free = min(room, WHOLE)
    gpus = [gpu for gpu, free in stock.offers[node] if free == wanted_free and gpu.model == model]
    return Placement(node, tuple(gpus[: demand.count]))


@lru_cache(maxsize=4096)
def _is_called(model: Model, name: str) -> bool:
    """Whole words, in any case: "a100" is an "NVIDIA A100-SXM4-80GB", and "A10" is not."""
    wanted = _words(name)
    return model is not None and (
        model == name or (bool(wanted.strip()) and wanted in _words(model))
    )


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
