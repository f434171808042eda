"""From the prolog's and the epilog's notes to jobs, kept until the service has them whole."""

import asyncio
import logging
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.agent import processes
from gpuledger.agent.errors import DiscoveryFailed
from gpuledger.agent.hardware import Hardware
from gpuledger.agent.journal import Journal
from gpuledger.agent.service import Service
from gpuledger.agent.slurm import gres, spool
from gpuledger.agent.slurm.spool import Note
from gpuledger.core.requests import MAX_JOBS, Job, Jobs

TICK_SECONDS = 0.2
RETRY_SECONDS = 5

logger = logging.getLogger(__name__)


class Seen(Struct, frozen=True):
    job: Job
    boot: str


class Observer:
    def __init__(self, directory: Path, journal: Journal, hardware: Hardware, node: str) -> None:
        self._directory = directory
        self._journal = journal
        self._hardware = hardware
        self._node = node
        self._seen = journal.recall("jobs", dict[str, Seen]) or {}
        # By Slurm's index. One whose card has failed, or whose device is gone, keeps its last.
        self._uuids = journal.recall("slurm-gpus", dict[str, str]) or {}
        self._has_asked = False
        self._changed, self._caught_up = asyncio.Event(), asyncio.Event()
        self._reading = asyncio.Lock()

    async def run(self) -> None:
        while True:
            await self.catch_up()
            await asyncio.sleep(TICK_SECONDS if self._caught_up.is_set() else RETRY_SECONDS)

    async def keep_telling(self, service: Service) -> None:
        """From a report on. Until the notes are read, a job left out might not be a lost one."""
        while True:
            await self._caught_up.wait()
            self._changed.clear()
            told = [seen.job for seen in self._seen.values()][:MAX_JOBS]
            await service.tell_jobs(Jobs(tuple(told)))
            is_cut_short = len(self._seen) > MAX_JOBS and any(job.ended_at for job in told)
            for job in told:
                if job.ended_at:
                    del self._seen[job.id]
            self._journal.remember("jobs", self._seen)
            if not is_cut_short:
                await self._changed.wait()

    def claim_of(self, uuid: str, user: str) -> str | None:
        jobs = (seen.job for seen in self._seen.values() if not seen.job.ended_at)
        return next((job.id for job in jobs if job.owner == user and uuid in job.gpus), None)

    async def catch_up(self) -> None:
        async with self._reading:
            try:
                await self._read_notes()
            except (DiscoveryFailed, OSError) as error:
                self._caught_up.clear()
                self._hardware.warn(f"Slurm's jobs wait to be recorded: {error}")
            else:
                self._caught_up.set()
                self._hardware.warn(None)

    async def _read_notes(self) -> None:
        notes, before = spool.notes(self._directory), dict(self._seen)
        if not self._has_asked or any(note.context == "prolog_slurmd" for _, note in notes):
            await self._ask_slurm()  # its gres.conf may have changed
        for _, note in notes:
            self._end_those_not_of(note.boot, note)
            self._take(note)
        self._end_those_not_of(processes.boot_id(), None)
        if self._seen != before:
            self._changed.set()
        if notes:
            self._journal.keep("jobs", self._seen)
        for path, _ in notes:
            path.unlink()

    def _take(self, note: Note) -> None:
        claim = note.claim(self._node)
        for seen in list(self._seen.values()):
            job = seen.job
            if job.task == note.task and not job.ended_at and job.began_at < note.at:
                # A second prolog means that it was requeued, and that its epilog never ran.
                is_epilog = note.context == "epilog_slurmd"
                ended = replace(job, ended_at=note.at, exit_status=note.exit_status)
                self._update(seen, ended if is_epilog else replace(ended, cause="lost"))
        if (
            note.context == "prolog_slurmd"
            and claim not in self._seen
            and (gpus := self._gpus(note))
        ):
            job = Job(claim, note.task, note.user, gpus, note.at, note.account)
            self._seen[claim] = Seen(job, note.boot)

    async def _ask_slurm(self) -> None:
        for index, files in enumerate(await gres.device_files()):
            if uuid := gres.uuid_of(files, self._hardware.inventory.gpus):
                self._uuids[str(index)] = uuid
        self._journal.remember("slurm-gpus", self._uuids)
        self._has_asked = True

    def _gpus(self, note: Note) -> tuple[str, ...]:
        found = {index: self._uuids.get(index) for index in filter(None, note.gpus.split(","))}
        if unknown := [index for index, uuid in found.items() if not uuid]:
            details = {"job": note.job, "indexes": unknown}
            logger.error("a job has GPUs that this agent does not manage", extra=details)
        return tuple(dict.fromkeys(filter(None, found.values())))

    def _end_those_not_of(self, boot: str, first_since: Note | None) -> None:
        latest = (
            min(processes.boot_time(), first_since.at) if first_since else processes.boot_time()
        )
        for seen in list(self._seen.values()):
            if seen.boot != boot and not seen.job.ended_at:
                ended_at = max(latest, seen.job.began_at)
                self._update(seen, replace(seen.job, ended_at=ended_at, cause="reboot"))

    def _update(self, seen: Seen, job: Job) -> None:
        self._seen[job.id] = replace(seen, job=job)
