"""Follows the node's claims of jobs: has each started, and gives back those that cannot be."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuledger.agent.jobs.runners import Runners
from gpuledger.agent.service.client import Service
from gpuledger.agent.tasks.task import Task
from gpuledger.agent.tasks.task_reports import RETRY_SECONDS
from gpuledger.api.job_endings import NODE_FAULTS
from gpuledger.api.requests.claims import RunnerReport
from gpuledger.api.requests.jobs import JobRequest
from gpuledger.api.runner_messages import Launch, NotStarted
from gpuledger.api.views.claims import ClaimView
from gpuledger.client.errors import CallFailed
from gpuledger.concurrency import end

logger = logging.getLogger(__name__)


class JobLauncher:
    def __init__(
        self, service: Service, tasks: Mapping[str, Task], runners: Runners | None, socket: Path
    ) -> None:
        """Without `runners`, the agent takes no new jobs, but still looks after running ones."""
        self._service, self._tasks, self._runners = service, tasks, runners
        self._socket = str(socket.absolute())
        self._work: dict[tuple[str, str], asyncio.Task[None]] = {}  # by its kind and its subject

    def follow(self, claims: list[ClaimView]) -> None:
        """Start the work that these claims call for, and cancel what they no longer do."""
        wanted = set()
        for claim in claims:
            task = self._tasks.get(claim.id)
            if claim.attempt and claim.state == "reserved":
                wanted.add(key := ("start", claim.id))
                if key not in self._work:
                    self._begin(key, self._start(claim))
            elif claim.attempt and not claim.job_file and task and task.record.job:
                wanted.add(key := ("submit", claim.attempt.job))
                if key not in self._work:
                    self._begin(key, self._submit_again(task.record.job, claim.owner))
        for key in self._work.keys() - wanted:
            self._work.pop(key).cancel()

    async def close(self) -> None:
        await end(*self._work.values())
        if self._runners:
            self._runners.close()

    def _begin(self, key: tuple[str, str], work: Coroutine[Any, Any, None]) -> None:
        async def forget_when_done() -> None:
            await work
            await asyncio.sleep(RETRY_SECONDS)  # for a view that was made before the work was done
            del self._work[key]

        self._work[key] = asyncio.create_task(forget_when_done())

    async def _start(self, claim: ClaimView) -> None:
        refusal = None if claim.id in self._tasks else await self._run(claim)
        if refusal and refusal.report.code in NODE_FAULTS:
            details = {"claim": claim.id, "owner": claim.owner, "code": refusal.report.code}
            logger.warning("cannot start a job", extra={**details, "reason": refusal.detail})
        while claim.id not in self._tasks:  # a task releases its own claim
            if await self._service.give_back(claim.id, refusal.report if refusal else None):
                return
            await asyncio.sleep(RETRY_SECONDS)

    async def _run(self, claim: ClaimView) -> NotStarted | None:
        if not (self._runners and claim.attempt and claim.job_file and claim.reserved_at):
            return None
        try:
            launch = Launch(
                claim=claim.id,
                owner=claim.owner,
                task=claim.task,
                attempt=claim.attempt,
                file=claim.job_file,
                age_seconds=(claim.reserved_at - claim.job_file.submitted_at).total_seconds(),
                gpus=len(claim.gpus),
                gang=claim.gang or claim.id,
                worker=int(claim.worker or 0),
                nodes=claim.nodes,
                node=self._service.node,
                address=await self._service.own_address() if claim.gang else "",
                socket=self._socket,
            )
            return await self._runners.start(launch)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            return NotStarted(RunnerReport("runner_failed"), str(error))

    async def _submit_again(self, request: JobRequest, owner: str) -> None:
        """A restore has lost a job that runs here. Its markers keep any member from rerunning."""
        claim = replace(request.claim, wait=True)
        request = replace(request, claim=claim, after=None, timeout=None)
        while True:
            try:
                await self._service.submit(request, owner)
                break
            except CallFailed as error:
                if not error.is_passing:
                    details = {"job": request.id, "reason": error}
                    logger.warning("cannot submit a lost job again", extra=details)
                    break
            await asyncio.sleep(RETRY_SECONDS)
        await asyncio.Event().wait()  # once is enough, until the job is known or its task ends
