"""Device rules on cgroup v1: a line for each device, since v1 has no exceptions to a wildcard."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from gpuledger.agent.cgroups.files import subtree, write
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.system import kernel_files
from gpuledger.agent.system.device_nodes import DeviceNumber

_ALLOW_ALL = b"a *:* rwm\n"


def enforce(cgroup: Path, rules: Rules) -> None:
    if _denies_everything(cgroup):
        write(cgroup / "devices.allow", "a")
    write(cgroup / "devices.deny", *_lines(rules.denied()))
    _allow(cgroup, rules.allowed)


def lift(cgroup: Path, devices: Collection[DeviceNumber]) -> None:
    """Allows the devices in the whole subtree: v1 passes denials down, but not allowances."""
    for each in subtree(cgroup):
        with suppress(FileNotFoundError):
            if _allows_by_default(each):  # the rest have allow lists, which must not grow
                _allow(each, devices)


def drift(cgroup: Path, rules: Rules) -> str | None:
    """How the rules in force differ from `rules`, if they do.

    Denials cannot be read back. But a child cgroup may not allow what its parent denies, so this
    tries to allow each device in a temporary child.
    """
    if _denies_everything(cgroup):
        return "every device had been denied"
    child = f"{cgroup}/gpuledger-check"
    with suppress(FileExistsError):
        os.mkdir(child)
    allow = os.open(f"{child}/devices.allow", os.O_WRONLY)

    def is_allowed(device: DeviceNumber, access: str) -> bool:
        try:
            return bool(os.write(allow, f"c {device[0]}:{device[1]} {access}".encode()))
        except PermissionError:
            return False

    try:
        for device in sorted(rules.guarded - rules.allowed):
            if is_allowed(device, "r") or is_allowed(device, "w"):
                return f"device {device[0]}:{device[1]} was no longer denied"
        for device in sorted(rules.allowed):
            if not is_allowed(device, "rw"):
                return f"its own device {device[0]}:{device[1]} was denied"
        return None
    finally:
        os.close(allow)
        os.rmdir(child)


def _allow(cgroup: Path, devices: Iterable[DeviceNumber]) -> None:
    for line in _lines(devices):
        with suppress(PermissionError):  # a parent cgroup denies it, which is not ours to undo
            write(cgroup / "devices.allow", line)


def _allows_by_default(cgroup: Path) -> bool:
    return kernel_files.read(f"{cgroup}/devices.list") == _ALLOW_ALL


def _denies_everything(cgroup: Path) -> bool:
    """Only for a claim's cgroup: a fenced cgroup's owner is free to deny every device."""
    is_claim = cgroup.name.startswith("claim-")
    return is_claim and not _allows_by_default(cgroup) and _allows_by_default(cgroup.parent)


def _lines(devices: Iterable[DeviceNumber]) -> list[str]:
    """Leaves out `m`: mknod opens nothing, and a runtime fails unless it can allow every mknod."""
    return [f"c {major}:{minor} rw" for major, minor in devices]
