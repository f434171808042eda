"""The routes for nodes, GPUs and their holders, now or at an earlier time."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpuledger.api.errors import Invalid, NotFound
from gpuledger.api.protocol import MAX_PAGE
from gpuledger.api.requests.reports import Inventory
from gpuledger.api.views.fleet import Assignments, Fleet, GpuView, NodePage, NodeView
from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.decisions.access import require_node
from gpuledger.core.model.fields import GpuState, Name, NodeName, Note, Position
from gpuledger.server import fleet_replies, gpu_rows, time_travel
from gpuledger.server.fleet_replies import Encoded
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.coalescing import Coalescer
from gpuledger.server.http.routing import Limit, Query, Routes, Wait
from gpuledger.server.leader import long_polls
from gpuledger.store.pacing import Pace

CLAIMS_AT_ONCE = 256  # up to this many, a node is shown unsliced, so its agent never waits

T = TypeVar("T")

routes = Routes()
_coalescer = Coalescer[Encoded[Any]]()


class NodesQuery(Query, frozen=True):
    after: Note = ""
    limit: Limit = MAX_PAGE


class GpusQuery(NodesQuery, frozen=True):
    node: NodeName | None = None
    state: GpuState | None = None


class StatusQuery(Query, frozen=True):
    node: NodeName | None = None
    at: Name | None = None
    tz: Name = "UTC"


class AssignmentsQuery(StatusQuery, frozen=True):
    after: Position | None = None
    wait: Wait = 0
    supervisor: Name | None = None


class GpuPage(msgspec.Struct):
    gpus: list[GpuView]
    next: str | None


@routes("PUT", "/v1/nodes/{name}")
async def put_node(call: Call, name: NodeName, body: Inventory) -> NodeView:
    """Register a node, or replace its inventory. For admins and the node's agent."""
    call.submit(cmd.RegisterNode(call.caller, name, body))
    return await get_node(call, name)


@routes("GET", "/v1/nodes/{name}")
async def get_node(call: Call, name: NodeName) -> NodeView:
    """Get one node, with its GPUs."""
    if name not in call.state.nodes:
        raise no_such_node(name)
    return views.node_view(call.state, call.state.nodes[name])


@routes("GET", "/v1/nodes")
async def list_nodes(call: Call, query: NodesQuery) -> NodePage:
    """List the nodes by name. Follow `next` for more."""
    state, pace, nodes, last = call.state, call.pace, long_replies.JsonList(), ""
    async for node in pace(await gpu_rows.sorted_nodes(state, pace, since=query.after)):
        if nodes.count == query.limit:
            return await long_replies.send(call, NodePage([], call.link(after=last)), nodes=nodes)
        if node.name > query.after:
            nodes.add(views.node_view(state, node))
            last = node.name
    return await long_replies.send(call, NodePage([], None), nodes=nodes)


@routes("GET", "/v1/gpus")
async def list_gpus(call: Call, query: GpusQuery) -> GpuPage:
    """List the GPUs by node and index, starting `after` NODE:INDEX. Follow `next` for more."""
    state, pace = call.state, call.pace
    after_node, _, index = query.after.partition(":")
    if query.after and not (index.isascii() and index.isdigit()):
        raise Invalid("`after` must have the form NODE:INDEX")
    after, gpus, last = (after_node, int(index or 0)), long_replies.JsonList(), ""
    async for node in pace(
        await gpu_rows.sorted_nodes(state, pace, since=after_node, only=query.node)
    ):
        for gpu in (views.gpu_view(state, node, gpu) for gpu in node.gpus):
            if (node.name, gpu.index) > after and query.state in (None, gpu.state):
                if gpus.count == query.limit:
                    return await long_replies.send(
                        call, GpuPage([], call.link(after=last)), gpus=gpus
                    )
                gpus.add(gpu)
                last = f"{node.name}:{gpu.index}"
    return await long_replies.send(call, GpuPage([], None), gpus=gpus)


@routes("GET", "/v1/assignments")
async def get_assignments(call: Call, query: AssignmentsQuery) -> Assignments:
    """List the claims that hold GPUs, now or `at` a time or log position.

    To long-poll, set `after` to the `position` of an earlier reply, and `wait` to the most seconds
    to wait for a change. An agent sends its `supervisor`, so that a second agent for its node is
    refused while it is connected.
    """
    if query.supervisor and query.node:
        require_node(call.caller, query.node)
        call.term.agent_sessions.register(query.node, query.supervisor, call.request.transport)
    topic = long_polls.of_node(query.node)
    if query.at is None and call.term.writer.long_polls.is_unchanged(topic, query.after):
        await call.wait(topic, query.wait)
    if _is_small_reply(call, query):
        return views.assignments(call.state, call.term.writer.head.hash, query.node)
    heading, lists = await _encode_in_slices(call, query, fleet_replies.assignments)
    return await long_replies.send(call, heading, **lists)


@routes("GET", "/v1/status")
async def get_status(call: Call, query: StatusQuery) -> Fleet:
    """Get nodes, GPUs and claims in one consistent view, now or `at` a time or log position."""
    writer, lists = call.term.writer, dict[str, long_replies.JsonList]()
    if _is_small_reply(call, query):
        if query.node not in call.state.nodes:
            raise no_such_node(query.node)
        fleet = views.fleet(call.state, writer.head.hash, writer.now(), query.node)
    else:
        fleet, lists = await _encode_in_slices(call, query, fleet_replies.status)
        if query.node and not lists["nodes"].count:
            raise no_such_node(query.node, query.at)
    if not call.may_audit:
        fleet = replace(fleet, breaks=[replace(b, tokens_to_review=()) for b in fleet.breaks])
    fleet = replace(fleet, clock_warning=None if query.at else writer.clock.view().warning)
    return await long_replies.send(call, fleet, **lists) if lists else fleet


def no_such_node(name: str | None, at: str | None = None) -> NotFound:
    return NotFound(f"there {'was' if at else 'is'} no node {name}", "no_such_node")


def _is_small_reply(call: Call, query: StatusQuery) -> bool:
    if query.at or not query.node:
        return False
    return len(call.state.on_node.get(query.node, ())) <= CLAIMS_AT_ONCE


async def _encode_in_slices(
    call: Call,
    query: StatusQuery,
    encode: Callable[[time_travel.PointInTime, str | None, Pace], Awaitable[Encoded[T]]],
) -> Encoded[T]:
    writer, pace = call.term.writer, call.pace
    if query.at:
        async with time_travel.state_at(call, query.at, query.tz) as point:
            return await encode(point, query.node, pace)
    return await _coalescer.result(
        (writer, encode, query.node),
        lambda: encode(time_travel.state_now(writer), query.node, pace),
    )
