"""Checks every task's device rules and every fence, and repairs what has drifted."""

import asyncio
import logging
from collections.abc import Sequence

from gpuledger.agent.cgroups.fence import Fence
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.tasks.supervisor import Supervisor
from gpuledger.agent.tasks.task import Task

INTERVALS_BETWEEN_CHECKS = 2
RAISE_AGAIN_SECONDS = 1

logger = logging.getLogger(__name__)


async def raise_fences(fences: Sequence[Fence], hardware: Hardware, synced: asyncio.Event) -> None:
    """Waits until `run` works, or an agent with a wrong token would lock everyone out."""
    await synced.wait()
    await asyncio.gather(*(_raise(fence, hardware) for fence in fences))
    await asyncio.Event().wait()


async def _raise(fence: Fence, hardware: Hardware) -> None:
    """Tries until it works, since the fence's cgroup may be gone for a while."""
    while True:
        try:
            fence.cancel_lift()
            fence.enforce(hardware.rules())
        except OSError as error:
            logger.error("cannot raise a fence", extra={"cgroup": fence.directory, "reason": error})
            await asyncio.sleep(RAISE_AGAIN_SECONDS)
        else:
            logger.info("fenced", extra={"cgroup": fence.directory})
            return


async def keep_repairing_rules(
    supervisor: Supervisor, hardware: Hardware, fences: Sequence[Fence], interval: float
) -> None:
    """Waits for neither the service nor the driver, so their failures cannot stop repairs."""
    failing: set[object] = set()
    while True:
        failed: set[object] = set()
        subjects: list[Task | Fence] = [*supervisor.live(), *filter(Fence.was_ever_raised, fences)]
        for subject in subjects:
            try:
                if not isinstance(subject, Fence):
                    subject.reconcile()
                elif drift := subject.enforce(hardware.rules()):
                    logger.warning(
                        "repaired a fence", extra={"cgroup": subject.directory, "drift": drift}
                    )
            except OSError as error:
                failed.add(subject)
                if subject not in failing:
                    logger.error("cannot check or repair rules", extra={"reason": error})
            await asyncio.sleep(0)
        failing = failed
        await asyncio.sleep(INTERVALS_BETWEEN_CHECKS * interval)
