"""Lays out a timeline: a lane for each GPU, and a bar for each holding.

Left and width are in percent of the window, and top and height in lanes, so it fits any width.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.node import Gpu
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.server.dashboard import charts
from gpuledger.server.dashboard.page_call import PageCall
from gpuledger.store.history import gaps, timeline
from gpuledger.store.history.inventories import Inventories
from gpuledger.store.history.timeline import TimelineHolding, Window

MAX_HOLDINGS = 4000


class Box(NamedTuple):
    left: float
    width: float
    top: float
    height: float


class Bar(NamedTuple):
    """A claim's holdings on neighbouring GPUs are drawn as one block."""

    box: Box
    held: TimelineHolding
    start: datetime
    end: datetime | None
    unassigned: Box | None  # the stretch in which the claim was only reserved


class Shade(NamedTuple):
    box: Box
    kind: str  # withheld or unconfirmed
    reason: str
    label: str = "unconfirmed"  # written on the shade, if it is wide enough


@dataclass
class Band:
    """One node, with a lane for each GPU that it had then. None: held, but in no inventory."""

    name: str
    is_removed: bool
    lanes: dict[str, Gpu | None]
    bars: list[Bar] = field(default_factory=list)
    shades: list[Shade] = field(default_factory=list)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(gpu.model for gpu in self.lanes.values() if gpu and gpu.model))


@dataclass
class Chart:
    window: Window
    ticks: list[charts.Tick]
    bands: list[Band] = field(default_factory=list)
    colours: dict[str, int] = field(default_factory=dict)
    complete_from: datetime | None = None  # if there were too many holdings to draw them all

    def across(self, time: datetime) -> float:
        start, end = self.window
        return round(100 * min(1, max(0, (time - start) / (end - start))), 3)

    def box(self, start: datetime, end: datetime | None, top: float, height: float) -> Box:
        left = self.across(start)
        return Box(left, round(self.across(end or self.window.end) - left, 3), top, height)


async def chart(
    call: PageCall, window: Window, nodes: Inventories, gpu: str | None = None
) -> Chart:
    database = call.term.database
    layout = Chart(window, list(charts.ticks(window, call.zone)))
    found = await timeline.held(database, window, list(nodes), gpu, MAX_HOLDINGS)
    if len(found) == MAX_HOLDINGS:
        layout.complete_from = from_us(found[-1].reserved_us)
    outages = await timeline.outages(database, window, list(nodes))
    unconfirmed = await gaps.by_node(database, nodes, *window)

    by_node, weights = defaultdict[str, list[TimelineHolding]](list), Counter[str]()
    start_us, end_us = map(to_us, window)
    async for held in call.pace(reversed(found)):
        by_node[held.node].append(held)
        lasted = min(held.released_us or end_us, end_us) - max(held.reserved_us, start_us)
        weights[held.owner] += lasted * held.share_milli
    layout.colours = charts.colours(weights)

    for name, gpus in nodes.items():
        lanes: dict[str, Gpu | None] = {
            each.uuid: each for each in gpus if gpu in (None, each.uuid)
        }
        lanes |= {held.gpu: None for held in by_node[name] if held.gpu not in lanes}
        band = Band(name, name not in call.state.nodes, lanes)
        lane_of = {uuid: n for n, uuid in enumerate(lanes)}
        band.bars = [bar async for bar in call.pace(_bars(layout, by_node[name], lane_of))]
        for outage in outages:
            if outage.node == name and outage.gpu in (None, *lanes):
                top, height = (lane_of[outage.gpu], 1) if outage.gpu else (0, len(lanes))
                box = layout.box(outage.start, outage.end, top, height)
                band.shades.append(Shade(box, "withheld", outage.reason, label=outage.kind))
        for gap in gaps.during(unconfirmed[name], *window):
            box = layout.box(gap.start, gap.end, 0, len(lanes))
            band.shades.append(Shade(box, "unconfirmed", gap.reason))
        for bar in band.bars:
            if (seen_us := bar.held.last_seen_us) and seen_us < end_us:
                box = layout.box(from_us(seen_us), bar.end, bar.box.top, bar.box.height)
                band.shades.append(Shade(box, "unconfirmed", "nobody saw the task end"))
        if lanes:
            layout.bands.append(band)
    return layout


def _bars(layout: Chart, holdings: list[TimelineHolding], lane_of: dict[str, int]) -> Iterator[Bar]:
    """`holdings` are oldest first."""
    by_claim = defaultdict[str, list[TimelineHolding]](list)
    for held in holdings:
        by_claim[held.claim].append(held)
    sharers = defaultdict[str, list[tuple[int, TimelineHolding]]](list)
    for held, *others in by_claim.values():
        start = from_us(held.reserved_us)
        end = from_us(held.released_us) if held.released_us else None
        assigned = from_us(held.assigned_us) if held.assigned_us else end
        offset = _share_offset(sharers[held.gpu], held) if held.share_milli < WHOLE else 0
        for first, count in _runs(sorted(lane_of[each.gpu] for each in (held, *others))):
            down = first + offset / WHOLE, count * held.share_milli / WHOLE
            waiting = layout.box(start, assigned, *down)
            is_visible = waiting.width >= 0.1
            yield Bar(
                layout.box(start, end, *down), held, start, end, waiting if is_visible else None
            )


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """The first and the length of each run of consecutive numbers."""
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield members[0], len(members)


def _share_offset(sharers: list[tuple[int, TimelineHolding]], new: TimelineHolding) -> int:
    """A share's offset down its lane, in thousandths: the first gap that is large enough."""
    sharers[:] = [s for s in sharers if not s[1].released_us or s[1].released_us > new.reserved_us]
    offset = 0
    for top, other in sorted(sharers, key=lambda sharer: sharer[0]):
        if top - offset >= new.share_milli:
            break
        offset = max(offset, top + other.share_milli)
    offset = min(offset, WHOLE - new.share_milli)  # the room may be in pieces; then bars overlap
    sharers.append((offset, new))
    return offset
