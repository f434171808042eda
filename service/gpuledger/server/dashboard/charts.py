"""What the charts share: colours for names, and axis ticks."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from math import floor, log10
from typing import NamedTuple
from zlib import crc32

from gpuledger.store.history.timeline import Window

COLOURS = 10  # c1 to c10 in charts.css; all other names share c0, grey
MAX_TICKS = 12
MAX_GRID_STEPS = 5

_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
_STEPS = (
    *(timedelta(minutes=n) for n in _MINUTES),
    *(timedelta(days=n) for n in (1, 2, 7, 14, 35)),
)


class Tick(NamedTuple):
    time: datetime
    label: str
    is_midnight: bool


def colours(weights: Counter[str]) -> dict[str, int]:
    """Colours for the heaviest names. A name keeps its colour across pages, unless two clash."""
    assigned: dict[str, int] = {}
    for name in sorted(name for name, _ in weights.most_common(COLOURS)):
        choices = ((crc32(name.encode()) + step) % COLOURS + 1 for step in range(COLOURS))
        assigned[name] = next(colour for colour in choices if colour not in assigned.values())
    return assigned


def round_step(highest: float) -> float:
    """The gap between gridlines: 1, 2 or 5 times a power of ten."""
    least = (highest or 1) / MAX_GRID_STEPS
    power = 10.0 ** floor(log10(least))
    return next(times * power for times in (1, 2, 5, 10) if times * power >= least)


def ticks(window: Window, zone: tzinfo) -> Iterator[Tick]:
    """Ticks at round times in the viewer's zone."""
    length = window.end - window.start
    step = next((step for step in _STEPS if length / step <= MAX_TICKS), _STEPS[-1])
    wall = window.start.astimezone(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    while (time := wall.astimezone(UTC)) < window.end:
        was_skipped = time.astimezone(zone).hour != wall.hour  # daylight saving skipped it
        if time > window.start and not was_skipped:
            is_midnight = (wall.hour, wall.minute) == (0, 0)
            yield Tick(time, f"{wall:%a %-d %b}" if is_midnight else f"{wall:%H:%M}", is_midnight)
        wall += step
