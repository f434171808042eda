"""The warnings that `run` long-polls for, and prints while its command runs."""

import asyncio

from gpuledger.api.agent_paths import WARNING_REPLY_SECONDS
from gpuledger.api.agent_socket import Warned
from gpuledger.concurrency import within


class Warnings:
    def __init__(self) -> None:
        self.latest = Warned(0, None)
        self._added = asyncio.Event()

    def add(self, warning: str | None) -> None:
        self.latest = Warned(self.latest.number + 1, warning)
        self._added.set()
        self._added = asyncio.Event()

    async def wait_for_next(self, after: int | None) -> bool:
        """False on a timeout. Without `after`, as from an older `run`, old ones are skipped."""
        if after in (None, self.latest.number):
            try:
                await within(WARNING_REPLY_SECONDS, self._added.wait())
            except TimeoutError:
                return False
        return True
