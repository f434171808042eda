"""One claim's place in the kernel."""

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuledger.agent.cgroups import bpf
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.processes import Process
from gpuledger.core.fields import Enforcement

_OF_A_CLAIM = re.compile(rb"/claim-([0-9a-f]{16})(?:/|$)", re.MULTILINE)
_LABEL = "trusted.gpuledger"  # an extended attribute that only root can read or write


class Cgroup(Struct, frozen=True):
    """A directory in each hierarchy in use, which without root is none.

    Even where v1 enforces, v2 tracks membership if it is mounted: only it can kill safely.
    """

    enforcement: Enforcement
    v1: str | None = None
    v2: str | None = None

    @property
    def directories(self) -> list[Path]:
        return [Path(path) for path in (self.v1, self.v2) if path]

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.enforcement, *(path and f"{path}/{name}" for path in (self.v1, self.v2)))

    def of_claim(self, claim: str) -> "Cgroup":
        return self.child(f"claim-{claim}")

    def exists(self) -> bool:
        return any(directory.is_dir() for directory in self.directories)

    def create(self, rules: Rules) -> None:
        """Make it, or bring its rules up to date. An allowed open never fails meanwhile."""
        for directory in self.directories:
            directory.mkdir(parents=True, exist_ok=True)
            directory.chmod(0o755)  # runtimes read their own cgroup's files
        if self.enforcement == "cgroup-v2" and self.v2:
            bpf.enforce(Path(self.v2), rules)
        elif self.enforcement == "cgroup-v1" and self.v1:
            # One rule for each minor: v1 cannot make an exception to a wildcard.
            _write(Path(self.v1, "devices.deny"), *(f"c {a}:{b} rwm" for a, b in rules.denied()))
            with suppress(PermissionError):  # a parent denies it, which is not ours to undo
                _write(
                    Path(self.v1, "devices.allow"), *(f"c {a}:{b} rwm" for a, b in rules.allowed)
                )

    def admit(self, process: Process, uid: int) -> None:
        """Move a process in, unless it is gone or has become someone else's."""
        if not process.runs_as(uid):
            raise ProcessLookupError(f"process {process.pid} is gone")
        for directory in self.directories:
            _write(directory / "cgroup.procs", str(process.pid))
        if not process.runs_as(uid):
            # The PID may have been reused just before the move. A stranger must not die with us.
            for directory in self.directories:
                if process.pid in _pids(directory):
                    _write(directory.parent / "cgroup.procs", str(process.pid))
            raise ProcessLookupError(f"process {process.pid} is gone")

    def label(self, content: bytes) -> None:
        for directory in self.directories:
            with suppress(OSError):  # it is not made yet, or already removed
                os.setxattr(directory, _LABEL, content)

    def labels_below(self) -> list[bytes]:
        labels = []
        for child in (c for directory in self.directories for c in directory.glob("claim-*")):
            with suppress(OSError):
                labels.append(os.getxattr(child, _LABEL))
        return labels

    def members(self) -> list[Process]:
        candidates = list(filter(None, map(Process.find, self._pids())))
        still_here = self._pids()  # or the PID was reused between the two steps above
        return [process for process in candidates if process.pid in still_here]

    def is_empty(self) -> bool:
        if self.v2:
            with suppress(FileNotFoundError):
                if "populated 1" in Path(self.v2, "cgroup.events").read_text():
                    return False
        return not self._pids()

    def kill(self) -> None:
        """Kill all members at once, where the kernel can (v2, from Linux 5.14)."""
        if self.v2:
            with suppress(FileNotFoundError):
                _write(Path(self.v2, "cgroup.kill"), "1")

    def remove(self) -> bool:
        """False if the kernel refuses, because something is still inside."""
        try:
            for directory in self.directories:
                for path, _, _ in os.walk(directory, topdown=False):
                    os.rmdir(path)
        except OSError:
            return False
        return True

    def _pids(self) -> set[int]:
        return {pid for directory in self.directories for pid in _pids(directory)}


def claim_around(process: Process) -> str | None:
    """The claim whose cgroup holds this process, whichever agent made it."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if found := _OF_A_CLAIM.search(Path(f"/proc/{process.pid}/cgroup").read_bytes()):
            return found[1].decode()
    return None


def _pids(directory: Path) -> set[int]:
    pids: set[int] = set()
    for path, _, _ in os.walk(directory):
        with suppress(OSError):  # a cgroup that a task made below ours may vanish
            pids.update(map(int, Path(path, "cgroup.procs").read_text().split()))
    return pids


def _write(file: Path, *lines: str) -> None:
    """The kernel takes one line for each write."""
    descriptor = os.open(file, os.O_WRONLY)
    try:
        for line in lines:
            os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)
