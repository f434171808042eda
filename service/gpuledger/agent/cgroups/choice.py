"""Choosing how to enforce. Nothing is claimed until the kernel has been seen to deny an open."""

import errno
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.rules import rules_for
from gpuledger.agent.discovery.cards import GPU_MINORS
from gpuledger.agent.errors import CannotEnforce
from gpuledger.agent.processes import Process
from gpuledger.core.requests import Inventory

_PROBE = """
import os, sys
sys.stdin.read()
for path in sys.argv[1:]:
    try:
        os.close(os.open(path, os.O_RDONLY))
        print(0)
    except OSError as error:
        print(error.errno)
"""


def choose(wanted: str, name: str, inventory: Inventory) -> Cgroup:
    """Our root cgroup, for `wanted` of auto, v1, v2 or none."""
    v1, v2 = (mount and f"{mount}/{name}" for mount in mounts())
    if wanted == "none":
        tracking = Cgroup("none", None, v2) if v2 else Cgroup("none", v1)
        return Cgroup("none") if os.geteuid() or _why_not(tracking, inventory) else tracking
    if os.geteuid():
        raise CannotEnforce("device cgroups need root")

    options = {"v2": v2 and Cgroup("cgroup-v2", None, v2), "v1": v1 and Cgroup("cgroup-v1", v1, v2)}
    reasons = []
    for version, root in options.items():
        if wanted in ("auto", version):
            reason = _why_not(root, inventory) if root else "it is not mounted"
            if root and not reason:
                return root
            reasons.append(f"cgroup {version}: {reason}")
    raise CannotEnforce("; ".join(reasons))


def mounts() -> tuple[str | None, str | None]:
    """Where v1's devices controller and v2 are mounted."""
    v1 = v2 = None
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, path, kind, options, *_ = line.split(" ")
        if kind == "cgroup" and "devices" in options.split(","):
            v1 = v1 or path
        elif kind == "cgroup2":
            v2 = v2 or path
    return v1, v2


def tidy(root: Cgroup) -> None:
    """Remove our root if no task is left in it."""
    for directory in root.directories:
        for probe in directory.glob("probe-*"):  # of agents that were killed as they started
            if not Path("/proc", probe.name.removeprefix("probe-")).exists():
                with suppress(OSError):
                    probe.rmdir()
        with suppress(OSError):
            directory.rmdir()


def _why_not(root: Cgroup, inventory: Inventory) -> str | None:
    gpus = [gpu for gpu in inventory.gpus if gpu.minor in GPU_MINORS and not gpu.problem]
    if root.enforcement == "none":
        gpus = []
    if not all(gpu.device for gpu in gpus):
        return "the simulated GPUs' device nodes could not be made"
    devices = [gpu.device for gpu in gpus if gpu.device]
    probe = root.child(f"probe-{os.getpid()}")
    try:
        probe.create(rules_for(inventory, ()))
        results = _open_inside(probe, devices)
    except OSError as error:
        return str(error)
    finally:
        probe.remove()
        tidy(root)
    for device, result in zip(devices, results, strict=True):
        if result != errno.EPERM:
            return f"opening {device} should have been denied, and gave: {os.strerror(result)}"
    return None


def _open_inside(cgroup: Cgroup, devices: list[str]) -> list[int]:
    command = [sys.executable, "-I", "-S", "-c", _PROBE, *devices]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        if process := Process.find(child.pid):
            cgroup.admit(process, os.geteuid())
        results = [int(word) for word in child.communicate()[0].split()]
    if len(results) != len(devices):
        raise OSError(f"the probe ended with status {child.returncode}")
    return results
