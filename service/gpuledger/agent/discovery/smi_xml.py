"""GPUs from saved `nvidia-smi -q -x` output. They count as simulated: the cards are elsewhere."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from gpuledger.agent.discovery.cards import problem_of
from gpuledger.agent.errors import CannotStart
from gpuledger.core.fields import explain
from gpuledger.core.requests import Inventory

MAX_BYTES = 32 * 2**20  # a real dump takes about 60 KiB for each GPU

_LOST = "gpu is lost"
_UNKNOWN = {"", "n/a", "not supported", "unknown error", "insufficient permissions", _LOST}


def inventory(path: Path) -> Inventory:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
        return _parse(content)
    except OSError as error:
        raise CannotStart(f"cannot read {path}: {error.strerror}") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        reason = explain(error)
        raise CannotStart(f"{path} is not usable as `nvidia-smi -q -x` output: {reason}") from None


def _parse(content: bytes) -> Inventory:
    root = ElementTree.fromstring(content.lstrip())  # XML allows no blank line before its start
    if root.tag != "nvidia_smi_log":
        raise ValueError(f"it holds <{root.tag}>, not <nvidia_smi_log>")
    gpus = [_gpu(index, element) for index, element in enumerate(root.findall("gpu"))]
    return msgspec.convert({"gpus": gpus, "driver": _text(root, "driver_version")}, Inventory)


def _gpu(index: int, element: ElementTree.Element) -> dict[str, Any]:
    uuid = _text(element, "uuid")
    if uuid is None:
        raise ValueError(f"GPU {index} has no UUID, and the ledger knows a card by nothing else")
    minor = _number(element, "minor_number", "")
    lost = any(_LOST in text.lower() for text in element.itertext())
    mig = (_text(element, "mig_mode/current_mig") or "").lower() == "enabled"
    return {
        "uuid": uuid,
        "minor": minor,
        "model": _text(element, "product_name"),
        "memory_mib": _number(element, "fb_memory_usage/total", "MiB"),
        "simulated": True,
        "problem": problem_of(minor, lost=lost, mig=mig),
    }


def _text(element: ElementTree.Element, path: str) -> str | None:
    text = " ".join(element.findtext(path, "").split())
    return None if text.strip("[]").lower() in _UNKNOWN else text


def _number(element: ElementTree.Element, path: str, unit: str) -> int | None:
    text = _text(element, path)
    if text is None:
        return None
    if found := re.fullmatch(f"([0-9]{{1,9}}) ?{unit}", text):
        return int(found[1])
    raise ValueError(f"<{path}> reads {text!r}, which is not a number {unit}".rstrip())
