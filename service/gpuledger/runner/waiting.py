"""Waits for what another node has written, for as long as the agent wants the attempt started."""

import select
import socket
from collections.abc import Callable
from time import monotonic

from gpuledger.runner.errors import Withdrawn

NFS_SECONDS = 70  # by default, an NFS client can go on denying a new file for a minute
RESULT_SECONDS = 5  # for an earlier runner to write down how its command ended


def until(agent: socket.socket, condition: Callable[[], object], seconds: float) -> None:
    """Waits at most `seconds`. The agent closes its end when the claim is no longer reserved."""
    deadline, pause = monotonic() + seconds, 0.005
    while not condition() and monotonic() < deadline:
        if select.select([agent], [], [], pause)[0]:
            raise Withdrawn
        pause = min(2 * pause, 0.25)
