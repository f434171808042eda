"""The routes by which a new node joins the fleet."""

from gpuledger.api.requests.joining import Invitation, InvitationRequest
from gpuledger.api.views.tokens import NewToken
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import joining
from gpuledger.core.model.fields import NodeName
from gpuledger.server.http import auth
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Routes
from gpuledger.server.routes.tokens import new_token, remember_revocations

routes = Routes()


@routes("POST", "/v1/nodes/{name}/invitation", statuses=(201,))
async def invite_node(call: Call, name: NodeName, body: InvitationRequest) -> Invitation:
    """Make a short-lived secret with which one machine can join as this node. Admins only.

    It replaces the node's earlier invitation. The token list shows it as `invite@NAME`.
    """
    secret = auth.new_secret()
    call.submit(cmd.InviteNode(call.caller, name, body, auth.hash_of(secret)))
    expires_at = call.state.tokens[joining.invitation_name(name)].expires_at
    await remember_revocations(call)
    return Invitation(name, secret, expires_at, call.state.leader_url)


@routes("POST", "/v1/nodes/{name}/join", statuses=(201,), authenticate=auth.invited)
async def join_node(call: Call, name: NodeName) -> NewToken:
    """Exchange an invitation, sent as the bearer token, for the node's own token. It works once."""
    secret, token_name = auth.new_secret(), joining.agent_name(name)
    replaced = token_name in call.state.tokens
    call.submit(cmd.JoinNode(call.caller, name, auth.hash_of(secret)))
    return await new_token(call, token_name, secret, replaced)
