"""Made-up GPUs, the same ones each time for one node name."""

import uuid

from gpuledger.core.requests import GpuReport, Inventory

_NAMESPACE = uuid.UUID("b7c1f0de-5a41-4d0e-9a53-6f1d2e8c7a90")


def inventory(node: str, count: int) -> Inventory:
    return Inventory(
        tuple(
            GpuReport(
                uuid=f"GPU-{uuid.uuid5(_NAMESPACE, f'{node}/{index}')}",
                minor=index,
                model="Simulated GPU",
                memory_mib=16384,
                simulated=True,
            )
            for index in range(count)
        )
    )
