"""The routes for fleet-wide metrics, in Prometheus's format and in a Mesos master's."""

from collections import Counter

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.resources import amount_of
from gpuledger.server import gpu_rows
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Routes
from gpuledger.server.metrics import gauges

SCALARS = ("cpus", "mem", "disk")

routes = Routes()


@routes("GET", "/metrics", streams="text/plain")
async def get_metrics(call: Call) -> None:
    """Get Prometheus metrics for the fleet, the queue, the writer and each GPU."""
    writer = call.term.writer
    parts = await gauges.exposition(writer, call.pace)
    counted = generate_latest(writer.meters.registry)
    stream = await call.open_stream(CONTENT_TYPE_PLAIN_0_0_4, compress=True)
    sender = long_replies.Sender(call.request, stream)
    for part in (*parts, bytearray(counted)):
        await sender.write(part)


@routes("GET", "/metrics/snapshot")
async def get_snapshot(call: Call) -> dict[str, float]:
    """Get the fleet's totals in the format of a Mesos master's metrics.

    The keys are `master/NAME_total`, `_used` and `_percent`, for gpus, cpus, mem and disk. `mem`
    and `disk` are in MiB, and `_percent` is a ratio from 0 to 1.
    """
    state, total, used = call.state, Counter[str](), Counter[str]()
    async for node in call.pace(list(state.nodes.values())):
        sliced = gpu_rows.mig_parents(node)
        total["gpus"] += sum(gpu.card_milli for gpu in node.gpus if gpu.uuid not in sliced)
        used["gpus"] += sum(claim.gpu_milli for claim in state.claims_on(node.name))
        taken = state.booked_on(node.name).taken()
        for name in SCALARS:
            total[name] += amount_of(node.resources, name)
            used[name] += amount_of(taken, name)
    figures = {}
    for name in ("gpus", *SCALARS):
        figures[f"master/{name}_total"] = total[name] / WHOLE
        figures[f"master/{name}_used"] = used[name] / WHOLE
        # A node can report less than its claims were given, as when a card falls off the bus.
        figures[f"master/{name}_percent"] = min(1.0, used[name] / (total[name] or 1))
    return figures
