"""A task for tests to run. It answers each line on standard input with a line of JSON."""

import errno
import json
import os
import signal
import sys
import threading

caught, kept, hammered = [], [], {}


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


def rename(hexadecimal):
    with open("/proc/self/comm", "wb") as name:
        name.write(bytes.fromhex(hexadecimal))


def catch(name):
    signal.signal(
        signal.Signals[name], lambda number, _: caught.append(signal.Signals(number).name)
    )


def hammer(*paths):
    """Open these over and over, and remember every way in which that turned out."""

    def work():
        while True:
            for path in paths:
                hammered[path].add(open_(path))

    hammered.update({path: set() for path in paths})
    threading.Thread(target=work, daemon=True).start()


def allocate(mib):
    kept.append(b"x" * (int(mib) * 2**20))
    return int(mib)


ORDERS = {
    "hammer": hammer,
    "hammered": lambda: {path: sorted(results) for path, results in hammered.items()},
    "allocate": allocate,
    "open": open_,
    "daemonize": daemonize,
    "rename": rename,
    "catch": catch,
    "caught": lambda: caught,
    "unset": os.unsetenv,
    "exit": lambda status: sys.exit(int(status)),
}

# Python's own handler misses a Ctrl-C that comes just before the read blocks.
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
print(json.dumps({"pid": os.getpid(), "environment": dict(os.environ)}), flush=True)
for line in sys.stdin:
    order, *arguments = line.split()
    print(json.dumps(ORDERS[order](*arguments)), flush=True)
