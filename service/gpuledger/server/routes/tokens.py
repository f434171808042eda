"""The routes for tokens."""

from collections.abc import Iterable
from operator import attrgetter

import msgspec
from aiohttp import web

from gpuledger.api.requests.admin import TokenRequest
from gpuledger.api.views.tokens import CallerView, NewToken, ServiceView, TokenList
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.access import require_admin
from gpuledger.core.model.fields import Name
from gpuledger.core.views import token_view
from gpuledger.server.http import auth, long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Routes

SERVICE_VIEW = web.AppKey("service_view", ServiceView)

routes = Routes()


@routes("POST", "/v1/tokens", statuses=(201,))
async def issue_token(call: Call, body: TokenRequest) -> NewToken:
    """Create a token, replacing any of that name. Its secret is shown only once. Admins only."""
    secret, replaced = auth.new_secret(), body.name in call.state.tokens
    call.submit(cmd.IssueToken(call.caller, body, auth.hash_of(secret)))
    return await new_token(call, body.name, secret, replaced)


@routes("GET", "/v1/caller", is_cheap=True)
async def get_caller(call: Call) -> CallerView:
    """Say who the caller is."""
    caller = call.caller
    return CallerView(caller.name, caller.role, caller.node, caller.trusted)


@routes("GET", "/v1/service", is_cheap=True)
async def get_service(call: Call) -> ServiceView:
    """Say whether this service takes tokens from a network in the clear."""
    return call.request.app[SERVICE_VIEW]


@routes("GET", "/v1/tokens")
async def list_tokens(call: Call) -> TokenList:
    """List the tokens that have not been revoked, without their secrets. Admins only."""
    require_admin(call.caller, "list tokens")
    pace = call.pace
    tokens = await pace.sort(call.state.tokens.values(), attrgetter("name"))
    listed = await long_replies.encode_list(pace, map(token_view, tokens))
    return await long_replies.send(call, TokenList([]), tokens=listed)


@routes("DELETE", "/v1/tokens/{name}")
async def revoke_token(call: Call, name: Name) -> TokenList:
    """Revoke a token, and list the remaining tokens. Its owner's claims carry on. Admins only."""
    call.submit(cmd.RevokeToken(call.caller, name))
    await remember_revocations(call)
    return await list_tokens(call)


async def new_token(call: Call, name: str, secret: str, replaced: bool) -> NewToken:
    """The reply for a token that has just been issued, which revokes any that it replaced."""
    view = token_view(call.state.tokens[name])
    await remember_revocations(call)
    return NewToken(**msgspec.structs.asdict(view), token=secret, replaced=replaced)


async def remember_revocations(call: Call, sessions: Iterable[str] = ()) -> None:
    revoked = [*call.state.revoked, *sessions]
    await call.term.writer.wait_for_commit()
    await call.term.revocations.remember(revoked)
