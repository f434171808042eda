"""Cancels queued claims that their owners have stopped polling."""

import asyncio
from collections.abc import Iterator
from itertools import islice
from time import monotonic

from gpuledger.core.commands import Abandon
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.claim import Claim
from gpuledger.server.leader.writer import Writer

ABANDONED_SECONDS = 60.0
TICK_SECONDS = 0.1
FROZEN_SECONDS = 6
ABANDONED_AT_ONCE = 200


class Abandonment:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        waiting = writer.state.queue.waiting.items()
        # When each claim was last polled, oldest first. A claim stays until its owner has seen the
        # grant, or an owner who left just before would hold the GPUs for the whole duration.
        self._polled_at = dict.fromkeys(
            (id_ for id_, w in waiting if not w.claim.attempt), monotonic()
        )

    def note_poll(self, claim: Claim) -> None:
        """Record that the owner is being shown the claim's state, and so has not gone away."""
        self._polled_at.pop(claim.gang or claim.id, None)
        if claim.state == "queued" and not claim.attempt:  # a job waits with nobody attached
            self._polled_at[claim.id] = monotonic()

    async def run(self) -> None:
        while True:
            began = monotonic()
            await asyncio.sleep(TICK_SECONDS)
            if monotonic() - began > FROZEN_SECONDS:  # we were frozen, so nobody could poll
                self._polled_at = dict.fromkeys(self._polled_at, monotonic())
            for claim in list(islice(self._overdue(), ABANDONED_AT_ONCE)):
                polled_at = self._polled_at.get(claim)  # again: its owner may have just polled
                if polled_at is not None and monotonic() - polled_at >= ABANDONED_SECONDS:
                    del self._polled_at[claim]
                    self._writer.submit(Abandon(SYSTEM, [claim]))  # singly: it may be a gang
                    await asyncio.sleep(0)

    def _overdue(self) -> Iterator[str]:
        for claim, polled_at in self._polled_at.items():
            if monotonic() - polled_at < ABANDONED_SECONDS:
                return
            yield claim
