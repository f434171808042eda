"""How much of the service one caller can have at once, so that none can starve the others."""

import asyncio
from collections import Counter

from gpuledger.core.errors import Busy
from gpuledger.core.records import Caller
from gpuledger.store.database import Unavailable

MAX_CALLS = 1000  # of one caller, long polls included
MAX_VOUCHED = 4000  # of all the logins that one agent acts for
MAX_IN_ALL = 20_000  # agents' own calls are let in beyond this: tasks must be able to end
MAX_STREAMS = 16
TURNS = 4  # costly calls of one caller that are worked on together
MAX_IN_LINE = 100
TURN_SECONDS = 10


class Share:
    """One caller's. It exists only while they have a call under way."""

    __slots__ = ("calls", "in_line", "streams", "turns")

    def __init__(self) -> None:
        self.calls = self.in_line = self.streams = 0
        self.turns: asyncio.Semaphore | None = None

    async def take_turn(self) -> None:
        turns = self.turns = self.turns or asyncio.Semaphore(TURNS)
        if not turns.locked():
            await turns.acquire()
            return
        refusal = Busy(f"your other requests are still being worked on, {TURNS} at a time")
        if self.in_line >= MAX_IN_LINE:
            raise refusal
        self.in_line += 1
        try:
            async with asyncio.timeout(TURN_SECONDS):
                await turns.acquire()
        except TimeoutError:
            raise refusal from None
        finally:
            self.in_line -= 1

    def open_stream(self) -> None:
        if self.streams >= MAX_STREAMS:
            raise Busy(f"you have {MAX_STREAMS} streams open, which is the limit")
        self.streams += 1


class Admission:
    def __init__(self) -> None:
        self._shares: dict[tuple[str, str | None], Share] = {}
        self._vouched: Counter[tuple[str, str | None]] = Counter()
        self._calls = 0

    def enter(self, caller: Caller) -> Share:
        key = caller.name, caller.node
        share = self._shares.get(key) or Share()
        if share.calls >= MAX_CALLS:
            raise Busy(f"{caller.name} has {MAX_CALLS} requests under way, which is the limit")
        if self._calls >= MAX_IN_ALL and caller.role != "agent":
            raise Unavailable("the service has too many requests under way")
        if caller.via:
            if self._vouched[caller.via, caller.node] >= MAX_VOUCHED:
                raise Busy(f"the users of node {caller.node} have too many requests under way")
            self._vouched[caller.via, caller.node] += 1
        self._shares[key] = share
        share.calls += 1
        self._calls += 1
        return share

    def leave(self, caller: Caller, share: Share) -> None:
        self._calls -= 1
        share.calls -= 1
        if not share.calls:
            del self._shares[caller.name, caller.node]
        if caller.via:
            self._vouched[caller.via, caller.node] -= 1
