"""Reads and writes a cgroup's files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpuledger.agent.system import kernel_files


def write(file: Path | str, *lines: str) -> None:
    """Makes a system call for each line, because the kernel takes only one line at a time."""
    descriptor = os.open(file, os.O_WRONLY)
    try:
        for line in lines:
            os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def subtree(directory: Path) -> Iterable[Path]:
    """Parents before their children."""
    return map(Path, subtree_paths(directory))


def subtree_paths(directory: Path | str) -> list[str]:
    """`subtree` as text. It is empty if the cgroup does not exist."""
    with suppress(OSError):
        if os.stat(directory).st_nlink == 2:  # no subdirectory, so there is no need to list it
            return [str(directory)]
    return [path for path, _, _ in os.walk(directory)]


def pids(directory: Path | str) -> set[int]:
    found: set[int] = set()
    for cgroup in subtree_paths(directory):
        with suppress(OSError):  # a cgroup that a task made below ours may vanish
            found.update(map(int, kernel_files.read(f"{cgroup}/cgroup.procs").split()))
    return found


def mounts() -> dict[str, str]:
    """Where v2, under the name "v2", and each of v1's controllers is mounted."""
    found: dict[str, str] = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, path, kind, options, *_ = line.split(" ")
        for name in {"cgroup": options.split(","), "cgroup2": ["v2"]}.get(kind, ()):
            found.setdefault(name, path)
    return found
