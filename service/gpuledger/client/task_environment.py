"""A task's environment, for the agent, containers, `reserve --lease` and the Python client."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.api.forms.resource_text import to_text
from gpuledger.api.views.claims import ClaimView, cuda_visible_devices

CLAIM_VARIABLE = "GPULEDGER_CLAIM"
AMD_COMPUTE_NODE = "/dev/kfd"  # all tasks share it; it reaches only the render nodes they may open

_GPU_SELECTORS = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_OTHER_SELECTORS = (  # of devices that a hook may add
    *("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "HABANA_VISIBLE_MODULES"),
    *("ASCEND_RT_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES", "TPU_VISIBLE_CHIPS"),
)
_CONTAINER_PREFIXES = ("", "APPTAINERENV_", "SINGULARITYENV_")  # these win inside a container

# For each variable: its original value under None, then its value for each open `exported` block.
_values: dict[str, dict[object, str | None]] = {}
_lock = threading.Lock()


class Seen(NamedTuple):
    """What only the node's agent knows of how a task sees the GPUs. The defaults suit a lease."""

    numbers: Mapping[str, int] = {}  # by UUID, as the task's runtime counts
    by_index: bool = False
    has_nvidia: bool = True
    has_amd: bool = False


_LEASE = Seen()


def gpu_variables(claim: ClaimView, seen: Seen = _LEASE) -> dict[str, str]:
    """The variables that select the claim's GPUs. A lease gets only these."""
    found = {"CUDA_VISIBLE_DEVICES": cuda_visible_devices(claim)}
    uuids = found["CUDA_VISIBLE_DEVICES"].split(",")
    if seen.by_index and all(uuid in seen.numbers for uuid in uuids):
        found["CUDA_VISIBLE_DEVICES"] = ",".join(str(seen.numbers[uuid]) for uuid in uuids)
        found["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # by default, CUDA counts the fastest first
    amd = [_rocm_name(gpu.uuid, gpu.rocm_id, seen) for gpu in claim.gpus if gpu.rocm_id]
    if amd or seen.has_amd:
        found["ROCR_VISIBLE_DEVICES"] = ",".join(amd)
    if amd:
        # HIP filters again, among those that are left. Without this it would use CUDA's variable.
        found["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(amd))))
        if not seen.has_nvidia:  # Ray refuses to start if the two differ
            found["CUDA_VISIBLE_DEVICES"] = found["HIP_VISIBLE_DEVICES"]
    return found


def misleading(claim: ClaimView) -> tuple[str, ...]:
    """The variables that a task must not inherit: they name devices as its caller saw them."""
    has_other_devices = any(gpu.uuid[:4] not in ("GPU-", "MIG-", "AMD-") for gpu in claim.gpus)
    names = (*_GPU_SELECTORS, *(_OTHER_SELECTORS if has_other_devices else ()))
    return tuple(prefix + name for prefix in _CONTAINER_PREFIXES for name in names)


def _rocm_name(uuid: str, rocm_id: str, seen: Seen) -> str:
    needs_number = seen.by_index or rocm_id.isdigit()
    return str(seen.numbers.get(uuid, rocm_id)) if needs_number else rocm_id


def variables(claim: ClaimView, seen: Seen) -> dict[str, str]:
    """The variables of a command that the agent starts in the claim."""
    return gpu_variables(claim, seen) | {
        CLAIM_VARIABLE: claim.id,
        "GPULEDGER_TASK": claim.task,
        "GPULEDGER_WORKER": claim.worker or "",
        "GPULEDGER_DEVICES": ",".join(device_nodes(claim)),
        "GPULEDGER_GRANTED": to_text(claim.resources),
    }


def container_variables(claim: ClaimView) -> dict[str, str]:
    """What a container gets as well. "void" overrides an image that asks for every GPU."""
    return {"NVIDIA_VISIBLE_DEVICES": real_nvidia_gpus(claim) or "void"}


def real_nvidia_gpus(claim: ClaimView) -> str:
    """The UUIDs that NVIDIA's container toolkit can find, with commas."""
    real = tuple(gpu for gpu in claim.gpus if not gpu.simulated)
    return cuda_visible_devices(replace(claim, gpus=real))


def device_nodes(claim: ClaimView) -> list[str]:
    nodes = (node for gpu in claim.gpus for node in (gpu.device, *gpu.other_devices) if node)
    has_real_amd = any(gpu.rocm_id and not gpu.simulated for gpu in claim.gpus)
    return [*dict.fromkeys(nodes), *([AMD_COMPUTE_NODE] if has_real_amd else [])]


@contextmanager
def exported(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or with None unset them, for a block.

    Threads' blocks can end in any order: the newest open one wins.
    """
    block = object()
    with _lock:
        for name, value in settings.items():
            _values.setdefault(name, {None: os.environ.get(name)})[block] = value
            _set(name, value)
    try:
        yield
    finally:
        with _lock:
            for name in settings:
                del _values[name][block]
                _set(name, next(reversed(_values[name].values())))
                if len(_values[name]) == 1:
                    del _values[name]


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
