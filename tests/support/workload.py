"""A task for tests to run. It answers each line on standard input with a line of JSON."""

import errno
import json
import os
import signal
import sys

caught = []


def open_(path):
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return errno.errorcode[error.errno]
    return "OK"


def daemonize():
    """Leave behind a process in a session of its own, which ignores SIGTERM."""
    if pid := os.fork():
        return pid
    os.setsid()
    os.closerange(0, 3)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        signal.pause()


def catch(name):
    signal.signal(
        signal.Signals[name], lambda number, _: caught.append(signal.Signals(number).name)
    )


ORDERS = {
    "open": open_,
    "daemonize": daemonize,
    "catch": catch,
    "caught": lambda: caught,
    "unset": os.unsetenv,
    "exit": lambda status: sys.exit(int(status)),
}

print(json.dumps({"pid": os.getpid(), "environment": dict(os.environ)}), flush=True)
for line in sys.stdin:
    order, *arguments = line.split()
    print(json.dumps(ORDERS[order](*arguments)), flush=True)
