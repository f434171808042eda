"""The faults. Each lasts as long as its block, and gives it True if it has missed its mark."""

import os
import signal
from contextlib import contextmanager, suppress

from harness.waiting import until


@contextmanager
def killed(daemon):
    daemon.kill()
    try:
        yield
    finally:
        daemon.start(wait=False)


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextmanager
def cut_off(daemon):
    for wire in daemon.wires:
        wire.cut()
    try:
        yield
    finally:
        for wire in daemon.wires:
            wire.mend()


@contextmanager
def commit_unanswered(service):
    (wire,) = service.wires
    wire.drop_after(b'"type":"claim.')
    has_missed = not wire.dropped.wait(5)
    wire.mend()
    yield has_missed


@contextmanager
def postgres_killed(site):
    site.cluster.send(signal.SIGKILL)
    try:
        yield
    finally:
        _revive(site.cluster)


@contextmanager
def postgres_frozen(site):
    site.cluster.send(signal.SIGSTOP)
    try:
        yield
    finally:
        site.cluster.send(signal.SIGCONT)


@contextmanager
def disk_full(site):
    """Postgres's, which the agents' journals share."""
    with (site.disk / "filler").open("wb", buffering=0) as filler:
        free = os.statvfs(site.disk)
        with suppress(OSError):
            os.posix_fallocate(filler.fileno(), 0, max(1, free.f_bavail * free.f_frsize - 2**20))
        filler.seek(0, os.SEEK_END)
        with suppress(OSError):
            while True:
                filler.write(bytes(4096))
    try:
        yield
    finally:
        (site.disk / "filler").unlink()
        _revive(site.cluster)


def _revive(cluster):
    def answers():
        if not cluster.is_running():
            cluster.start()
        with suppress(RuntimeError):
            return cluster.sql(cluster.url("postgres"), "SELECT 1")
        return False

    until(answers, "Postgres to recover", 120)
