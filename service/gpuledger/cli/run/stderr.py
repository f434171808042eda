"""What `run` says to its user. It is unbuffered, since `run` forks and execs."""

import os
import sys

from gpuledger.cli.output.escapes import plain
from gpuledger.cli.run.lean import suppress


def say(text: str) -> None:
    if sys.__stderr__:  # if stderr was closed, descriptor 2 may be anything by now
        with suppress(OSError):
            os.write(2, f"gpuledger: {plain(text)}\n".encode())
