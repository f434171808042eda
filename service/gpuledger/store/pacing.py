"""Cuts long loops over the fleet or the log into time slices, so that claims run in between."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from heapq import merge
from math import inf
from time import perf_counter
from typing import Any, TypeVar

from gpuledger.core.steps import Steps, chunks

SLICE_SECONDS = 0.001
REST_SECONDS = 0.002  # lets a claim finish its several event-loop turns with no slice between
SORTED_AT_ONCE = 1024

T = TypeVar("T")


class Pace:
    """The loops that share a Pace take turns, so an event-loop turn runs at most one slice.

    While `must_rest()` is true, each slice first sleeps for REST_SECONDS, to leave more to claims.
    """

    def __init__(
        self, slice_seconds: float | None = None, must_rest: Callable[[], bool] = lambda: False
    ) -> None:
        self._slice_seconds = slice_seconds
        self._must_rest = must_rest
        self._lock = asyncio.Lock()
        self._slice_ends = 0.0

    async def __call__(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Iterate in slices. The state can change between items, so pass no live view of it."""
        await self.pause()
        for item in items:
            yield item
            if perf_counter() > self._slice_ends:
                await self._next_slice()

    async def pause(self) -> None:
        """Wait for the next slice, if this one is used up."""
        if perf_counter() > self._slice_ends:
            await self._next_slice()

    async def finish(self, steps: Steps[T]) -> T:
        """Run one of the core's stepwise computations in slices, and return its result."""
        try:
            while True:
                await self._next_slice()
                next(steps)
                while perf_counter() < self._slice_ends:
                    next(steps)
        except StopIteration as end:
            result: T = end.value
            return result

    async def sort(self, items: Iterable[T], key: Callable[[T], Any]) -> Iterator[T]:
        """Sort a copy of `items` in slices. The result merges lazily, so pace its reading too."""
        runs = [sorted(run, key=key) async for run in self(chunks(list(items), SORTED_AT_ONCE))]
        return merge(*runs, key=key)

    async def _next_slice(self) -> None:
        async with self._lock:
            await asyncio.sleep(REST_SECONDS if self._must_rest() else 0)
        self._slice_ends = perf_counter() + (self._slice_seconds or SLICE_SECONDS)


class Unpaced(Pace):
    """Never pauses: for commands that run without a service, and for short loops."""

    async def _next_slice(self) -> None:
        self._slice_ends = inf


UNPACED = Unpaced()
