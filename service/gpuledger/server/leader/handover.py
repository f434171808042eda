"""Hands the lead to a follower when the leader reaches Postgres but callers cannot reach it.

Both sides must agree. A follower asks for the lead if it has callers and cannot reach the leader.
The leader steps down only if it has had no call itself for QUIET_SECONDS.
"""

import asyncio
from contextlib import suppress
from math import inf
from time import monotonic

import aiohttp

from gpuledger.concurrency import end
from gpuledger.server.http.admission import Admission
from gpuledger.store.database import Database, Unavailable

QUIET_SECONDS = 6  # longer than a small fleet's gap between heartbeats
CALLERS_SECONDS = 15  # a follower counts as having callers for this long after a call
PROBE_SECONDS = 1
FAILED_PROBES = 3
STEP_DOWN_PAUSE_SECONDS = 2  # gives the follower time to take the lock
COOLDOWN_SECONDS = 300


class SteppedDown(Unavailable):
    pass


class Handover:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._called_at = -inf
        # Services that can never reach each other must not pass the lead back and forth. So after
        # stepping down, we do not ask for the lead until we reach a leader or this time passes. We
        # still step down if the lock falls to us again.
        self._cooldown_until = 0.0
        self._probing: asyncio.Task[None] | None = None
        self._probed_url: str | None = None
        self._failures = 0
        self._is_asking = False

    def note_caller(self) -> None:
        self._called_at = monotonic()

    async def step_as_follower(self, leader_url: str | None) -> None:
        """Ask for the lead, or stop asking. Never waits for a probe: that would slow a takeover."""
        has_callers = monotonic() - self._called_at < CALLERS_SECONDS
        in_cooldown = monotonic() < self._cooldown_until
        must_probe = has_callers or in_cooldown
        if leader_url != self._probed_url or not must_probe:
            await self.stop_probing()
        if leader_url and must_probe and not self._probing:
            self._probing = asyncio.create_task(self._probe(leader_url))
            self._probed_url = leader_url
        asking = self._failures >= FAILED_PROBES and not in_cooldown
        if asking or self._is_asking:
            with suppress(Unavailable):
                await self._database.ask_for_lead(asking)
                self._is_asking = asking

    async def stop_probing(self) -> None:
        if self._probing:
            await end(self._probing)
        self._probing, self._probed_url, self._failures = None, None, 0

    async def watch_as_leader(self, admission: Admission) -> None:
        """Raise SteppedDown once we have no callers and a follower asks for the lead."""
        await self.stop_probing()
        calls, last_call_at = admission.total_admitted, monotonic()
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            if calls != admission.total_admitted:
                calls, last_call_at = admission.total_admitted, monotonic()
            if monotonic() < last_call_at + QUIET_SECONDS:
                continue
            is_asked = False
            with suppress(Unavailable):  # the writer detects a failed database
                is_asked = await self._database.is_lead_asked_for()
            if is_asked and calls == admission.total_admitted:
                self._cooldown_until = monotonic() + COOLDOWN_SECONDS
                raise SteppedDown(
                    "we hear no caller, and a follower that has callers cannot reach us"
                )

    async def _probe(self, url: str) -> None:
        # Any answer shows that the leader is reachable. Nothing secret is sent, so no CA is needed.
        connector = aiohttp.TCPConnector(ssl=False, force_close=True)
        timeout = aiohttp.ClientTimeout(total=PROBE_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            while True:
                try:
                    async with session.get(f"{url}/healthz", allow_redirects=False) as answer:
                        is_reached = answer.status < 500  # a 5xx is a proxy's answer
                except (aiohttp.ClientError, OSError, ValueError):
                    is_reached = False
                self._failures = 0 if is_reached else self._failures + 1
                if is_reached:
                    self._cooldown_until = 0
                await asyncio.sleep(PROBE_SECONDS)
