"""What an agent tells the service. docs/agent.md has the whole exchange."""

from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.chain import Head
from gpuledger.core.decisions.access import require_node
from gpuledger.core.fields import NodeName
from gpuledger.core.requests import Report
from gpuledger.core.views import Pulse
from gpuledger.server.routing import Call, Routes
from gpuledger.store import log, stories

routes = Routes()


@routes("POST", "/v1/nodes/{name}/heartbeat")
async def heartbeat(call: Call, name: NodeName) -> Pulse:
    """Say that a node's agent is alive.

    From its first heartbeat on, a node goes silent if they stop.
    """
    call.submit(cmd.Heartbeat(call.caller, name))
    return _pulse(call, name)


@routes("POST", "/v1/nodes/{name}/report")
async def report(call: Call, name: NodeName, body: Report) -> Pulse:
    """Give a node's inventory and all that its agent runs, in one step.

    After the service restarts, an agent's node takes no claims until this arrives.
    """
    require_node(call.caller, name)
    term = call.term
    seen = body.seen and Head(body.seen.position, bytes.fromhex(body.seen.hash))
    seen_is_in_log = not seen or await log.holds(term.database, seen)

    # A claim that is not live has either finished or been lost with part of the log. One that
    # is live now may finish while we ask history, so it counts as finished too.
    known = {claim.id for claim in body.claims if claim.id in call.state.claims}
    if unknown := [claim.id for claim in body.claims if claim.id not in known]:
        await term.derived.history_ready()
        known |= set(await stories.of_claims(term.database, unknown))

    call.submit(cmd.TakeReport(call.caller, name, body, frozenset(known), seen_is_in_log))
    call.state.reported(name)
    return _pulse(call, name)


def _pulse(call: Call, node: str) -> Pulse:
    timers, state = call.term.timers, call.state
    timers.heard(node)
    head_hash = call.term.writer.head.hash.hex()
    needed = views.report_needed(state, node)
    return Pulse(state.position, head_hash, state.time, needed, timers.heartbeat_interval)
