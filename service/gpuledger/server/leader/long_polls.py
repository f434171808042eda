"""Wakes long polls. Each poll waits on one topic: the log, a claim, a job or assignments."""

import asyncio
from math import ceil

from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Event
from gpuledger.core.model.claim import Claim

LOG = ("log", "")
ASSIGNMENTS = ("node", "")
# Polls that time out within one tick are answered together, after one round trip to the database.
TICK_SECONDS = 0.01

Topic = tuple[str, str]


def of_node(name: str | None) -> Topic:
    return ("node", name) if name else ASSIGNMENTS


def of_claim(claim: str) -> Topic:
    return ("claim", claim)


def of_job(job: str) -> Topic:
    """Its polls wake when the job, or one of its members, gets its outcome."""
    return ("job", job)


class LongPolls:
    def __init__(self, position: int) -> None:
        self.closed = False
        self._position = position
        self._start = position  # topics with no recorded change count as changed here
        self._changed_at: dict[Topic, int] = {}
        self._polls: dict[Topic, set[asyncio.Future[None]]] = {}

    def is_unchanged(self, topic: Topic, since: int | None) -> bool:
        """False for a position ahead of the log: its caller saw it before a restore."""
        changed_at = self._changed_at.get(topic, self._start)
        return since is not None and changed_at <= since <= self._position

    def notify(self, event: Event, claim: Claim | None) -> None:
        self._position = event.position
        self._wake(LOG)
        fact = event.data
        if claim:
            self._wake(of_claim(claim.id))
            if not claim.is_granted:
                return
            node = claim.node
        elif isinstance(fact, ev.HoldPlaced | ev.HoldLifted):
            node = fact.node
        else:
            if isinstance(fact, ev.JobAttemptEnded | ev.JobStopped | ev.JobEnded):
                self._wake(of_job(fact.job))
            if isinstance(fact, ev.NodeRemoved) and of_node(fact.node) in self._changed_at:
                self._start = max(self._start, self._changed_at.pop(of_node(fact.node)))
            if _changes_claims_anywhere(fact):
                self._start, self._changed_at = event.position, {}
            return
        for topic in (of_node(node), ASSIGNMENTS):
            self._changed_at[topic] = event.position
            self._wake(topic)

    async def wait(self, topic: Topic, seconds: float) -> None:
        """Return at the topic's next event, after `seconds`, or when the term ends."""
        if self.closed or seconds <= 0:
            return
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        polls = self._polls.setdefault(topic, set())
        polls.add(future)
        # Most polls time out, and asyncio.timeout would raise two exceptions for each.
        ticks = ceil((loop.time() + seconds) / TICK_SECONDS)
        alarm = loop.call_at(ticks * TICK_SECONDS, _resolve, future)
        try:
            await future
        finally:
            alarm.cancel()
            polls.discard(future)
            if not polls and self._polls.get(topic) is polls:
                del self._polls[topic]

    def close(self) -> None:
        self.closed = True
        for topic in list(self._polls):
            self._wake(topic)

    def _wake(self, topic: Topic) -> None:
        for future in self._polls.pop(topic, ()):
            _resolve(future)


def _changes_claims_anywhere(fact: ev.Fact) -> bool:
    """The clock moves every claim's times, and a lost job that is back gives claims its file."""
    is_lost_job = isinstance(fact, ev.JobSubmitted) and bool(fact.running)
    return is_lost_job or isinstance(fact, ev.ClockStepped | ev.ClockSetBack)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
