"""What the service has yet to store about a task: its containers, exits, incidents and release."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from gpuledger.agent.journal.task_record import TaskRecord
from gpuledger.agent.service.client import Service
from gpuledger.api.agent_paths import EXIT_REPLY_SECONDS
from gpuledger.api.requests.claims import ReleaseRequest
from gpuledger.client.errors import CallFailed, Refused
from gpuledger.concurrency import within

RETRY_SECONDS = 0.5
LATE_SECONDS = 2  # a release that is sent later than this carries the time of the end

logger = logging.getLogger(__name__)


class TaskReports:
    def __init__(self, record: TaskRecord, service: Service, save: Callable[[], None]) -> None:
        self.is_released = False
        self.release_tried = asyncio.Event()
        self._record, self._service, self._save = record, service, save
        self._sending = asyncio.Lock()

    async def send(self) -> None:
        """Sends the backlog in order, and stops at the first call that fails."""
        async with self._sending:
            while backlog := self._record.next_unreported():
                try:
                    await self._service.report_on_claim(self._record.claim.id, backlog[0])
                except CallFailed as error:
                    if not (isinstance(error, Refused) and error.status == 409):  # 409: released
                        return
                del backlog[0]
                if not self.is_released:
                    self._save()

    async def send_shielded(self) -> None:
        await asyncio.shield(self.send())  # a cancelled call could be sent twice

    async def try_to_send(self) -> None:
        """For callers that must answer `run` in time, whatever the service does."""
        with suppress(TimeoutError, CallFailed):
            await within(EXIT_REPLY_SECONDS, self.send_shielded())

    async def release(self, before: Callable[[], Awaitable[None]], seen_to_end: float) -> None:
        """Returns once the service has stored it. `seen_to_end` is on the monotonic clock."""
        record = self._record
        while not self.is_released:
            await self.send()
            try:
                await before()
                is_late = monotonic() - seen_to_end > LATE_SECONDS
                await self._service.release(record.claim.id, _request(record, is_late))
                self.is_released = True
            except CallFailed as error:
                status = error.status if isinstance(error, Refused) else None
                if status in (404, 409) and record.assigned:  # a restore lost it, or its start
                    self._service.report_wanted.set()
                self.is_released = status == 404 and not record.assigned
            self.release_tried.set()
            if not self.is_released:
                await asyncio.sleep(RETRY_SECONDS)
        logger.info("released", extra={"claim": record.claim.id, "cause": record.cause})


def _request(record: TaskRecord, is_late: bool) -> ReleaseRequest:
    claim = record.claim
    return ReleaseRequest(
        reason="; ".join(filter(None, [record.note, record.left_behind])) or None,
        cause=record.cause,
        exit_status=claim.exit_status,
        occurred_at=claim.ended_at if is_late else None,
        summary=claim.summary,
        last_seen_at=claim.last_seen_at,
        signal=claim.signal,
        out_of_memory=claim.out_of_memory,
        stopped_for=claim.stopped_for,
    )
