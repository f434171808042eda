"""Spares a coming move into a cgroup its wait in the kernel.

A move waits 5 to 16 ms for an RCU grace period, unless another move came within the last such
period. A move that the kernel refuses after taking its lock counts as one. So that is repeated, in
a thread, while the claim is being committed.
"""

import os
import threading
from contextlib import suppress
from time import monotonic, sleep

from gpuledger.agent.cgroups import files
from gpuledger.agent.cgroups.cgroup import Cgroup

LONGEST_SECONDS = 0.1
PAUSE_SECONDS = 0.003  # less than a grace period
_NO_SUCH_PID = 2**31 - 1  # the kernel gives out none above 2**22


class WarmUp:
    def __init__(self, root: Cgroup) -> None:
        self._root = root
        self._until = 0.0
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        self._until = monotonic() + LONGEST_SECONDS
        if self._root.directories and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._repeat, daemon=True)
            self._thread.start()

    def end(self) -> None:
        self._until = 0

    def _repeat(self) -> None:
        if self._root.v2:  # a thread cannot leave its process's cgroup
            file, pid = f"{self._root.v2}/cgroup.threads", os.getpid()
        else:  # newer kernels refuse this before the lock, but they mount v2
            file, pid = f"{self._root.v1}/cgroup.procs", _NO_SUCH_PID
        while monotonic() < self._until:
            with suppress(OSError):
                files.write(file, str(pid))
            sleep(PAUSE_SECONDS)
