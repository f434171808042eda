"""Leadership: follow the log until the lock is ours, then serve; on any failure, start over."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gpuledger import __version__
from gpuledger.core.chain import Head
from gpuledger.core.commands import StartLeading
from gpuledger.core.fold import Fold
from gpuledger.core.readings import Readings
from gpuledger.core.records import SYSTEM
from gpuledger.core.requests import Checkpoint
from gpuledger.jobs import end
from gpuledger.server.admission import Admission
from gpuledger.server.derived import Derived
from gpuledger.server.queue_keeper import QueueKeeper
from gpuledger.server.seats import Seats
from gpuledger.server.timers import Timers
from gpuledger.server.writer import Clock, Writer, wall_clock
from gpuledger.store import log
from gpuledger.store.database import Appender, Database, Misconfigured, NotLeader, Unavailable
from gpuledger.store.migrate import migrate
from gpuledger.store.replay import catch_up

RETRY_SECONDS = 0.15
LIFE_SIGN_SECONDS = 0.5
FOLLOW_SECONDS = 2  # at a stretch, so that a slow read never keeps us from trying the lock

logger = logging.getLogger(__name__)


class Elsewhere(NotLeader):
    """We follow, and know where the leader is."""

    def __init__(self, url: str) -> None:
        super().__init__(f"the leader is at {url}")
        self.url = url


@dataclass(frozen=True)
class Term:
    """One unbroken spell as leader, and all that ends with it."""

    database: Database
    writer: Writer
    timers: Timers
    derived: Derived
    seats: Seats
    keeper: QueueKeeper
    admission: Admission


class Leader:
    def __init__(
        self,
        database: Database,
        node_timeout: float,
        clock: Clock = wall_clock,
        placement: str = "least-waste",
        grace: float = 30,
        url: str | None = None,
    ) -> None:
        self._url = url
        self._followed: Fold | None = None
        self._elsewhere: str | None = None
        self._placement = placement
        self._grace = grace
        self.has_led = asyncio.Event()
        self._database = database
        self._node_timeout = node_timeout
        self._clock = clock
        self._term: Term | None = None
        self._why_not = "the service is starting"
        self._acknowledged: Checkpoint | None = None

    def term(self) -> Term:
        if self._term is None:
            raise Elsewhere(self._elsewhere) if self._elsewhere else Unavailable(self._why_not)
        return self._term

    def end_long_polls(self) -> None:
        if self._term:
            self._term.writer.changes.close()

    async def run(self) -> None:
        """Lead whenever we can. Raises only what waiting cannot cure, such as a damaged log."""
        while True:
            try:
                async with self._database.lead(serving=True) as appender:
                    self._elsewhere, self._why_not = None, "the service is starting"
                    await self._serve(await _showing_life(appender, self._prepare(appender)))
            except (Unavailable, Misconfigured) as error:
                # A database that vanishes under a running service is probably being restored.
                if isinstance(error, Misconfigured) and not (
                    self.has_led.is_set() or self._followed
                ):
                    raise
                if str(error) != self._why_not:
                    logger.warning("not leading", extra={"reason": error})
                self._why_not = str(error)
                self._elsewhere = await self._follow() if isinstance(error, NotLeader) else None
            await asyncio.sleep(RETRY_SECONDS)

    async def _follow(self) -> str | None:
        """Keep a state warm for the takeover. Returns the leader's URL, if it has one."""
        with suppress(Unavailable, TimeoutError):  # the leader may have yet to make the tables
            async with asyncio.timeout(FOLLOW_SECONDS if self._followed else None):
                self._followed = await catch_up(self._database, self._followed)
        url = self._followed.state.leader_url if self._followed else None
        return None if url == self._url else url

    async def _prepare(self, appender: Appender) -> Term:
        await migrate(self._database)
        fold, self._followed = self._followed, None
        fold = await catch_up(self._database, fold, save=True)
        writer = Writer(appender, fold, self._clock, self._grace)
        writer.state.search.policy = self._placement
        timers = Timers(writer, self._node_timeout)
        writer.state.await_reports()
        writer.state.readings = Readings(monotonic)
        lost = self._acknowledged
        if lost and await log.holds(self._database, Head(lost.position, bytes.fromhex(lost.hash))):
            lost = None
        if lost:
            logger.error("the log has lost acknowledged events", extra={"had": lost.position})
        writer.submit(StartLeading(SYSTEM, __version__, lost, self._url))
        return Term(
            self._database,
            writer,
            timers,
            Derived(self._database, writer),
            Seats(self._node_timeout),
            QueueKeeper(writer),
            Admission(),
        )

    async def _serve(self, term: Term) -> None:
        writer = term.writer
        jobs = [asyncio.create_task(writer.run())]
        try:
            # Once leader.started is committed, no earlier leader's append can succeed.
            await writer.settled()
            jobs += [
                asyncio.create_task(job.run()) for job in (term.timers, term.derived, term.keeper)
            ]
            self._term, self._why_not = term, "the service is stopping"
            self.has_led.set()
            details = {"database": self._database.name, "position": writer.head.position}
            logger.info("leading", extra=details)
            # Not gather, which would cancel the jobs before we do. A second cancellation cuts
            # short SQLAlchemy's closing of a connection, and the process then never exits.
            ended, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            if self._term:
                position, hash_ = writer.committed
                self._acknowledged = Checkpoint(position, hash_.hex(), writer.now())
            self._term = None
            await end(*jobs)


async def _showing_life(appender: Appender, preparing: Coroutine[Any, Any, Term]) -> Term:
    """A long replay must not be taken for a freeze. Once the writer runs, its calls show life."""
    task = asyncio.create_task(preparing)
    try:
        while not task.done():
            await appender.show_life()
            await asyncio.wait([task], timeout=LIFE_SIGN_SECONDS)
        return task.result()
    finally:
        await end(task)
