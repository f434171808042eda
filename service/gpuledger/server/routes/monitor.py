"""The route for per-task figures, in a Mesos agent's format so that its collectors work."""

from msgspec import Struct

from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import WHOLE, NodeName
from gpuledger.core.model.readings import Reading
from gpuledger.core.model.resources import amount_of
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Query, Routes
from gpuledger.server.routes.fleet import no_such_node

routes = Routes()


class StatisticsQuery(Query, frozen=True):
    node: NodeName | None = None


class Statistics(Struct, omit_defaults=True):
    """A task's CPU and memory. Unknown figures are left out. Limits default to the whole node."""

    timestamp: float
    cpus_limit: float | None = None
    cpus_user_time_secs: float | None = None
    cpus_system_time_secs: float | None = None
    mem_limit_bytes: int | None = None
    mem_rss_bytes: int | None = None


class Executor(Struct):
    """`executor_id` is the claim, `source` its task, and `framework_id` its owner."""

    executor_id: str
    executor_name: str
    framework_id: str
    source: str
    node: str
    statistics: Statistics
    gpus: list[Reading]


@routes("GET", "/monitor/statistics")
async def get_statistics(call: Call, query: StatisticsQuery) -> list[Executor]:
    """List the newest readings of each claim that has any, in the format of a Mesos agent."""
    state = call.state
    if query.node and query.node not in state.nodes:
        raise no_such_node(query.node)
    claims = state.claims_on(query.node) if query.node else list(state.claims.values())
    executors = await long_replies.encode_list(call.pace, (_executor(call, c) for c in claims))
    return await long_replies.send_list(call, executors)


def _executor(call: Call, claim: Claim) -> Executor | None:
    reading = call.state.readings.of_claim(claim.node, claim.id)
    node = call.state.nodes.get(claim.node)
    if not (reading and node):
        return None
    cpus, mem = (
        amount_of(claim.resources, n) or amount_of(node.resources, n) for n in ("cpus", "mem")
    )
    statistics = Statistics(
        timestamp=call.term.writer.now().timestamp() - reading.age_seconds,
        cpus_limit=cpus / WHOLE or None,
        cpus_user_time_secs=reading.cpus_user_time_secs,
        cpus_system_time_secs=reading.cpus_system_time_secs,
        mem_limit_bytes=mem * 2**20 // WHOLE or None,
        mem_rss_bytes=reading.mem_rss_bytes,
    )
    name = claim.program or claim.task
    return Executor(
        claim.id, name, claim.owner, claim.task, claim.node, statistics, list(reading.gpus)
    )
