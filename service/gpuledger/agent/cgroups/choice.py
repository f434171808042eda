"""Chooses the root cgroup and how to enforce, by probing that the kernel really denies an open."""

import errno
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuledger.agent.cgroups import files, systemd
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.errors import CannotEnforce
from gpuledger.agent.system import device_nodes
from gpuledger.agent.system.processes import Process
from gpuledger.api.requests.reports import GpuReport

DEFAULT_NAME = "gpuledger"

# Waits for its input to end, then prints the errno of opening each path.
PROBE = [
    sys.executable,
    "-I",
    "-S",
    "-c",
    """
import os, sys
sys.stdin.read()
for path in sys.argv[1:]:
    try:
        os.close(os.open(path, os.O_RDONLY))
        print(0)
    except OSError as error:
        print(error.errno)
""",
]


def root_name(given: str | None) -> str:
    if given is None and os.geteuid() == 0 and systemd.is_running():
        return systemd.delegated_cgroup()
    return given or DEFAULT_NAME


def every_hierarchy(name: str) -> Cgroup:
    mounts = files.mounts()
    kinds = ("devices", "v2", "cpu", "memory")
    return Cgroup("none", *(f"{mounts[kind]}/{name}" if kind in mounts else None for kind in kinds))


def name_of(root: Cgroup) -> str:
    mount = files.mounts()["devices" if root.v1 else "v2"]
    return str(root.enforcing.relative_to(mount))


def choose(wanted: str, name: str, rules: Rules, gpus: Sequence[GpuReport]) -> Cgroup:
    """The agent's root cgroup. `wanted` is auto, v1, v2 or none, and `rules` deny every GPU."""
    at = every_hierarchy(name)
    if wanted == "none":
        tracking = Cgroup("none", None, at.v2) if at.v2 else Cgroup("none", at.v1)
        return Cgroup("none") if os.geteuid() or _why_unusable(tracking, rules, ()) else tracking
    if os.geteuid():
        raise CannotEnforce("device cgroups need root")

    options = {
        "v2": at.v2 and Cgroup("cgroup-v2", None, at.v2, at.cpu, at.memory),
        "v1": at.v1 and Cgroup("cgroup-v1", at.v1, at.v2, at.cpu, at.memory),
    }
    reasons = []
    for version, root in options.items():
        if wanted in ("auto", version):
            reason = _why_unusable(root, rules, gpus) if root else "it is not mounted"
            if root and not reason:
                return root
            reasons.append(f"cgroup {version}: {reason}")
    raise CannotEnforce("; ".join(reasons))


def runner_directories(root: Cgroup) -> list[Path]:
    """The runners' cgroup, in each hierarchy where the agent's unit would limit or kill them."""
    if not root.directories:
        return []
    mounts = files.mounts()
    kinds = ("name=systemd", "pids", "memory", "cpu") if systemd.is_running() else ()
    of_unit = (Path(mounts[kind], name_of(root)) for kind in kinds if kind in mounts)
    return [each / "runners" for each in (*map(Path, filter(None, [root.v1, root.v2])), *of_unit)]


def tidy(root: Cgroup) -> None:
    """Removes the agent's root cgroup, if no task is left in it."""
    for directory in runner_directories(root):
        with suppress(OSError):
            directory.rmdir()
    for directory in map(Path, root.directories):
        for probe in directory.glob("probe-*"):  # left by agents that were killed as they started
            if not Path("/proc", probe.name.removeprefix("probe-")).exists():
                with suppress(OSError):
                    probe.rmdir()
    # A container runtime makes the root in the other hierarchies too.
    for mount in set(files.mounts().values()) if root.directories else ():
        with suppress(OSError):
            Path(mount, name_of(root)).rmdir()


def _why_unusable(root: Cgroup, rules: Rules, gpus: Sequence[GpuReport]) -> str | None:
    usable = [gpu for gpu in gpus if gpu.minor is not None and not gpu.problem]
    if not all(gpu.device for gpu in usable):
        return "the simulated GPUs' device nodes could not be made"
    probe = root.child(f"probe-{os.getpid()}")
    with ExitStack() as stack:
        stack.callback(tidy, root)
        stack.callback(probe.remove)
        try:
            paths = [_node_to_probe(stack, gpu, rules) for gpu in usable]
            probe.create(rules)
            if not _can_replace(probe, rules):
                return "the kernel cannot replace a BPF program, which takes Linux 5.6 or later"
            results = _open_inside(probe, paths)
        except OSError as error:
            return str(error)
    for path, result in zip(paths, results, strict=True):
        if result != errno.EPERM:
            return f"opening {path} should have been denied, and gave: {os.strerror(result)}"
    return None


def _can_replace(cgroup: Cgroup, rules: Rules) -> bool:
    try:
        cgroup.create(rules)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _node_to_probe(stack: ExitStack, gpu: GpuReport, rules: Rules) -> str:
    """The GPU's device node, or a temporary copy if the driver has not made the node yet."""
    if gpu.device and os.path.exists(gpu.device):
        return gpu.device
    path = device_nodes.OWN_DIRECTORY / f"probe-{os.getpid()}-{gpu.minor}"
    stack.callback(path.unlink, missing_ok=True)
    return device_nodes.make(path, (rules.majors[0], gpu.minor or 0), 0o600)


def _open_inside(cgroup: Cgroup, paths: list[str]) -> list[int]:
    with subprocess.Popen([*PROBE, *paths], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        if process := Process.find(child.pid):
            cgroup.admit(process, os.geteuid())
        results = [int(word) for word in child.communicate()[0].split()]
    if len(results) != len(paths):
        raise OSError(f"the probe ended with status {child.returncode}")
    return results
