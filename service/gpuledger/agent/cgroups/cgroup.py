"""A cgroup, across the v1 and v2 hierarchies that the agent uses."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuledger.agent.cgroups import bpf, files, v1
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.system import kernel_files
from gpuledger.agent.system.processes import Process
from gpuledger.core.model.fields import Enforcement

_CLAIM_IN_PATH = re.compile(rb"/(?:claim|gpuledger)-([0-9a-f]{16})(?:[/ .]|$)", re.MULTILINE)
_LABEL = "trusted.gpuledger"  # an extended attribute that only root can read or write


class Cgroup(Struct, frozen=True):
    """One directory for each hierarchy in use, or none at all without root. Stored in the journal.

    Even where v1 enforces, v2 tracks membership if it is mounted: only v2 can kill safely.
    """

    enforcement: Enforcement
    v1: str | None = None
    v2: str | None = None
    cpu: str | None = None  # v1's hierarchies, for a claim with such a limit
    memory: str | None = None

    @property
    def directories(self) -> list[str]:
        return [path for path in (self.v1, self.v2, self.cpu, self.memory) if path]

    @property
    def enforcing(self) -> Path:
        """The directory that has the device rules."""
        return Path(self.directories[0])

    @property
    def cpu_stat(self) -> str | None:
        return self.v2 and f"{self.v2}/cpu.stat"

    def child(self, name: str, limited: Collection[str] = ()) -> "Cgroup":
        cpu, memory = (
            path if kind in limited else None
            for path, kind in ((self.cpu, "cpus"), (self.memory, "mem"))
        )
        return Cgroup(
            self.enforcement, *(p and f"{p}/{name}" for p in (self.v1, self.v2, cpu, memory))
        )

    def of_claim(self, claim: str, limited: Collection[str] = ()) -> "Cgroup":
        return self.child(f"claim-{claim}", limited)

    def exists(self) -> bool:
        return any(map(os.path.isdir, self.directories))

    def create(self, rules: Rules) -> list[int]:
        """Makes the cgroup, or updates its rules. Returns the ids of our BPF programs on it."""
        for directory in self.directories:
            os.makedirs(directory, exist_ok=True)
            os.chmod(directory, 0o755)  # runtimes read their own cgroup's files
        if self.enforcement == "cgroup-v1":
            v1.enforce(self.enforcing, rules)
        return bpf.enforce(self.enforcing, rules) if self.enforcement == "cgroup-v2" else []

    def admit(self, process: Process, uid: int) -> None:
        """Moves a process in, unless it is gone or no longer runs as `uid`."""
        if not process.runs_as(uid):
            raise ProcessLookupError(f"process {process.pid} is gone")
        for directory in self.directories:
            files.write(f"{directory}/cgroup.procs", str(process.pid))
        if not process.runs_as(uid):
            # If the PID was reused just before the move, move it out so that it is not killed.
            for directory in self.directories:
                if process.pid in files.pids(directory):
                    files.write(Path(directory).with_name("cgroup.procs"), str(process.pid))
            raise ProcessLookupError(f"process {process.pid} is gone")

    def has_escaped(self, process: Process) -> bool:
        """Whether a live process is outside this cgroup in any of its hierarchies."""
        name = f"/{os.path.basename(self.directories[0])}".encode()
        with suppress(FileNotFoundError, ProcessLookupError):
            hierarchies = kernel_files.read(f"/proc/{process.pid}/cgroup").count(name)
            return hierarchies < len(self.directories) and not process.is_exiting()
        return False

    def cpu_seconds(self) -> tuple[float, float] | None:
        """User and system time of all past and present members. Only v2 always counts that."""
        counts = self._cpu_counts()
        return (counts["user_usec"] / 1e6, counts["system_usec"] / 1e6) if counts else None

    def cpu_microseconds(self) -> int | None:
        return self._cpu_counts().get("usage_usec")

    def _cpu_counts(self) -> dict[str, int]:
        with suppress(OSError):
            words = kernel_files.read(self.cpu_stat).decode().split() if self.cpu_stat else []
            return dict(zip(words[::2], map(int, words[1::2]), strict=True))
        return {}

    def ran_out_of_memory(self) -> bool:
        for directory, name in ((self.memory, "memory.oom_control"), (self.v2, "memory.events")):
            with suppress(OSError):
                counts = kernel_files.read(f"{directory}/{name}") if directory else b""
                if re.search(b"^oom_kill [1-9]", counts, re.MULTILINE):
                    return True
        return False

    def label(self, content: bytes) -> None:
        """Attaches the bytes to the cgroup, where they last as long as the cgroup does."""
        for directory in self.directories:
            with suppress(OSError):  # the cgroup is not made yet, or already removed
                os.setxattr(directory, _LABEL, content)

    def read_child_labels(self) -> list[bytes]:
        labels = []
        for child in (c for each in self.directories for c in Path(each).glob("claim-*")):
            with suppress(OSError):
                labels.append(os.getxattr(child, _LABEL))
        return labels

    def members(self) -> list[Process]:
        candidates = list(filter(None, map(Process.find, self.pids())))
        still_here = self.pids()  # a PID may have been reused between the two steps above
        return [process for process in candidates if process.pid in still_here]

    def is_empty(self) -> bool:
        if self.v2:
            with suppress(FileNotFoundError):
                if b"populated 1" in kernel_files.read(f"{self.v2}/cgroup.events"):
                    return False
        return not self.pids()

    def kill(self) -> None:
        """Kills all members at once, where the kernel can (v2, from Linux 5.14)."""
        if self.v2:
            with suppress(FileNotFoundError):
                files.write(f"{self.v2}/cgroup.kill", "1")

    def remove(self) -> bool:
        """False if the kernel refuses, because something is still inside."""
        try:
            for directory in self.directories:
                for path in reversed(files.subtree_paths(directory)):
                    os.rmdir(path)
        except OSError:
            return False
        return True

    def pids(self) -> set[int]:
        return {pid for directory in self.directories for pid in files.pids(directory)}


def claim_of_process(process: Process) -> str | None:
    """The claim whose cgroup holds this process, whichever agent made it."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if found := _CLAIM_IN_PATH.search(kernel_files.read(f"/proc/{process.pid}/cgroup")):
            return found[1].decode()
    return None
