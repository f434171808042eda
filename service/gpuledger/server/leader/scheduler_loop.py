"""Runs the scheduler on the event loop in short slices, so that requests are served in between.

Urgent work (freed room, a new waiter) runs at once. The sweep over the whole queue runs slowly.
"""

import asyncio
from itertools import count
from time import monotonic

from gpuledger.concurrency import first_to_end
from gpuledger.server.leader.abandonment import Abandonment
from gpuledger.server.leader.writer import Writer
from gpuledger.store.pacing import Pace

TICK_SECONDS = 0.1
SLICE_SECONDS = 0.002  # of urgent work, or of one caller's search, between turns of the loop
SWEEP_SLICE_SECONDS = 0.0005
SWEEP_PAUSE_FACTOR = 5  # pause this many times the work, so most requests never wait
INDEX_SECONDS = 0.5
RESWEEP_SECONDS = 5  # time alone changes the queue's order, and what may backfill


class SchedulerLoop:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.search_pace = Pace(SLICE_SECONDS)  # not the readers' pace: claims go first
        self.abandonment = Abandonment(writer)

    async def run(self) -> None:
        await first_to_end(
            self._do_urgent_work(), self._sweep(), self._index(), self.abandonment.run()
        )

    async def _do_urgent_work(self) -> None:
        writer, notes = self._writer, self._writer.state.notes
        for turn in count():
            if not notes.has_urgent_work:
                writer.queue_has_work.clear()
                await writer.queue_has_work.wait()
            await asyncio.sleep(0 if writer.has_room else TICK_SECONDS / 10)
            until = monotonic() + SLICE_SECONDS
            while notes.has_urgent_work and writer.has_room and monotonic() < until:
                writer.step_scheduler(turn=turn)
            notes.has_new_work = False

    async def _index(self) -> None:
        """After a start or a fleet's reports, the next claim would have to index every node."""
        while True:
            await asyncio.sleep(INDEX_SECONDS)
            await self.search_pace.finish(self._writer.state.refresh_free_index())

    async def _sweep(self) -> None:
        writer, state, swept = self._writer, self._writer.state, monotonic()
        notes = state.notes
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if monotonic() - swept > RESWEEP_SECONDS:
                notes.sweep_is_due = True
            is_under_way = bool(state.queue.waiting) and notes.sweep_is_due
            while is_under_way:
                began = monotonic()
                while (
                    is_under_way and writer.has_room and monotonic() - began < SWEEP_SLICE_SECONDS
                ):
                    writer.step_scheduler(sweep=True)
                    is_under_way = bool(notes.sweep) or state.queue.is_being_sorted
                writer.serve_queue()
                swept = monotonic()
                await asyncio.sleep(max(SWEEP_SLICE_SECONDS, swept - began) * SWEEP_PAUSE_FACTOR)
            if notes.has_urgent_work:
                writer.queue_has_work.set()
