"""The Pace that all long reads share, so that together they cannot crowd out claims."""

from contextlib import suppress
from time import monotonic

from aiohttp import web

from gpuledger.server.leader.election import Leader
from gpuledger.store.database import Unavailable
from gpuledger.store.pacing import Pace

QUIET_AFTER_SECONDS = 5

PACE = web.AppKey("pace", Pace)


def readers_pace(leader: Leader) -> Pace:
    """Readers get about a third of the event loop while the log grows, and otherwise all of it."""
    position, quiet_at = None, 0.0

    def is_log_growing() -> bool:
        nonlocal position, quiet_at
        with suppress(Unavailable):
            if position != (newest := leader.term().writer.head.position):
                position, quiet_at = newest, monotonic() + QUIET_AFTER_SECONDS
        return monotonic() < quiet_at

    return Pace(must_rest=is_log_growing)
