"""Reads the files of /proc and of cgroups, which the agent does for each task every second."""

import os

_BUFFER_BYTES = 2**16


def read(path: str) -> bytes:
    """A third of the cost of `Path.read_bytes`, which makes twice the system calls."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while more := os.read(descriptor, _BUFFER_BYTES):
            content += more
        return content
    finally:
        os.close(descriptor)
