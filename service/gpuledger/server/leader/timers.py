"""Timers: expires claims, wakes jobs, watches budgets, and marks silent nodes."""

import asyncio
import logging
from datetime import datetime, timedelta
from math import inf
from time import monotonic

from gpuledger.api.protocol import POLL_REPLY_SECONDS
from gpuledger.concurrency import first_to_end
from gpuledger.core.commands import CheckBudgets, Expire, MarkSilent
from gpuledger.core.decisions.claims import due
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.steps import chunks
from gpuledger.server import garbage_collection
from gpuledger.server.leader.writer import Writer
from gpuledger.server.metrics.loop_lag import LOOP_LAG
from gpuledger.store.database import Unavailable
from gpuledger.store.pacing import Pace

TICK_SECONDS = 0.25
BUDGET_TICK_SECONDS = 2
JOB_TICK_SECONDS = 1
STALL_SECONDS = 2.0
RETURN_SECONDS = 2  # for an agent to connect and report, once it has given up on a call
REPORT_SECONDS = 5  # how long waiters from before our start wait for agents' reports
SLICE_SECONDS = 0.002
NODES_IN_A_TICK = 2500  # a larger fleet is checked for silence less often
SCANNED_AT_ONCE, DECIDED_AT_ONCE = 256, 32

logger = logging.getLogger(__name__)


class Timers:
    """Nothing times out for one node timeout after we start or stall, as we missed calls then."""

    def __init__(self, writer: Writer, node_timeout: float) -> None:
        self.heartbeat_interval = min(node_timeout / 4, 10.0)
        # A node timeout must cover a poll, a second one that gets lost, and the agent's return.
        spare = node_timeout - POLL_REPLY_SECONDS - RETURN_SECONDS
        self.longest_spacing = min(max(spare / 2, 0), 20.0)
        self.pace = Pace(SLICE_SECONDS)  # not the readers' pace: upkeep goes first
        self._writer = writer
        self._node_timeout = node_timeout
        self._log_time_at_start: datetime = writer.state.time  # for nodes not seen in this term
        self._started_at = writer.now()
        self._alive_at: dict[str, float] = {}
        self._earlier_nodes = frozenset(writer.state.nodes)
        self._last_came_back = -inf
        self._responsive_since = self._last_tick = monotonic()
        self._unexpirable: set[str] = set()  # claims whose failure to expire is logged

    def note_alive(self, node: str) -> None:
        if node not in self._alive_at and node in self._earlier_nodes:
            self._last_came_back = monotonic()
        self._alive_at[node] = monotonic()

    def forget(self, node: str) -> None:
        self._alive_at.pop(node, None)

    async def run(self) -> None:
        self._responsive_since = self._last_tick = monotonic()
        with garbage_collection.accounting_for(self._writer.state):
            timers = self._tick(), self._expire(), self._mark_silent(), self._wake_jobs()
            await first_to_end(*timers, self._check_budgets(), LOOP_LAG.watch())

    async def _tick(self) -> None:
        writer = self._writer
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if not self._responsive_seconds():
                self._responsive_since = monotonic()
            self._last_tick = monotonic()
            if (
                writer.state.awaited.waiters_upto
                and self._responsive_seconds() >= self._report_timeout()
            ):
                writer.state.stop_awaiting_waiters()
                writer.serve_queue()

    def _responsive_seconds(self) -> float:
        """Seconds since our start or last stall. Check after each await, which can hide a stall."""
        now = monotonic()
        return 0 if now - self._last_tick > STALL_SECONDS else now - self._responsive_since

    def _may_time_out(self) -> bool:
        return self._responsive_seconds() >= self._node_timeout

    def _report_timeout(self) -> float:
        """Longer if the log is known to have lost events: one of them may have granted a waiter."""
        is_restored = any(b.noticed_at >= self._started_at for b in self._writer.state.breaks)
        return self._node_timeout if is_restored else min(self._node_timeout, REPORT_SECONDS)

    async def _expire(self) -> None:
        writer, state = self._writer, self._writer.state
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._unexpirable = set(filter(state.live, self._unexpirable))
            near = state.expiries.near(writer.now()) if self._may_time_out() else []
            async for scanned in self.pace(chunks(near, SCANNED_AT_ONCE)):
                found = due(state, self._expiry_of(scanned), writer.now())
                for some in chunks((claim.id for claim in found), DECIDED_AT_ONCE):
                    if self._may_time_out():
                        self._expire_each(some)
                        await writer.wait_for_commit()

    def _expire_each(self, claims: list[str]) -> None:
        """Expire in one decision, so the queue is offered all the room. If that fails, singly."""
        try:
            self._writer.submit(self._expiry_of(claims))
        except Unavailable:
            raise
        except Exception:
            if len(claims) > 1:
                for claim in claims:
                    self._expire_each([claim])
            elif claims[0] not in self._unexpirable:
                self._unexpirable.add(claims[0])
                logger.exception("a claim cannot be expired", extra={"claim": claims[0]})

    def _expiry_of(self, claims: list[str]) -> Expire:
        return Expire(SYSTEM, max(0, self._writer.clock.ahead_seconds()), claims)

    async def _wake_jobs(self) -> None:
        writer = self._writer
        while True:
            await asyncio.sleep(JOB_TICK_SECONDS)
            for job in writer.state.jobs.due(writer.now()):
                writer.state.note_job_change(job)
            writer.serve_queue()

    async def _check_budgets(self) -> None:
        writer = self._writer
        while True:
            await asyncio.sleep(BUDGET_TICK_SECONDS)
            async for some in self.pace(chunks(list(writer.state.spenders), DECIDED_AT_ONCE)):
                writer.submit(CheckBudgets(SYSTEM, some))

    async def _mark_silent(self) -> None:
        writer = self._writer
        while True:
            await asyncio.sleep(TICK_SECONDS * max(1, len(writer.state.nodes) / NODES_IN_A_TICK))
            names = list(writer.state.nodes) if self._may_time_out() else []
            async for some in self.pace(chunks(names, DECIDED_AT_ONCE)):
                if self._may_time_out() and (last_seen := self._newly_silent(some)):
                    logger.warning("nodes went silent", extra={"nodes": list(last_seen)})
                    writer.submit(MarkSilent(SYSTEM, last_seen))
                    await writer.wait_for_commit()

    def _newly_silent(self, names: list[str]) -> dict[str, datetime]:
        """The nodes among `names` that have just gone silent, and when each was last seen."""
        tick, last_seen = monotonic(), {}
        # After a takeover, a large fleet can take longer than a node timeout to get through.
        are_coming_back = tick - self._last_came_back < self.heartbeat_interval
        for name in names:
            alive_at = self._alive_at.get(name)
            if alive_at is not None and tick - alive_at <= self._node_timeout:
                continue
            if alive_at is None and are_coming_back:
                continue
            node = self._writer.state.nodes.get(name)
            if node and node.has_agent and not node.silent_since:
                last_seen[name] = (
                    self._log_time_at_start
                    if alive_at is None
                    else self._writer.now() - timedelta(seconds=tick - alive_at)
                )
        return last_seen
