"""Waiting for other processes without guessing how long they take."""

import socket
import time


def until(condition, what="the condition", seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.01)
    return value


def free_port():
    """It is left in TIME_WAIT, so that for a minute the kernel gives it to no other test.

    A server that sets SO_REUSEADDR can listen on it at once.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()  # the side that closes first is the one that waits
        return address[1]
