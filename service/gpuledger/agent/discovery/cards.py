"""What every way of discovery shares: when a card cannot be handed out, and its device node."""

import os
import stat
from pathlib import Path

from msgspec.structs import replace

from gpuledger.agent.errors import CannotStart
from gpuledger.core.requests import GpuReport, Inventory

NVIDIA_MAJOR = 195
SIMULATED_MAJOR = 120  # Linux keeps it for local use, so no driver answers there
GPU_MINORS = range(254)  # 254 is nvidia-modeset and 255 is nvidiactl, which every task needs
SIMULATED_DEVICES = Path("/dev/gpuledger")


def problem_of(minor: int | None, *, lost: bool, mig: bool) -> str | None:
    if lost:
        return "the driver reports that the GPU is lost"
    if mig:
        return "MIG is on, so the card cannot be used whole"
    if minor is not None and minor not in GPU_MINORS:
        return f"minor number {minor} is not one that a GPU can have"
    return None


def with_device_nodes(inventory: Inventory) -> Inventory:
    """Give simulated GPUs nodes that open with ENXIO when allowed, and EPERM when denied."""
    return replace(inventory, gpus=tuple(map(_with_device_node, inventory.gpus)))


def _with_device_node(gpu: GpuReport) -> GpuReport:
    if not gpu.simulated or gpu.minor is None or gpu.minor not in GPU_MINORS:
        return gpu
    path = SIMULATED_DEVICES / f"nvidia{gpu.minor}"
    number = os.makedev(SIMULATED_MAJOR, gpu.minor)
    try:
        SIMULATED_DEVICES.mkdir(exist_ok=True)
        SIMULATED_DEVICES.chmod(0o755)
        try:
            os.mknod(path, stat.S_IFCHR, number)
        except FileExistsError:
            if path.lstat().st_rdev != number:
                raise CannotStart(f"{path} is not a simulated GPU; remove it") from None
        path.chmod(0o666)
    except OSError:
        return gpu  # it has no device then, and the enforcement's probe says so
    return replace(gpu, device=str(path))
