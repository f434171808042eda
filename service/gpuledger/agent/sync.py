"""Keeps the service and this node in sync: a full report, and then one long poll after another."""

import asyncio
import logging
import random
from contextlib import suppress
from time import monotonic

from msgspec.structs import asdict

from gpuledger.agent.errors import CannotStart
from gpuledger.agent.jobs.launcher import JobLauncher
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.monitoring.monitor import Monitor
from gpuledger.agent.observers.observer import Observer
from gpuledger.agent.service.client import Service
from gpuledger.agent.tasks.supervisor import Supervisor
from gpuledger.api.requests.reports import Checkpoint, HeartbeatReport, Poll, Report
from gpuledger.api.views.fleet import Polled, Pulse
from gpuledger.client.errors import CallFailed, Refused, Unreachable
from gpuledger.concurrency import first_to_end, within

RETRY_SECONDS = 0.5
SYNC_WAIT_SECONDS = 3
FRESH_SECONDS = 5  # between readings, unless the fleet is so large that the service asks for more
# Changes come in bursts, such as a command's reserve and assign. After this pause one call covers
# the rest of a burst, and that call does not hold up the command's start.
GATHER_SECONDS = 0.05

logger = logging.getLogger(__name__)


def heartbeat_pause(pulse: Pulse) -> float:
    return max(min(pulse.interval, FRESH_SECONDS), pulse.spacing) * random.uniform(0.8, 1)


def first_pause(pulse: Pulse) -> float:
    """Agents that return together, as after a takeover, would otherwise go on calling in waves."""
    return heartbeat_pause(pulse) * random.random()


class ServiceSync:
    def __init__(
        self,
        service: Service,
        journal: Journal,
        supervisor: Supervisor,
        monitor: Monitor,
        observer: Observer | None,
        jobs: JobLauncher,
    ) -> None:
        self._jobs = jobs
        self.observer = observer
        self.synced = asyncio.Event()
        self._service = service
        self._journal = journal
        self._supervisor = supervisor
        self._monitor = monitor
        self.trouble: str | None = None  # why the agent is out of sync
        self._ever_reported = False

    async def require_synced(self) -> None:
        """Waits out a restart of the service, but raises Unreachable in a longer outage."""
        with suppress(TimeoutError):
            await within(SYNC_WAIT_SECONDS, self.synced.wait())
        if not self.synced.is_set():
            raise Unreachable(self.trouble or "the service has not answered yet")

    async def run(self) -> None:
        while True:
            try:
                await self._report_and_follow()
            except CallFailed as error:
                if isinstance(error, Refused) and self._is_fatal(error):
                    raise CannotStart(f"the service refuses this agent: {error}") from None
                self._note_trouble(error)
            except OSError as error:  # such as running out of descriptors
                self._note_trouble(error)
            self.synced.clear()
            await asyncio.sleep(RETRY_SECONDS * random.uniform(0.2, 1))  # so agents retry apart

    async def _report_and_follow(self) -> None:
        """Sends a full report, and stays in sync until another is needed or a call fails."""
        report = self._supervisor.report(self._monitor.outside)
        try:
            pulse = await self._report(report)
        except Refused as error:
            if error.problem.kind not in ("conflict", "invalid", "too-large"):
                raise
            # The node takes no new claims, but its running tasks must still be able to end.
            self._note_trouble(error)
            polled = await self._poll(HeartbeatReport())
            self._supervisor.follow(polled, ())
            await asyncio.sleep(min(polled.interval, 2))
            return
        if self.trouble or not self._ever_reported:
            logger.info("in step with the service", extra={"position": pulse.position})
        self.trouble, self._ever_reported = None, True
        self.synced.set()

        self._accept(pulse)
        observing = [self.observer.keep_reporting(self._service)] if self.observer else []
        loops = self._follow_claims(pulse), self._send_changes(report, pulse.interval)
        await first_to_end(*loops, self._service.report_wanted.wait(), *observing)

    async def _follow_claims(self, pulse: Pulse) -> None:
        """Each poll is a heartbeat too, and lasts until the next readings are due."""
        running, due = self._supervisor.live(), monotonic() + first_pause(pulse)
        assignments = polled = await self._poll(self._monitor.heartbeat())
        # A service that still wants our report may run on a backup, so it is not obeyed.
        while self._accept(polled) and self._supervisor.follow(assignments, running):
            self._jobs.follow(assignments.claims)
            if polled.changed:
                await asyncio.sleep(GATHER_SECONDS)
            readings = HeartbeatReport()
            if not polled.changed or monotonic() >= due:
                readings, due = self._monitor.heartbeat(), monotonic() + heartbeat_pause(polled)
            running = self._supervisor.live()
            polled = await self._poll(readings, polled.position, due - monotonic())
            if polled.changed:
                assignments = polled

    async def _send_changes(self, reported: Report, interval: float) -> None:
        """Sends what cannot wait for the next poll, or does not fit in one."""
        urgent = self._monitor.has_urgent_work
        while True:
            is_urgent = urgent.is_set()
            urgent.clear()
            report = self._supervisor.report(self._monitor.outside)
            if (report.inventory, report.fences) != (reported.inventory, reported.fences):
                await self._report(report)
                reported = report
            if is_urgent and not self._accept(await self._heartbeat()):
                return
            for task in list(self._supervisor.tasks.values()):
                await task.reports.send()
            with suppress(TimeoutError):
                await within(min(interval, FRESH_SECONDS), urgent.wait())
                await asyncio.sleep(GATHER_SECONDS)

    async def _report(self, report: Report) -> Pulse:
        pulse = await self._service.report(report)
        self._supervisor.fences.note_reported(report.fences)
        self._supervisor.revocations.add(pulse.revoked)
        return pulse

    async def _poll(
        self, readings: HeartbeatReport, after: int | None = None, wait: float = 0
    ) -> Polled:
        supervisor, wait = self._journal.supervisor_id, max(0, round(wait, 3))
        poll = Poll(**asdict(readings), supervisor=supervisor, after=after, wait=wait)
        polled = await self._service.poll(poll)
        self._supervisor.revocations.add(polled.revoked)
        return polled

    async def _heartbeat(self) -> Pulse:
        pulse = await self._service.heartbeat(self._monitor.heartbeat())
        self._supervisor.revocations.add(pulse.revoked)
        return pulse

    def _is_fatal(self, refusal: Refused) -> bool:
        """Only at start-up. With tasks running, a refused token may only mean a restored backup."""
        bad_token = refusal.status in (401, 403) and not self._supervisor.tasks
        return not self._ever_reported and (bad_token or refusal.problem.kind == "node-taken")

    def _accept(self, answer: Pulse) -> bool:
        """False if the service wants a report. Its log may differ, so our checkpoint is kept."""
        if not answer.report_needed:
            self._journal.note_checkpoint(Checkpoint(answer.position, answer.hash, answer.time))
        return not answer.report_needed

    def _note_trouble(self, error: Exception) -> None:
        if str(error) != self.trouble:
            logger.warning("out of step with the service; tasks run on", extra={"reason": error})
        self.trouble = str(error)
