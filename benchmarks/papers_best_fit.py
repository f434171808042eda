"""Best fit as Weng et al. define it, sharing no code with the product.

It checks the fill test itself: on the same arrivals it should give the published figure.
"""

from dataclasses import dataclass

from harness import alibaba

MOST_CPUS, MOST_GPU_MILLI = 128, 8000  # of any node


@dataclass
class Node:
    model: str
    cpus: float
    mem: float
    free: list  # thousandths of each GPU


def allocated(arrivals):
    nodes = [
        Node(node["gpus"][0]["model"], **node["resources"], free=[1000] * len(node["gpus"]))
        for node in alibaba.nodes().values()
    ]
    capacity = sum(sum(node.free) for node in nodes)
    for task in arrivals:
        _place(nodes, task)
    return 100 - 100 * sum(sum(node.free) for node in nodes) / capacity


def _place(nodes, task):
    """On the node with the least left, CPUs and GPUs weighing the same."""
    cpus, mem = task.resources.get("cpus", 0), task.resources.get("mem", 0)
    count, share = task.count, task.share_milli
    fitting = (
        node
        for node in nodes
        if node.cpus >= cpus
        and node.mem >= mem
        and count <= len(node.free)
        and (not count or node.free[-count] >= share)
        and (not task.models or node.model in task.models)
    )
    if node := min(
        fitting, key=lambda n: n.cpus / MOST_CPUS + sum(n.free) / MOST_GPU_MILLI, default=None
    ):
        node.cpus, node.mem = round(node.cpus - cpus, 3), node.mem - mem
        for gpu in [gpu for gpu, free in enumerate(node.free) if free >= share][:count]:
            node.free[gpu] -= share
        node.free.sort()
