"""GPUs from saved `nvidia-smi -q -x` output. They count as simulated: the cards are elsewhere."""

import asyncio
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape, unescape

from gpuledger.agent.errors import DiscoveryFailed
from gpuledger.agent.system.text import printable
from gpuledger.agent.vendors.nvidia.cards import interpreted
from gpuledger.agent.vendors.simulated import SimulatedCards
from gpuledger.agent.vendors.survey import UNPRINTABLE, Card, GpuProcess, ProcessKind, Survey
from gpuledger.api.codes import GpuCode

MAX_BYTES = 32 * 2**20  # a real dump takes about 60 KiB for each GPU

_NAME = re.compile(rb"<(process_name|\w{0,20}product_name)>(.{0,8192}?)</\1>", re.S)
_LOST, _RESET, _ERROR = "gpu is lost", "gpu requires reset", "unknown error"
_UNKNOWN = {"", "n/a", "not supported", "insufficient permissions", _LOST, _RESET, _ERROR}
_KINDS: dict[str | None, ProcessKind] = {"G": "graphics", "C+G": "both"}
_SAYS_YES: dict[str, GpuCode] = {
    "gpu_reset_status/reset_required": "gpu_needs_reset",
    "gpu_reset_status/drain_and_reset_recommended": "gpu_needs_reset",
    "remapped_rows/remapped_row_pending": "gpu_remap_pending",
    "remapped_rows/remapped_row_failure": "gpu_remap_failed",
    "retired_pages/pending_retirement": "gpu_pages_pending",
    "retired_pages/pending_blacklist": "gpu_pages_pending",
}
_RECOVERY: dict[str, GpuCode] = {  # by a word of the action
    "reboot": "gpu_needs_reboot",
    "reset": "gpu_needs_reset",
    "drain": "gpu_needs_reset",
    "imex": "gpu_fabric_not_ready",
}
_POWER = (  # each driver generation has its own name for it
    "gpu_power_readings/instant_power_draw",
    "gpu_power_readings/power_draw",
    "gpu_power_readings/average_power_draw",
    "power_readings/power_draw",
)


class SmiDump(SimulatedCards):
    """Reads the file again whenever it changes, so that editing the file can simulate a fault."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: tuple[object, Survey] | None = None

    async def survey(self) -> Survey:
        try:
            stat = self._path.stat()
            version = stat.st_ino, stat.st_ctime_ns, stat.st_size
            if self._last is None or self._last[0] != version:
                self._last = version, await asyncio.to_thread(self._read)
        except OSError as error:
            raise DiscoveryFailed(f"cannot read {self._path}: {error.strerror}") from None
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            problem = f"{self._path} is not usable as `nvidia-smi -q -x` output: {error}"
            raise DiscoveryFailed(problem) from None
        return self._last[1]

    def _read(self) -> Survey:
        with self._path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
        # XML allows no blank line before its declaration.
        root = ElementTree.fromstring(_NAME.sub(_mended, content.lstrip()))
        if root.tag != "nvidia_smi_log":
            raise ValueError(f"it holds <{root.tag}>, not <nvidia_smi_log>")
        gpus = root.findall("gpu")
        silent = tuple(n for n, gpu in enumerate(gpus) if _is_lost(gpu) and not _text(gpu, "uuid"))
        cards = [_card(index, gpu) for index, gpu in enumerate(gpus) if index not in silent]
        for card in list(cards):
            for slice_ in gpus[card.index].findall("mig_devices/mig_device"):
                cards.append(_slice(len(cards) + len(silent), slice_, card, gpus[card.index]))
        driver = _text(root, "driver_version")
        return interpreted(Survey(tuple(cards), True, driver, unanswered=silent))


def _mended(name: re.Match[bytes]) -> bytes:
    """nvidia-smi copies the names of processes and cards into its XML, whatever their bytes."""
    text = printable(unescape(" ".join(name[2].decode(errors="replace").split())), UNPRINTABLE)
    return b"<%b>%b</%b>" % (name[1], escape(text).encode(), name[1])


def _card(index: int, gpu: Element) -> Card:
    uuid = _text(gpu, "uuid")
    if uuid is None:
        raise ValueError(f"GPU {index} has no UUID, and the ledger knows a card by nothing else")
    powers = (_reading(gpu, path, "W") for path in _POWER)
    return Card(
        uuid=uuid,
        index=index,
        minor=_integer(gpu, "minor_number"),
        model=_text(gpu, "product_name"),
        memory_mib=_integer(gpu, "fb_memory_usage/total", "MiB"),
        mig=_word(gpu, "mig_mode/current_mig") == "enabled",
        lost=_is_lost(gpu),
        conditions=tuple(sorted(set(_conditions(gpu)))),
        one_process="exclusive" in _word(gpu, "compute_mode"),
        has_display=_word(gpu, "display_active") == "enabled",
        ecc_errors=_ecc_errors(gpu),
        utilisation=_reading(gpu, "utilization/gpu_util", "%"),
        memory_used_mib=_reading(gpu, "fb_memory_usage/used", "MiB"),
        power_watts=next((watts for watts in powers if watts is not None), None),
        temperature_c=_reading(gpu, "temperature/gpu_temp", "C"),
        processes=_processes(gpu, None),
    )


def _is_lost(gpu: Element) -> bool:
    """One reading can fail on a sound card. Its memory does not, and nor do two at once."""

    def fails(*paths: str) -> bool:
        return any(_ERROR in gpu.findtext(path, "").lower() for path in paths)

    readings = fails("utilization/gpu_util"), fails("temperature/gpu_temp"), fails(*_POWER)
    is_failing = fails("uuid", "fb_memory_usage/total", "fb_memory_usage/used") or sum(readings) > 1
    return is_failing or _answers(gpu, _LOST)


def _conditions(gpu: Element) -> Iterator[GpuCode]:
    yield from (code for path, code in _SAYS_YES.items() if _word(gpu, path) in ("yes", "1"))
    yield from (
        code for word, code in _RECOVERY.items() if word in _word(gpu, "gpu_recovery_action")
    )
    if _answers(gpu, _RESET):
        yield "gpu_needs_reset"
    if _word(gpu, "compute_mode") == "prohibited":
        yield "gpu_compute_prohibited"
    state, status = _word(gpu, "fabric/state"), gpu.findtext("fabric/status", "").strip().lower()
    has_failed = state == "completed" and status not in ("", "n/a", "not supported", "success")
    if has_failed or state in ("not started", "in progress"):
        yield "gpu_fabric_not_ready"


def _answers(gpu: Element, words: str) -> bool:
    """Whether the driver gave these words for any reading. A process can have any name."""
    return any(words in (e.text or "").lower() for e in gpu.iter() if e.tag != "process_name")


def _slice(index: int, slice_: Element, card: Card, gpu: Element) -> Card:
    gpu_instance, compute_instance = instance = _instance(slice_) or (0, 0)
    return Card(
        uuid=f"MIG-{card.uuid}/{gpu_instance}/{compute_instance}",  # a dump has no slice UUIDs
        index=index,
        minor=card.minor,
        memory_mib=_integer(slice_, "fb_memory_usage/total", "MiB"),
        multiprocessors=_integer(slice_, "device_attributes/shared/multiprocessor_count"),
        parent=card.uuid,
        instance=instance,
        memory_used_mib=_reading(slice_, "fb_memory_usage/used", "MiB"),
        processes=_processes(gpu, instance),
    )


def _processes(gpu: Element, instance: tuple[int, int] | None) -> tuple[GpuProcess, ...]:
    return tuple(
        GpuProcess(
            pid,
            _reading(process, "used_memory", "MiB"),
            kind=_KINDS.get(_text(process, "type"), "compute"),
            command=_text(process, "process_name"),
        )
        for process in gpu.findall("processes/process_info")
        if _instance(process) == instance
        if (pid := _integer(process, "pid")) is not None
    )


def _instance(element: Element) -> tuple[int, int] | None:
    gpu, compute = (_integer(element, f"{kind}_instance_id") for kind in ("gpu", "compute"))
    return None if gpu is None or compute is None else (gpu, compute)


def _ecc_errors(gpu: Element) -> int | None:
    tags = [
        each.tag for each in gpu.findall("ecc_errors/volatile/*") if "uncorrectable" in each.tag
    ]
    counts = [_reading(gpu, f"ecc_errors/volatile/{tag}") for tag in (*tags, "double_bit/total")]
    known = [int(count) for count in counts if count is not None]
    return sum(known) if known else None


def _text(element: Element, path: str) -> str | None:
    text = " ".join(element.findtext(path, "").split())
    return None if text.strip("[]").lower() in _UNKNOWN else text


def _word(element: Element, path: str) -> str:
    return (_text(element, path) or "").lower()


def _reading(element: Element, path: str, unit: str = "") -> float | None:
    """None for any text but a number: nvidia-smi has many words for a failed reading."""
    found = re.fullmatch(rf"([0-9]{{1,12}}(?:\.[0-9]+)?) ?{unit}", _text(element, path) or "")
    return float(found[1]) if found else None


def _integer(element: Element, path: str, unit: str = "") -> int | None:
    text = _text(element, path)
    if text is None or text.startswith("["):
        return None
    if found := re.fullmatch(f"([0-9]{{1,9}}) ?{unit}", text):
        return int(found[1])
    raise ValueError(f"<{path}> reads {text!r}, which is not a number {unit}".rstrip())
