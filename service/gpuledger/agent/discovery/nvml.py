"""GPUs from NVIDIA's driver, through NVML."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml

from gpuledger.agent.discovery.cards import problem_of
from gpuledger.agent.errors import CannotStart, NoGpus
from gpuledger.core.requests import GpuReport, Inventory

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"

logger = logging.getLogger(__name__)


def inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
        try:
            gpus = tuple(filter(None, map(_gpu, range(pynvml.nvmlDeviceGetCount()))))
            driver = _reading(pynvml.nvmlSystemGetDriverVersion)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise _none_found(str(error)) from None
    if not gpus:
        raise _none_found("it lists no GPU")
    return Inventory(gpus, driver=driver)


def _gpu(index: int) -> GpuReport | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError as error:  # the count includes cards that cannot be looked up
        logger.warning("leaving out a GPU", extra={"index": index, "reason": error})
        return None
    errors: list[int] = []
    minor = _reading(pynvml.nvmlDeviceGetMinorNumber, handle, errors=errors)
    model = _reading(pynvml.nvmlDeviceGetName, handle, errors=errors)
    memory = _reading(pynvml.nvmlDeviceGetMemoryInfo, handle, errors=errors)
    mig_modes = _reading(pynvml.nvmlDeviceGetMigMode, handle, errors=errors)
    return GpuReport(
        uuid=uuid,
        index=index,
        minor=minor,
        model=model or None,
        memory_mib=memory.total // 2**20 if memory else None,
        device=None if minor is None else f"/dev/nvidia{minor}",
        problem=problem_of(
            minor,
            lost=pynvml.NVML_ERROR_GPU_IS_LOST in errors,
            mig=bool(mig_modes) and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
        ),
    )


def _reading(call: Callable[..., Any], *arguments: Any, errors: list[int] | None = None) -> Any:
    """None where the card or the driver cannot say."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if errors is not None:
            errors.append(error.value)
        return None


def _none_found(reason: str) -> CannotStart:
    way_out = "to try gpuledger without a GPU, give --simulate 8"
    if any(map(_is_nvidia_card, PCI_DEVICES.glob("*"))):
        return CannotStart(
            f"this machine has an NVIDIA card, but NVML cannot use it ({reason}); "
            f"check the driver with nvidia-smi, or, {way_out}"
        )
    return NoGpus(f"no NVIDIA GPU was found (NVML: {reason}); {way_out}")


def _is_nvidia_card(device: Path) -> bool:
    vendor, class_ = ((device / name).read_text() for name in ("vendor", "class"))
    return vendor.startswith(_NVIDIA_VENDOR) and class_.startswith(_DISPLAY_CLASS)
