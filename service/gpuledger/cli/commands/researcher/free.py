"""`gpuledger status --free`, and its choice of GPUs by model and memory."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from gpuledger.api.views.fleet import Fleet, GpuView, NodeView
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.cli.gpu_filter import accepting
from gpuledger.cli.output.formatting import gpu_name, show_model
from gpuledger.cli.output.printing import count, print_table, say


def matching(fleet: Fleet, models: tuple[str, ...], min_memory_mib: int | None) -> Fleet:
    """The GPUs that a claim with these options would accept."""
    accepts = accepting((gpu for node in fleet.nodes for gpu in node.gpus), models, min_memory_mib)
    return _narrowed(fleet, lambda node: list(filter(accepts, node.gpus)))


def obtainable(fleet: Fleet, at_least: int) -> Fleet:
    """The free GPUs that are kept for no waiter, where a node has so many of one model."""

    def free(node: NodeView) -> list[GpuView]:
        gpus = [
            gpu
            for gpu in node.gpus
            if gpu.state == "free" and not (gpu.reason or gpu.kept_for)
            if not outside_scheduler(node)
            if at_least == 1 or not gpu.parent
        ]
        alike = Counter(gpu.model for gpu in gpus)
        return [gpu for gpu in gpus if alike[gpu.model] >= at_least]

    return _narrowed(fleet, free)


def print_free(fleet: Fleet) -> None:
    groups: dict[tuple[object, ...], list[GpuView]] = {}
    for gpu in (gpu for node in fleet.nodes for gpu in node.gpus):
        groups.setdefault((gpu.node, gpu.model, gpu.memory_mib, gpu.project), []).append(gpu)
    rows = [_row(gpus) for gpus in sorted(groups.values(), key=len, reverse=True)]
    print_table(("NODE", "FREE", "MODEL", "MEMORY", "GPUS", "NOTE"), rows, ("GPUS",))
    if not rows:
        say("No node has such GPUs free now.")
    if fleet.waiting:
        say(f"{count(fleet.waiting, 'claim')} waiting. GPUs that are kept for one are left out.")


def _row(gpus: list[GpuView]) -> list[object]:
    first = gpus[0]
    return [
        first.node,
        len(gpus),
        show_model(first.model, first.simulated),
        first.memory_mib and f"{first.memory_mib:,} MiB",
        gpu_name(first.node, *(gpu.index for gpu in gpus)),
        first.project and f"set aside for {first.project}",
    ]


def _narrowed(fleet: Fleet, keep: Callable[[NodeView], list[GpuView]]) -> Fleet:
    nodes = [replace(node, gpus=gpus) for node in fleet.nodes if (gpus := keep(node))]
    held = {claim for node in nodes for gpu in node.gpus for claim in gpu.claims}
    return replace(fleet, nodes=nodes, claims=[c for c in fleet.claims if c.id in held])
