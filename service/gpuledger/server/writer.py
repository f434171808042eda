"""The one writer, with group commit.

A command is decided and applied in memory at once, so the next one sees it. The state therefore
runs ahead of the database, and every reply, read or write, awaits `settled` before it leaves.
If an append fails, the whole writer is thrown away with its state and those replies become 503.
Undoing single commands would be more code, and wrong when the append's outcome is unknown.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from time import perf_counter

from gpuledger.core import chain, promises
from gpuledger.core.apply import apply
from gpuledger.core.chain import Entry
from gpuledger.core.commands import Command, ServeQueue
from gpuledger.core.decide import decide
from gpuledger.core.fold import Fold
from gpuledger.core.records import SYSTEM, Claim
from gpuledger.server.changes import Changes
from gpuledger.server.metrics.meters import Meters
from gpuledger.store.database import Appender, Unavailable

MAX_PENDING = 20_000
MOVES_AT_ONCE = 32
IDLE_CHECK_SECONDS = 0.5

Clock = Callable[[], datetime]


def wall_clock() -> datetime:
    return datetime.now(UTC)


class Writer:
    def __init__(
        self, appender: Appender, fold: Fold, clock: Clock = wall_clock, grace: float = 30
    ) -> None:
        self.state = fold.state
        self.head = self.committed = fold.head
        self.changes = Changes(fold.head.position)
        self.meters = Meters()
        self._appender = appender
        self._clock = clock
        self._pending: list[Entry] = []
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._has_work = asyncio.Event()
        self._failure: str | None = None
        self._grace = grace
        self._resuming: asyncio.Handle | None = None

    def now(self) -> datetime:
        return max(self._clock(), self.state.time)

    def submit(self, command: Command) -> Claim | None:
        """Decide and apply, or raise a Refusal. Returns the last claim that it changed.

        The queue is offered whatever has come free before anyone else can ask for it.
        """
        self.serve_queue()
        claim = self._carry_out(command)
        self.serve_queue()
        return claim

    def serve_queue(self) -> None:
        """Moves beyond the first few are put off, so that requests get in between them."""
        moves = 0
        while self.state.plan.has_news and not self._failure and len(self._pending) < MAX_PENDING:
            if moves == MOVES_AT_ONCE:
                self._resuming = self._resuming or asyncio.get_running_loop().call_soon(
                    self._resume
                )
                return
            self._carry_out(ServeQueue(SYSTEM, self._grace))
            moves += 1

    def sweep_queue(self) -> bool:
        """One slice of the look at every line. True if it made a move."""
        return self.submit(ServeQueue(SYSTEM, self._grace, sweep=True)) is not None

    def _resume(self) -> None:
        self._resuming = None
        self.serve_queue()

    def _carry_out(self, command: Command) -> Claim | None:
        if self._failure:
            raise Unavailable(self._failure)
        if len(self._pending) >= MAX_PENDING:
            raise Unavailable("the database is not keeping up")
        now = self.now()
        sealed = chain.seal(self.head, decide(self.state, command, now), command.caller, now)
        claim = None
        try:
            for event, entry in sealed:
                promises.check(self.state, event)
                changed = apply(self.state, event)
                self._pending.append(entry)
                self.head = entry.head
                self.changes.announce(event, changed)
                if changed:
                    claim = changed
                    self.meters.applied(event.data, claim)
        except Exception:
            self.fail("a decision was half applied")  # our own bug: store none of it
            raise
        if sealed:
            self._has_work.set()
        return claim

    async def settled(self) -> None:
        """Wait until all that the state shows at this moment is committed."""
        if self._failure:
            raise Unavailable(self._failure)
        if self.committed.position < self.head.position:
            future = asyncio.get_running_loop().create_future()
            self._waiters.append((self.head.position, future))
            await future

    async def run(self) -> None:
        """Append whatever has gathered, until that fails or we are cancelled."""
        try:
            while not self._failure:
                await (self._commit() if self._pending else self._idle())
            raise Unavailable(self._failure)
        except Unavailable as error:
            self.fail(str(error))
            raise
        finally:
            self.fail("the service is stopping")

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        for _, future in self._waiters:
            if not future.done():
                future.set_exception(Unavailable(self._failure))
        self._waiters.clear()
        self._has_work.set()
        self.changes.close()

    async def _commit(self) -> None:
        batch, self._pending = self._pending, []
        began = perf_counter()
        await self._appender.append(self.committed, batch)
        self.meters.committed(len(batch), perf_counter() - began)
        self.committed = batch[-1].head
        waiters, self._waiters = self._waiters, []
        for position, future in waiters:
            if position > self.committed.position:
                self._waiters.append((position, future))
            elif not future.done():
                future.set_result(None)

    async def _idle(self) -> None:
        self._has_work.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_work.wait(), IDLE_CHECK_SECONDS)
        if not self._pending:
            # Or a quiet leader would go on serving reads after losing its database.
            await self._appender.confirm(self.committed)
