"""Finds Podman's processes. Each container, and each `podman exec`, has a conmon as its parent."""

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gpuledger.agent.system import processes
from gpuledger.agent.system.processes import Process


class Conmon(NamedTuple):
    process: Process
    container: str
    is_exec: bool
    exit_command: list[str]  # Podman's cleanup, which also carries out a restart policy

    def main_processes(self) -> list[Process]:
        """The container's first process. There is none once it has ended."""
        return [
            member
            for member in self.process.family()
            if [*member.lineage()][1:2] == [self.process]
            and member.is_alive()
            and member.program() != "conmon"  # about to become the exit command
            and _arguments(member) not in ([], self.exit_command)
        ]

    def is_set_up(self) -> bool:
        """Whether the container has begun. Until then, conmon's children share its mounts."""
        own = _mount_namespace(self.process)
        return any(_mount_namespace(main) not in (None, own) for main in self.main_processes())


def of_user(uid: int) -> list[Conmon]:
    found = []
    for process in processes.every():
        if process.program() != "conmon" or not process.runs_as(uid):
            continue
        words = _arguments(process)
        pairs = [*pairwise(words)]
        exit_command = [b for a, b in pairs if a in ("--exit-command", "--exit-command-arg")]
        if container := next((b for a, b in pairs if a == "-c"), None):
            found.append(Conmon(process, container, "--exec-process-spec" in words, exit_command))
    return found


def _arguments(process: Process) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{process.pid}/cmdline").read_bytes()).split("\0")[:-1]
    return []


def _mount_namespace(process: Process) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/ns/mnt")
    return None
