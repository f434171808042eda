"""Authentication: turns a request's bearer token into a Caller."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from urllib.parse import unquote

import msgspec

from gpuledger.api.errors import Forbidden, Invalid, Unauthenticated
from gpuledger.api.protocol import NODE_HEADER, USER_HEADER
from gpuledger.core.decisions.access import require_node
from gpuledger.core.model.access import Caller
from gpuledger.core.model.fields import Name, NodeName, explain
from gpuledger.core.model.session import Session
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.server.http.pod_tokens import PodTokens
from gpuledger.server.leader.writer import Writer

Authenticator = Callable[[Mapping[str, str], Writer], Caller]  # from a request's headers


SESSION_PREFIX = "gpls_"


def new_secret(prefix: str = "gpl_") -> str:
    return prefix + secrets.token_urlsafe(32)


def hash_of(secret: str) -> str:
    """A plain hash will do: the secrets are long and random, so there is nothing to guess."""
    return sha256(secret.encode(errors="surrogateescape")).hexdigest()


class BearerTokens:
    def __init__(self, configured: Mapping[str, Caller], pods: PodTokens | None = None) -> None:
        """`configured` maps the secrets that come from settings. Other tokens are in the log."""
        self._configured = {hash_of(secret): caller for secret, caller in configured.items()}
        self.pods = pods

    async def review_pod_token(self, headers: Mapping[str, str]) -> None:
        """Call this first, as a pod's token is known only once Kubernetes has vouched for it."""
        _, secret = _authorization(headers)
        if self.pods and "." in secret:
            await self.pods.review(secret, hash_of(secret))

    def __call__(self, headers: Mapping[str, str], writer: Writer) -> Caller:
        is_bearer, secret = _authorization(headers)
        if not is_bearer:
            raise Unauthenticated(
                "send a token, in the header 'Authorization: Bearer TOKEN'", "token_missing"
            )
        hashed = hash_of(secret)
        of_pod = self.pods and self.pods.caller(hashed)
        caller = of_pod or self.caller_by_secret(secret, hashed, writer)
        if NODE_HEADER in headers or USER_HEADER in headers:
            return _acting_for_node(caller, headers)
        return caller

    def caller_by_secret(self, secret: str, hashed: str, writer: Writer) -> Caller:
        if caller := self._configured.get(hashed):
            return caller
        if secret.startswith(SESSION_PREFIX) and hashed not in writer.state.tokens_by_hash:
            return caller_of(live_session(hashed, writer))
        return caller_by_hash(hashed, writer)


def node_of(headers: Mapping[str, str], state: ServiceState) -> str | None:
    """The node of the agent's token in a request. For use before the service has a writer."""
    token = state.tokens_by_hash.get(hash_of_bearer(headers))
    return token.node if token else None


def hash_of_bearer(headers: Mapping[str, str]) -> str:
    _, secret = _authorization(headers)
    return hash_of(secret)


def _authorization(headers: Mapping[str, str]) -> tuple[bool, str]:
    """Whether the header has the form `Bearer SECRET`, and the secret."""
    scheme, _, secret = headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secret != "", secret.strip()


def is_in_log(hashed: str, state: ServiceState) -> bool:
    """False for a secret from the settings, such as the first admin token."""
    return hashed in state.tokens_by_hash or hashed in state.sessions.by_id


def invited(headers: Mapping[str, str], writer: Writer) -> Caller:
    """For the one route that takes an invitation."""
    return caller_by_hash(hash_of_bearer(headers), writer, is_joining=True)


def caller_by_hash(hashed: str, writer: Writer, *, is_joining: bool = False) -> Caller:
    token = writer.state.tokens_by_hash.get(hashed)
    if token is None:
        raise Unauthenticated(
            "this token is unknown here: it is wrong, revoked or replaced", "token_unknown"
        )
    if token.expires_at and token.expires_at <= writer.now():
        raise Unauthenticated(
            f"this token expired at {token.expires_at:%Y-%m-%d %H:%M:%S} UTC", "token_expired"
        )
    if token.invitation and not is_joining:
        raise Unauthenticated(
            "this is an invitation, which is good only for joining", "token_is_invitation"
        )
    return Caller(token.name, token.role, token.node, trusted=token.trusted)


def live_session(id_: str, writer: Writer) -> Session:
    """A browser's id is no hash of anything with SESSION_PREFIX, so no bearer token leads to it."""
    session = writer.state.sessions.by_id.get(id_)
    if session is None:
        raise Unauthenticated("your session has expired, or is unknown here", "session_expired")
    if session.ended_by:
        is_own = session.ended_by == session.grant.name
        how = "signed out" if is_own else f"revoked by {session.ended_by}"
        raise Unauthenticated(f"your session was {how}", "session_ended")
    if session.expires_at <= writer.now():
        raise session_expired(session.expires_at)
    if session.grant.parent:
        voucher(session.grant.parent, writer)
    return session


def is_live(session: Session, writer: Writer) -> bool:
    with suppress(Unauthenticated):
        return bool(live_session(session.id, writer))
    return False


def caller_of(session: Session) -> Caller:
    return Caller(session.grant.name, session.grant.role)


def voucher(hashed: str, writer: Writer) -> Caller:
    """The token, or the shell's session, that a session was made from. Raises if that is over."""
    if hashed in writer.state.sessions.by_id:
        return caller_of(live_session(hashed, writer))
    try:
        return caller_by_hash(hashed, writer)
    except Unauthenticated as error:
        how = "has expired" if error.code == "token_expired" else "was revoked or replaced"
        raise Unauthenticated(f"the token behind your session {how}", "session_ended") from None


def session_expired(at: datetime) -> Unauthenticated:
    return Unauthenticated(f"your session expired at {at:%Y-%m-%d %H:%M} UTC", "session_expired")


def _acting_for_node(caller: Caller, headers: Mapping[str, str]) -> Caller:
    """Apply the node and user headers. Even an admin's token is then only an agent or a user."""
    if caller.role not in ("admin", "agent"):
        raise Forbidden(
            "only an admin or an agent may act for a node or for someone else", "role_not_allowed"
        )
    try:
        node = headers.get(NODE_HEADER, caller.node)
        if not node or node != caller.node:
            node = msgspec.convert(node, NodeName)
        login = headers.get(USER_HEADER)
        user = login if login is None else msgspec.convert(unquote(login, errors="strict"), Name)
        (user or "").encode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"bad {NODE_HEADER} or {USER_HEADER} header: {explain(error)}") from None
    require_node(caller, node)
    if user:
        return Caller(user, "user", node, caller.name, caller.trusted)
    return Caller(caller.name, "agent", node, trusted=caller.trusted)
