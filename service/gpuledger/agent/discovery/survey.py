"""One look at a node's cards: what they are, how they are, and what runs on them."""

from typing import Protocol

from msgspec import Struct


class GpuProcess(Struct, frozen=True):
    """A compute process. Those that only draw, such as Xorg, are not listed."""

    pid: int
    memory_mib: float | None = None
    utilisation: float | None = None


class Card(Struct, frozen=True):
    """A GPU, or a MIG slice of the `parent`. None is unknown."""

    uuid: str
    index: int
    minor: int | None = None
    model: str | None = None
    memory_mib: int | None = None
    bus_id: str | None = None
    parent: str | None = None
    instance: tuple[int, int] | None = None  # a slice's GPU instance and compute instance
    mig: bool = False

    lost: bool = False
    ecc_errors: int | None = None  # uncorrectable, since the last reset
    xids: tuple[int, ...] = ()  # since the last survey

    utilisation: float | None = None
    memory_used_mib: float | None = None
    power_watts: float | None = None
    temperature_c: float | None = None
    processes: tuple[GpuProcess, ...] | None = None


class Survey(Struct, frozen=True):
    cards: tuple[Card, ...]
    simulated: bool = False
    driver: str | None = None
    links: dict[str, dict[str, str]] = {}
    unanswered: tuple[int, ...] = ()  # the indexes of cards that would not even give their UUID


class Source(Protocol):
    async def survey(self) -> Survey:
        """Raises DiscoveryFailed."""

    async def close(self) -> None: ...
