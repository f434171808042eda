"""A survey is one reading of a node's cards: their identity, health, load and processes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gpuledger.agent.system.text import printable
from gpuledger.api.codes import GpuCode
from gpuledger.api.requests.reports import GpuReport
from gpuledger.core.model.fields import WHOLE

UNPRINTABLE = "\N{REPLACEMENT CHARACTER}"  # stands for such a character in a name

Maker = Literal["nvidia", "amd"]
ProcessKind = Literal["compute", "graphics", "both", "desktop"]


class GpuProcess(Struct, frozen=True):
    pid: int
    memory_mib: float | None = None
    utilisation: float | None = None
    kind: ProcessKind = "compute"
    command: str | None = None  # dropped once desktop.py has classed the process

    @property
    def computes(self) -> bool:
        return self.kind in ("compute", "both")


class Card(Struct, frozen=True):
    """A GPU, or a MIG slice of the GPU `parent`. None means unknown. Stored in the journal."""

    uuid: str
    index: int
    minor: int | None = None
    model: str | None = None
    memory_mib: int | None = None
    bus_id: str | None = None
    parent: str | None = None
    instance: tuple[int, int] | None = None  # a slice's GPU instance and compute instance
    mig: bool | None = False

    lost: bool = False
    ecc_errors: int | None = None  # uncorrectable, since the last reset
    errors: tuple[int, ...] = field(default=(), name="xids")  # hardware's, since the last survey

    utilisation: float | None = None
    memory_used_mib: float | None = None
    power_watts: float | None = None
    temperature_c: float | None = None
    processes: tuple[GpuProcess, ...] | None = None

    maker: Maker = "nvidia"
    card_milli: int = WHOLE  # the thousandths of its card that a slice or a partition is
    multiprocessors: int | None = None  # of a slice
    rocm_id: str | None = None
    ordinal: int | None = None  # its number in the vendor's runtime, where `index` may not say
    integrated: bool = False  # it is part of the CPU

    conditions: tuple[GpuCode, ...] = ()  # those of faults.py that it is in
    one_process: bool | None = False
    has_display: bool = False
    hides_processes: bool = False  # some that use it may be missing from `processes`
    driver_memory_mib: float | None = None  # the part of `memory_used_mib` that is never free

    @property
    def desktop_mib(self) -> float:
        """The most memory that a desktop plausibly takes of this card."""
        return max(2048, (self.memory_mib or 0) / 5)


class Survey(Struct, frozen=True):
    cards: tuple[Card, ...]
    simulated: bool = False
    driver: str | None = None
    links: dict[str, dict[str, str]] = {}
    unanswered: tuple[int, ...] = ()  # the indexes of cards that would not even give their UUID
    left_alone: tuple[Card, ...] = ()  # neither offered nor denied, but numbered by a runtime
    warnings: tuple[str, ...] = ()


class DriverAnswer(Struct, frozen=True, omit_defaults=True):
    """What one call to a driver, or one of its files, gave. For `doctor --report`."""

    call: str
    card: str | None = None
    answer: Any = None
    error: str | None = None


class Diagnosis(Struct, frozen=True):
    """The cards as they may be shown to a stranger. With no survey, the driver did not answer."""

    survey: Survey | None
    answers: tuple[DriverAnswer, ...]
    gpus: tuple[GpuReport, ...] = ()  # those of the survey that an agent manages


_NO_PID = 2**22  # above every PID that Linux gives out

_IDENTITY = (
    *("uuid", "index", "minor", "model", "memory_mib", "bus_id", "parent", "instance", "mig"),
    *("maker", "card_milli", "rocm_id", "ordinal", "one_process", "conditions", "integrated"),
)


def without_readings(survey: Survey) -> Survey:
    def bare(cards: tuple[Card, ...]) -> tuple[Card, ...]:
        return tuple(Card(**{name: getattr(card, name) for name in _IDENTITY}) for card in cards)

    return replace(survey, cards=bare(survey.cards), left_alone=bare(survey.left_alone))


def anonymous(survey: Survey, recent_errors: Mapping[str, int]) -> Survey:
    """Without PIDs or free text, and with the errors that still count, for a replay to see."""
    cards = (
        replace(
            card,
            errors=(recent_errors[card.uuid],) if card.uuid in recent_errors else card.errors,
            processes=card.processes
            and tuple(replace(p, pid=_NO_PID + n) for n, p in enumerate(card.processes)),
        )
        for card in survey.cards
    )
    left_alone = without_readings(survey).left_alone
    return replace(survey, cards=tuple(cards), left_alone=left_alone, warnings=())


def with_unusable_driver(survey: Survey) -> Survey:
    cards = (replace(card, conditions=("gpu_driver_unusable",)) for card in survey.cards)
    return replace(survey, cards=tuple(cards))


def made_by(survey: Survey, maker: Maker) -> Survey:
    return replace(survey, cards=tuple(card for card in survey.cards if card.maker == maker))


def same_memory(card: Card, cards: Sequence[Card]) -> list[Card]:
    """The card, and for a MIG slice the other compute instances of its GPU instance."""
    if not card.instance:
        return [card]
    place = card.parent, card.instance[0]
    return [each for each in cards if each.instance and (each.parent, each.instance[0]) == place]


def model_name(given: str | None) -> str | None:
    """A name from a device, which can hold any bytes, as text that the service accepts."""
    return printable((given or "").strip(), UNPRINTABLE)[:150].strip() or None


def completed(survey: Survey, earlier: Survey | None) -> Survey:
    """Fills in what a failing card no longer reports about itself from the earlier survey.

    A card that does not even give its UUID keeps its index and its slices, all marked as lost.
    """
    known = {card.uuid: card for card in earlier.cards} if earlier else {}
    cards = []
    for card in survey.cards:
        unknown = [name for name in _IDENTITY if getattr(card, name) is None]
        old = known.get(card.uuid, card)
        cards.append(replace(card, **{name: getattr(old, name) for name in unknown}))

    answered = {card.uuid for card in cards}
    missing = [card for card in known.values() if card.uuid not in answered]
    silent = {c.uuid for c in missing if not c.parent and c.index in survey.unanswered}
    failing = silent | {card.uuid for card in cards if card.lost}
    cards += [replace(card, lost=True) for card in missing if failing & {card.uuid, card.parent}]

    wholes = sorted((card for card in cards if not card.parent), key=lambda card: card.index)
    indexes = {card.uuid: card.index for card in wholes}
    slices = sorted(
        (c for c in cards if c.parent), key=lambda c: (indexes.get(c.parent or "", 0), c.index)
    )
    first = max([*indexes.values(), *survey.unanswered], default=-1) + 1
    return replace(
        survey,
        cards=(*wholes, *(replace(card, index=first + n) for n, card in enumerate(slices))),
        unanswered=tuple(index for index in survey.unanswered if index not in indexes.values()),
    )
