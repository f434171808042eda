"""Cordons, and removing a node. Admins only."""

import msgspec

from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.decisions.upkeep import locate
from gpuledger.core.fields import Name, NodeName, Note
from gpuledger.core.requests import CordonRequest
from gpuledger.core.views import Cordoned
from gpuledger.server.routing import Call, Query, Routes

routes = Routes()


class RemoveQuery(Query, frozen=True):
    force: bool = False
    reason: Note | None = None


class Removed(msgspec.Struct):
    node: str
    claims: list[str]


@routes("POST", "/v1/cordons/{target}")
async def cordon(call: Call, target: Name, body: CordonRequest) -> Cordoned:
    """Give a node or a GPU no new claims. What runs there carries on.

    `target` is a node's name, NODE:INDEX, a UUID or its unique start. A `reason` is needed.
    """
    call.submit(cmd.SetCordon(call.caller, target, body, on=True))
    return views.cordoned(call.state, *locate(call.state, target))


@routes("POST", "/v1/cordons/{target}/lift")
async def uncordon(call: Call, target: Name, body: CordonRequest) -> Cordoned:
    """Offer a node or a GPU again."""
    call.submit(cmd.SetCordon(call.caller, target, body, on=False))
    return views.cordoned(call.state, *locate(call.state, target))


@routes("DELETE", "/v1/nodes/{name}")
async def remove_node(call: Call, name: NodeName, query: RemoveQuery) -> Removed:
    """Take a node out of the fleet. Its history stays.

    With `force`, its claims are closed too: say so only of a node on which nothing runs.
    """
    claims = [claim.id for claim in call.state.claims_on(name)]
    call.submit(cmd.RemoveNode(call.caller, name, query.force, query.reason))
    return Removed(name, claims)
