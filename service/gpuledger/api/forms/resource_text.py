"""Resources and attributes as they are written: Mesos's text and JSON, and our own REST form.

The REST form is an object whose keys and values are the two halves of the text form, with plain
numbers for amounts: `{"cpus": 8, "ports(web)": "[8000-8099]"}`.
"""

import re
from collections.abc import Iterable, Mapping
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct

from gpuledger.api.errors import Invalid
from gpuledger.core.model.fields import WHOLE, from_thousandths
from gpuledger.core.model.resources import ANYONE, Ranges, Resource, in_order, merged

Value = str | int | float
MAX_AMOUNT = 10**12

_NUMBER = re.compile(r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_KEY = re.compile(r"([^():;\[\]{}]+?)\s*(?:\(\s*([^():;\s][^():;]*?)\s*\))?")
_RANGE = re.compile(r"([0-9]{1,15})-([0-9]{1,15})")


def parse_resources(text: str) -> tuple[Resource, ...]:
    """Resources of size zero are kept, so that `cpus:0` can override what was detected."""
    pairs = _from_json(text, attributes=False) if _is_json(text) else _from_text(text)
    for key, value in pairs:
        if ":" in value:
            raise Invalid(f"resource {key}:{value} has more than one ':'; separate them with ';'")
    return _combined(_resource(key, value) for key, value in pairs)


def parse_attributes(text: str) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, value in _from_json(text, attributes=True) if _is_json(text) else _from_text(text):
        if value.startswith("{"):
            raise Invalid(f"attribute {name} is a set, and only resources can be")
        if name in found:
            raise Invalid(f"attribute {name} is given twice, and has one value; use two names")
        found[name] = _show_ranges(_ranges(name, value)) if value.startswith("[") else _plain(value)
    return found


def from_wire(wire: Mapping[str, Value]) -> tuple[Resource, ...]:
    return _from_pairs(tuple((key, str(value)) for key, value in wire.items()))


@lru_cache(maxsize=256)  # a request is read once to check it, and again to decide it
def _from_pairs(pairs: tuple[tuple[str, str], ...]) -> tuple[Resource, ...]:
    return _combined(_resource(key.strip(), value.strip()) for key, value in pairs)


def to_wire(resources: Iterable[Resource]) -> dict[str, Value]:
    return {r.name if r.role == ANYONE else f"{r.name}({r.role})": _value(r) for r in resources}


def to_text(wire: Mapping[str, Value]) -> str:
    return ";".join(f"{key}:{value}" for key, value in wire.items())


def whole_gpus(resource: Resource) -> int:
    if resource.milli is None:
        raise Invalid("gpus must be a whole number; to name certain GPUs, give --gpu-ids")
    if resource.milli % WHOLE:
        raise Invalid(f"gpus must be a whole number, not {_value(resource)}; a part is a share")
    return resource.milli // WHOLE


def matches(has: Value | None, wanted: Value) -> bool:
    """Whether an attribute has the wanted text or number, or ranges that hold that integer."""
    if has is None or has == wanted or str(has) == str(wanted):
        return has is not None
    if not re.fullmatch("[0-9]{1,15}", str(wanted)) or not str(has).startswith("["):
        return False
    return any(int(low) <= int(wanted) <= int(high) for low, high in _RANGE.findall(str(has)))


def _from_text(text: str) -> list[tuple[str, str]]:
    pairs = []
    for token in filter(str.strip, re.split("[;\n]", text)):
        key, _, value = map(str.strip, token.partition(":"))
        if not key or not value:
            raise Invalid(f"{token.strip()!r} must read NAME:VALUE, with ';' before the next")
        pairs.append((key, value))
    return pairs


def _resource(key: str, value: str) -> Resource:
    if not (found := _KEY.fullmatch(key)):
        raise Invalid(f"{key!r} must read NAME or NAME(ROLE); check its parentheses")
    name, role = found[1], found[2] or ANYONE
    if value.startswith("["):
        return Resource(name, role, ranges=_ranges(name, value))
    if value.startswith("{"):
        return Resource(name, role, items=_items(name, value))
    if not _NUMBER.fullmatch(value):
        hint = "an amount of 0 or more with no unit, ranges like [1-9], or a set like {a,b}"
        raise Invalid(f"resource {name} is {value!r}, but must be {hint}")
    amount = Decimal(value)
    if amount > MAX_AMOUNT:
        raise Invalid(f"resource {name} is out of range: {value}")
    milli = int((amount * WHOLE).to_integral_value(ROUND_HALF_UP))
    if amount and not milli:
        raise Invalid(f"resource {name} is {value}, too small to count: give 0, or 0.001 or more")
    return Resource(name, role, milli)


def _ranges(name: str, value: str) -> Ranges:
    ranges = []
    for part in _inside(name, value, "]"):
        found = _RANGE.fullmatch(part.replace(" ", ""))
        if not found or int(found[1]) > int(found[2]):
            raise Invalid(f"{name}: {part!r} must be two integers, the lower first, as in 1-9")
        ranges.append((int(found[1]), int(found[2])))
    return merged(ranges)


def _items(name: str, value: str) -> tuple[str, ...]:
    items = _inside(name, value, "}")
    if len(set(items)) != len(items):
        raise Invalid(f"{name} lists one item twice")
    return tuple(items)


def _inside(name: str, value: str, closing: str) -> list[str]:
    if not value.endswith(closing) or re.search(r"[\[\]{};]", value[1:-1]):
        raise Invalid(f"{name}: the brackets in {value!r} do not match")
    return [part for part in map(str.strip, value[1:-1].split(",")) if part]


def _combined(resources: Iterable[Resource]) -> tuple[Resource, ...]:
    kinds: dict[str, str] = {}
    sums: dict[tuple[str, str], Resource] = {}
    for resource in resources:
        if kinds.setdefault(resource.name, resource.kind) != resource.kind:
            both = f"{kinds[resource.name]} and {resource.kind}"
            raise Invalid(f"resource {resource.name} is given as both {both}")
        key = resource.name, resource.role
        sums[key] = sums[key].plus(resource) if key in sums else resource
    return in_order(sums.values())


def _plain(text: str) -> Value:
    """The text as a number, if that loses nothing: 12.10 and 007 stay text."""
    if re.fullmatch(r"(?:0|[1-9][0-9]{0,11})(?:\.[0-9]{0,2}[1-9])?", text):
        return from_thousandths(int(Decimal(text) * WHOLE))
    return text


def _value(resource: Resource) -> Value:
    if resource.milli is not None:
        return from_thousandths(resource.milli)
    if resource.ranges is not None:
        return _show_ranges(resource.ranges)
    return "{" + ",".join(resource.items or ()) + "}"


def _show_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    return "[" + ",".join(f"{low}-{high}" for low, high in ranges) + "]"


class _Scalar(Struct):
    value: Decimal


class _Text(Struct):
    value: str


class _Range(Struct):
    begin: int
    end: int


class _RangeList(Struct):
    range: list[_Range] = []


class _Set(Struct):
    item: list[str] = []


class _Reservation(Struct):
    role: str


class _Entry(Struct):
    name: str
    type: Literal["SCALAR", "RANGES", "SET", "TEXT"]
    role: str | None = None
    reservations: list[_Reservation] = []
    scalar: _Scalar | None = None
    ranges: _RangeList | None = None
    set: _Set | None = None
    text: _Text | None = None


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _from_json(text: str, *, attributes: bool) -> list[tuple[str, str]]:
    try:
        entries = msgspec.json.decode(text, type=list[_Entry])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"the JSON form is an array of objects with name and type: {error}") from None
    pairs = []
    for entry in entries:
        role = entry.reservations[-1].role if entry.reservations else entry.role
        key = f"{entry.name}({role})" if role and not attributes else entry.name
        pairs.append((key, _json_value(entry, attributes)))
    return pairs


def _json_value(entry: _Entry, attributes: bool) -> str:
    if entry.type == "SCALAR" and entry.scalar:
        value = str(entry.scalar.value)
        return value.rstrip("0").rstrip(".") if re.fullmatch(r"[0-9]+\.[0-9]+", value) else value
    if entry.type == "RANGES" and entry.ranges:
        return _show_ranges((each.begin, each.end) for each in entry.ranges.range)
    if entry.type == "SET" and entry.set and not any("," in item for item in entry.set.item):
        return "{" + ",".join(entry.set.item) + "}"
    if entry.type == "TEXT" and entry.text and entry.text.value and attributes:
        return entry.text.value
    raise Invalid(f"{entry.name} is of type {entry.type}, and has no usable `{entry.type.lower()}`")
