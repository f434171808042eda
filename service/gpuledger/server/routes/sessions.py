"""The routes for sessions and sign-in links."""

import secrets

from gpuledger.api.errors import Forbidden
from gpuledger.api.views.sessions import NewSession, SessionList, SignInLink
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.sessions import reaches, require_person, require_say
from gpuledger.core.model.access import FIRST_ADMIN, OWN_NAMES
from gpuledger.core.model.fields import Hash, Name
from gpuledger.core.model.session import Grant
from gpuledger.server.http import auth, long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Query, Routes
from gpuledger.server.routes.tokens import remember_revocations
from gpuledger.server.sign_in.links import LINK_LIFE, Link
from gpuledger.server.sign_in.people import Person
from gpuledger.server.sign_in.service import SIGN_IN, session_view

routes = Routes()


class SessionsQuery(Query, frozen=True):
    name: Name | None = None


@routes("POST", "/v1/sign-in-links", statuses=(201,))
async def make_link(call: Call) -> SignInLink:
    """Make a link that signs a browser in as the caller. It works once, within five minutes.

    For the holder of a token, and for a login on a trusted node, whose role is always `user`.
    """
    sign_in, grant = call.request.app[SIGN_IN], _own_grant(call)
    link = Link(grant, secrets.token_urlsafe(12), call.term.writer.now() + LINK_LIFE)
    address = sign_in.address(call.request, call.state.leader_url)
    url = f"{address}/sign-in?code={sign_in.signer.sign('link', link)}"
    return SignInLink(url, grant.name, grant.role, link.expires_at)


@routes("POST", "/v1/sessions", statuses=(201,))
async def start_session(call: Call) -> NewSession:
    """Trade a person's token for a session's secret, which expires, and can be revoked alone.

    `gpuledger login --with-token` does this. The session ends when the token does.
    """
    grant = _own_grant(call)
    if grant.node or grant.parent not in call.state.tokens_by_hash:
        raise Forbidden(
            "only a token from `gpuledger token create` can be traded for a session",
            "user_token_needed",
        )
    return call.request.app[SIGN_IN].start_in_shell(Person(grant, {}), call.term.writer)


@routes("GET", "/v1/sessions")
async def list_sessions(call: Call, query: SessionsQuery) -> SessionList:
    """List live sessions, oldest first: the caller's own, or for an admin everyone's or `name`'s.

    A browser that signed in by typing a token is not listed. It ends with that token.
    """
    sessions, writer = call.state.sessions, call.term.writer
    name = query.name or (None if call.caller.role == "admin" else call.caller.name)
    require_say(call.caller, name or call.caller.name)
    pace, found = call.pace, sessions.of(name) if name else [*sessions.by_id.values()]
    live = [s async for s in pace(found) if reaches(call.caller, s) and auth.is_live(s, writer)]
    listed = await long_replies.encode_list(pace, map(session_view, live))
    return await long_replies.send(call, SessionList([]), sessions=listed)


@routes("DELETE", "/v1/sessions/{id}")
async def revoke_session(call: Call, id: Hash) -> SessionList:
    """End a session, and list it. Its owner's claims carry on. For its owner and admins."""
    call.submit(cmd.RevokeSession(call.caller, id))
    ended = session_view(call.state.sessions.by_id[id])
    await remember_revocations(call, [id])
    return SessionList([ended])


@routes("DELETE", "/v1/identities/{name}")
async def forget_identity(call: Call, name: Name) -> SessionList:
    """Free a name for another person at the identity provider. Admins only.

    The name's sessions are ended, and listed. Whoever gets the name next owns its claims.
    """
    now = call.term.writer.now()
    ended = [session_view(each) for each in call.state.sessions.of(name) if each.is_live(now)]
    call.submit(cmd.ForgetIdentity(call.caller, name))
    await remember_revocations(call, [each.id for each in ended])
    return SessionList(ended)


def _own_grant(call: Call) -> Grant:
    caller = call.caller
    require_person(caller)
    if caller.name in OWN_NAMES and caller != FIRST_ADMIN:
        raise Forbidden(
            f"{caller.name} is a name of the service's own, and cannot sign in", "name_not_allowed"
        )
    hashed = auth.hash_of_bearer(call.request.headers)
    parent = hashed if auth.is_in_log(hashed, call.state) else None
    return Grant(caller.name, caller.role, node=caller.node, parent=parent)
