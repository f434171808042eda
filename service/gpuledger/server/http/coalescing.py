"""Request coalescing: callers who ask for the same thing together share one computation."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")


class Coalescer(Generic[T]):
    """Callers who arrive during a run share the next run. No result is cached.

    They cannot join the current run, since it could miss a change that they have already seen.
    """

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}
        self._next: dict[Hashable, asyncio.Task[T]] = {}

    async def result(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._next:
            self._next[key] = asyncio.create_task(self._run(key, work))
        return await asyncio.shield(self._next[key])

    async def _run(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        try:
            if key in self._running:
                await asyncio.wait([self._running[key]])
        finally:
            self._running[key] = self._next.pop(key)
        try:
            return await work()
        finally:
            del self._running[key]


class MadeOnce(Generic[T]):
    """A value that is too slow to make at the start, or on the event loop.

    The first request has it made in a thread. Any that arrive meanwhile queue on that one thread.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = cache(make)
        self._thread = ThreadPoolExecutor(1)
        self._value: T | None = None

    async def get(self) -> T:
        if self._value is None:
            self._value = await asyncio.wrap_future(self._thread.submit(self._make))
        return self._value
