"""The queue's housekeeping: sweeping it, and dropping the claims that nobody waits for."""

import asyncio
from collections.abc import Iterator
from itertools import islice
from time import monotonic

from gpuledger.core.commands import Abandon
from gpuledger.core.records import SYSTEM, Claim
from gpuledger.server.writer import Writer

ABANDONED_SECONDS = 60.0
TICK_SECONDS = 0.1
FROZEN_SECONDS = 6
SWEEP_SECONDS = 0.01  # of each tick, at most, go to a sweep that finds nothing to do
RESWEEP_SECONDS = 5  # time alone changes the order, and what may backfill
ABANDONED_AT_ONCE = 200


class QueueKeeper:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # When each was last asked after, oldest first. One stays here until its owner has seen
        # it granted, or else one who vanished just before would hold GPUs for their whole time.
        self._asked = dict.fromkeys(writer.state.queue.waiting, monotonic())

    def asked_after(self, claim: Claim) -> None:
        self._asked.pop(claim.gang or claim.id, None)
        if claim.state == "queued":
            self._asked[claim.id] = monotonic()

    async def run(self) -> None:
        state, swept = self._writer.state, 0.0
        while True:
            if monotonic() - swept > RESWEEP_SECONDS:
                state.plan.sweep_is_due, swept = True, monotonic()
            await self._sweep()
            began = monotonic()
            await asyncio.sleep(TICK_SECONDS)
            if monotonic() - began > FROZEN_SECONDS:  # we could hear nobody
                self._asked = dict.fromkeys(self._asked, monotonic())
            if gone := list(islice(self._unasked(), ABANDONED_AT_ONCE)):
                self._writer.submit(Abandon(SYSTEM, gone))
                for claim in gone:
                    del self._asked[claim]

    async def _sweep(self) -> None:
        state, spent = self._writer.state, 0.0
        plan = state.plan
        while state.queue.waiting and (plan.sweep or plan.sweep_is_due) and spent < SWEEP_SECONDS:
            began = monotonic()
            moved = self._writer.sweep_queue()
            spent += (monotonic() - began) / (10 if moved else 1)
            if not moved and not plan.sweep:
                return
            await asyncio.sleep(0)

    def _unasked(self) -> Iterator[str]:
        for claim, asked in self._asked.items():
            if monotonic() - asked < ABANDONED_SECONDS:
                return
            yield claim
