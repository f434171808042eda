"""The loops that read the prolog's and epilog's notes, check with Slurm, and report the jobs."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.journal.task_record import UsageTotals
from gpuledger.agent.observers.observer import Owner
from gpuledger.agent.observers.reporter import Reporter
from gpuledger.agent.observers.slurm import spool
from gpuledger.agent.observers.slurm.controller import Controller
from gpuledger.agent.observers.slurm.node import SlurmNode
from gpuledger.agent.observers.slurm.programs import NoAnswer
from gpuledger.agent.observers.slurm.records import JobRecords
from gpuledger.agent.observers.slurm.tracker import Tracker
from gpuledger.agent.service.client import Service
from gpuledger.agent.system import processes
from gpuledger.agent.system.processes import Process
from gpuledger.api.agent_socket import Trouble
from gpuledger.api.requests.reports import ObservedJob
from gpuledger.concurrency import first_to_end
from gpuledger.core.model.fields import EPOCH, Scheduler

TICK_SECONDS = 0.2
RETRY_SECONDS = 5
CHECK_SECONDS = 15


class SlurmObserver:
    scheduler: Scheduler = "slurm"

    def __init__(self, directory: Path, journal: Journal, hardware: Hardware, node: str) -> None:
        self._directory = directory
        self._hardware = hardware
        self._records, self._slurm = JobRecords(journal), Controller()
        self._node = SlurmNode(journal, hardware, node)
        self._tracker = Tracker(directory, self._records, self._node, self._slurm)
        self._asked_at = EPOCH  # when Slurm was last asked how completing jobs ended
        self._searched: object = None  # the GRES in use and the jobs, at the last full search
        self._reporter = Reporter(self._records)
        self._caught_up = self._reporter.caught_up
        self.troubles: tuple[Trouble, ...] = ()

    async def run(self) -> None:
        await first_to_end(self._keep_reading(), self._keep_checking())

    async def keep_reporting(self, service: Service) -> None:
        await self._reporter.keep_reporting(service)

    async def owner_of(self, uuid: str, process: Process) -> Owner | None:
        uid = process.uid()
        claim = uid is not None and self._claim_of(uuid, await processes.login_of(uid))
        return Owner(claim, None) if claim else None

    def measured(self) -> list[tuple[ObservedJob, UsageTotals]]:
        return []

    def _claim_of(self, uuid: str, user: str) -> str | None:
        jobs = (job for job in self._records.jobs() if not job.ended_at)
        return next((job.id for job in jobs if job.owner == user and uuid in job.gpus), None)

    async def catch_up(self) -> None:
        async with self._changing():
            await self._read_notes()

    async def _keep_reading(self) -> None:
        while True:
            await self.catch_up()
            await asyncio.sleep(TICK_SECONDS if self._caught_up.is_set() else RETRY_SECONDS)

    async def _keep_checking(self) -> None:
        while True:
            await self._caught_up.wait()
            with suppress(NoAnswer):
                # Outside the lock, so that a silent Slurm does not delay the reading of notes.
                in_use = await self._slurm.in_use(self._node.name)
                async with self._changing():
                    await self._read_notes()
                    await self._check(in_use)
            await asyncio.sleep(CHECK_SECONDS * random.uniform(0.6, 1))  # so nodes ask apart

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._reporter.changing():
            yield
        failure, fix = self._reporter.failure, "the agent retries by itself"
        problem = f"Slurm's jobs wait to be recorded: {failure}"
        self.troubles = (Trouble(problem, fix),) if failure else ()
        self._hardware.warn(*map(str, self.troubles))

    async def _read_notes(self) -> None:
        notes = spool.notes(self._directory)
        await self._tracker.apply_notes([note for _, note in notes])
        self._records.save()
        for path, _ in notes:
            path.unlink()
        now, last = datetime.now(UTC), self._asked_at
        for run in self._records.running().values():
            # Ask often at first, then less often: a site's own epilog can take minutes.
            if run.epilog and abs(now - last) > abs(now - run.epilog.at) / 3:
                self._asked_at = now
                await self._tracker.review(run)

    async def _check(self, in_use: str | None) -> None:
        seen = (in_use, set(self._records.running()))
        if in_use is not None and seen != self._searched:
            with suppress(NoAnswer):
                if await self._tracker.find_missed() and not self._slurm.trouble:
                    self._searched = seen
        for run in self._records.running().values():
            await self._tracker.review(run)
