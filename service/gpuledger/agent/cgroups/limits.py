"""Limits a task to the CPUs and memory that it claimed, where the host has the controller."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.files import write
from gpuledger.api.forms.resource_text import from_wire
from gpuledger.api.views.claims import ClaimView
from gpuledger.core.model.fields import WHOLE, Limited
from gpuledger.core.model.resources import Resource, amount_of

PERIOD_US = 100_000
LEAST_QUOTA_US = 1000

logger = logging.getLogger(__name__)


def apply(cgroup: Cgroup, resources: Collection[Resource]) -> tuple[Limited, ...]:
    """Returns the limits that are really in force."""
    in_force: list[Limited] = []
    for name, limit in _LIMITERS.items():
        if milli := amount_of(resources, name):
            try:
                limit(cgroup, milli)
                in_force.append(name)
            except OSError as error:
                logger.warning("a limit is not enforced", extra={"limit": name, "reason": error})
    return tuple(in_force)


def resource_names(claim: ClaimView) -> set[str]:
    """For `Cgroup.child`, which joins v1's cpu and memory hierarchies only where it has to."""
    return {resource.name for resource in from_wire(claim.resources)}


def as_properties(resources: Collection[Resource]) -> list[str]:
    """The limits as unit properties, since systemd rewrites a unit's cgroup files on a reload."""
    cpus, mem = (amount_of(resources, name) for name in ("cpus", "mem"))
    properties = [f"CPUQuota={max(1, round(cpus * 100 / WHOLE))}%"] if cpus else []
    return properties + ([f"MemoryMax={mem * 2**20 // WHOLE}", "MemorySwapMax=0"] if mem else [])


def _limit_cpus(cgroup: Cgroup, milli: int) -> None:
    quota = max(LEAST_QUOTA_US, milli * PERIOD_US // WHOLE)
    if cgroup.cpu:
        write(Path(cgroup.cpu, "cpu.cfs_period_us"), str(PERIOD_US))
        write(Path(cgroup.cpu, "cpu.cfs_quota_us"), str(quota))
    else:
        write(_with_controller(cgroup, "cpu") / "cpu.max", f"{quota} {PERIOD_US}")


def _limit_memory(cgroup: Cgroup, milli: int) -> None:
    size = str(milli * 2**20 // WHOLE)
    if cgroup.memory:
        write(Path(cgroup.memory, "memory.limit_in_bytes"), size)
        swap = Path(cgroup.memory, "memory.memsw.limit_in_bytes"), size
    else:
        directory = _with_controller(cgroup, "memory")
        write(directory / "memory.max", size)
        swap = directory / "memory.swap.max", "0"
    with suppress(FileNotFoundError):  # the kernel does not account for swap
        write(*swap)


def _with_controller(cgroup: Cgroup, controller: str) -> Path:
    """On v2, a controller has to be enabled in every ancestor of the cgroup."""
    if not cgroup.v2:
        raise OSError(f"there is no {controller} controller")
    for parent in reversed(Path(cgroup.v2).parents):
        control = parent / "cgroup.subtree_control"
        if control.exists() and controller not in control.read_text().split():
            write(control, f"+{controller}")
    return Path(cgroup.v2)


_LIMITERS: dict[Limited, Callable[[Cgroup, int], None]] = {
    "cpus": _limit_cpus,
    "mem": _limit_memory,
}
