"""Reads what it can of an agent's report that is not valid as a whole.

Refusing the report would take the node out of the fleet. So a bad field is mended or left out, a
GPU that is in doubt is withheld, and the node shows each fault as a warning.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, ValidationError
from msgspec.structs import asdict, replace

from gpuledger.api.requests.body import Values
from gpuledger.api.requests.reports import (
    MAX_OBSERVED_JOBS,
    MAX_REVOKED,
    MAX_RUNNING,
    MAX_WARNINGS,
    GpuReport,
    HeartbeatReport,
    Inventory,
    ObservedJob,
    ObservedJobs,
    Outside,
    Poll,
    Report,
    RunningClaim,
    UnreadableClaim,
)
from gpuledger.core.model.fields import MAX_GPUS_PER_NODE, ClaimId, Hash, Uuid, explain
from gpuledger.core.model.readings import ClaimReading, Reading

S = TypeVar("S", bound=Struct)


class SalvagedReport(Report, frozen=True):
    unreadable: tuple[UnreadableClaim, ...] = ()


class SalvagedJobs(ObservedJobs, frozen=True):
    unreadable: tuple[UnreadableClaim, ...] = ()


def report(body: dict[str, Any]) -> SalvagedReport:
    """Raises ValidationError only if the fault is in the report's own fields, not in a line."""
    faults: list[str] = []
    parts: dict[str, Any] = {
        "inventory": {"gpus": []},
        "claims": [],
        "outside": None,
        "seen": None,
        "fences": None,
        "revoked": [],
    }
    frame = msgspec.convert(body | parts, Report)
    inventory = _inventory(msgspec.convert(body.get("inventory"), dict[str, Any]), faults)
    claims, unreadable = _tasks(body.get("claims", []), RunningClaim, MAX_RUNNING, faults)
    optional = {name: value for name, value in body.items() if name in ("seen", "fences")}
    optional["outside"] = _with_unknown_users(body.get("outside"))
    hashes = _lines(body.get("revoked", []), MAX_REVOKED)
    optional["revoked"] = [each for each in hashes if _valid(each, Hash)]
    kept = _valid_fields(optional, Report, "the report", faults)
    warnings = (*map(_printable, faults), *inventory.warnings)[:MAX_WARNINGS]
    mended = {"inventory": replace(inventory, warnings=warnings), "claims": claims, **kept}
    return SalvagedReport(**asdict(frame) | mended, unreadable=unreadable)


def heartbeat(body: dict[str, Any]) -> HeartbeatReport:
    return msgspec.convert(_with_valid_readings(body), HeartbeatReport)


def poll(body: dict[str, Any]) -> Poll:
    return msgspec.convert(_with_valid_readings(body), Poll)


def _with_valid_readings(body: dict[str, Any]) -> dict[str, Any]:
    """Drop the readings that are not valid, which then count as unknown."""
    mended = body | {"outside": _with_unknown_users(body.get("outside"))}
    for name, type_ in (("gpus", Reading), ("claims", ClaimReading)):
        lines = _lines(body.get(name, []), MAX_RUNNING)
        mended[name] = [line for line in lines if _valid(line, type_)]
    return mended


def jobs(body: dict[str, Any]) -> SalvagedJobs:
    frame = msgspec.convert(body | {"jobs": []}, ObservedJobs)
    good, unreadable = _tasks(body.get("jobs"), ObservedJob, MAX_OBSERVED_JOBS, [])
    return SalvagedJobs(good, frame.silences, unreadable)


def _tasks(
    lines: object, type_: type[S], most: int, faults: list[str]
) -> tuple[tuple[S, ...], tuple[UnreadableClaim, ...]]:
    good: dict[str, S] = {}
    bad: dict[str, UnreadableClaim] = {}
    for line in _lines(lines, most):
        given = line if isinstance(line, dict) else {}
        id_ = _valid(given.get("id"), ClaimId) or _made_up_id(line)
        try:
            fields = _valid_fields(given, type_, f"claim {id_}", faults)
            task = msgspec.convert(fields, type_)
            if good.setdefault(id_, task) != task:
                raise ValidationError(f"claim {id_} is listed twice")
        except ValidationError as error:
            gpus = _valid(given.get("gpus"), tuple[Uuid, ...])
            id_ = _made_up_id(line) if id_ in good or id_ in bad else id_
            bad[id_] = UnreadableClaim(id_, gpus, _printable(explain(error), 200))
    return tuple(good.values()), tuple(line for id_, line in bad.items() if id_ not in good)


def _inventory(given: dict[str, Any], faults: list[str]) -> Inventory:
    gpus = tuple(_without_repeats(_gpus(given.get("gpus"), faults)))
    rest = {name: value for name, value in given.items() if name != "gpus"}
    fields = _valid_fields(rest, Inventory, "the inventory", faults)
    resources: Values = {}
    for name, value in fields.pop("resources", {}).items():
        try:
            resources = Inventory((), resources | {name: value}).resources
        except ValueError as error:
            faults.append(f"one of the `resources` is left out: {error}")
    return Inventory(gpus, resources, **fields)


def _gpus(lines: object, faults: list[str]) -> Iterator[GpuReport]:
    for place, line in enumerate(_lines(lines, MAX_GPUS_PER_NODE)):
        its_faults: list[str] = []
        given = line if isinstance(line, dict) else {}
        fields = _valid_fields(given, GpuReport, f"GPU {place}", its_faults)
        if "uuid" not in fields:
            faults.append(f"GPU {place} is left out: it has no valid UUID")
            continue
        if fields.get("index") is None:
            fields["index"] = place
        if its_faults:
            fields["problem"] = fields.get("problem") or _printable(its_faults[0])
        yield GpuReport(**fields)


def _without_repeats(gpus: Iterator[GpuReport]) -> list[GpuReport]:
    """Two GPUs with one UUID, index or device are both in doubt."""
    kept: list[GpuReport] = []
    for gpu in gpus:
        for place, other in enumerate(kept):
            try:
                Inventory((other, gpu))
            except ValueError as error:
                kept[place] = replace(other, problem=str(error))
                unused = min(set(range(len(kept) + 1)) - {each.index for each in kept})
                gpu = replace(gpu, problem=str(error), minor=None, device=None, index=unused)
        if all(other.uuid != gpu.uuid for other in kept):
            kept.append(gpu)
    return kept


def _with_unknown_users(outside: object) -> object:
    """A user whose name is not valid becomes an unknown user, so the GPU still counts as in use."""
    if not isinstance(outside, dict):
        return outside
    return {
        uuid: users if _valid({uuid: users}, Outside) else [None]
        for uuid, users in outside.items()
        if _valid(uuid, Uuid)
    }


def _valid_fields(
    given: dict[str, Any], type_: type[Struct], subject: str, faults: list[str]
) -> dict[str, Any]:
    types = {field.name: field.type for field in msgspec.structs.fields(type_)}
    kept = {}
    for name, value in given.items():
        if name not in types:
            faults.append(f"{subject} has an unknown field `{name}`")
            continue
        try:
            kept[name] = msgspec.convert(value, types[name])
        except ValidationError as error:
            faults.append(f"{subject} has a bad `{name}`: {explain(error)}")
            if isinstance(value, str) and (text := _valid(_printable(value, 200), types[name])):
                kept[name] = text
    return kept


def _lines(lines: object, most: int) -> list[Any]:
    found = msgspec.convert(lines, list[Any])
    if len(found) > most:
        raise ValidationError(f"{len(found)} lines are over the limit of {most}")
    return found


def _valid(value: object, type_: Any) -> Any:
    """The converted value, or None if it is not valid."""
    try:
        return msgspec.convert(value, type_)
    except ValidationError:
        return None


def _made_up_id(line: object) -> str:
    """An id for a line that has none. It is stable, so the hold stands until the line is gone."""
    return sha256(msgspec.json.encode(line)).hexdigest()[:16]


def _printable(text: str, longest: int = 1000) -> str:
    return "".join(char if char.isprintable() else "?" for char in text[:longest])
