"""Which devices a task may not open."""

from collections.abc import Collection
from typing import NamedTuple

from gpuledger.agent.discovery.cards import GPU_MINORS, NVIDIA_MAJOR, SIMULATED_MAJOR
from gpuledger.core.requests import Inventory


class Rules(NamedTuple):
    """Every GPU minor of `majors` is denied unless `allowed`. Other devices are left alone.

    Absent cards are denied too, so that one which appears later is not open to running tasks.
    """

    majors: tuple[int, ...]
    allowed: frozenset[tuple[int, int]]

    def denied(self) -> list[tuple[int, int]]:
        every = ((major, minor) for major in self.majors for minor in GPU_MINORS)
        return [device for device in every if device not in self.allowed]


def rules_for(inventory: Inventory, uuids: Collection[str]) -> Rules:
    simulated = any(gpu.simulated for gpu in inventory.gpus)
    return Rules(
        (NVIDIA_MAJOR, SIMULATED_MAJOR) if simulated else (NVIDIA_MAJOR,),
        frozenset(
            (SIMULATED_MAJOR if gpu.simulated else NVIDIA_MAJOR, gpu.minor)
            for gpu in inventory.gpus
            if gpu.uuid in uuids and gpu.minor is not None
        ),
    )
