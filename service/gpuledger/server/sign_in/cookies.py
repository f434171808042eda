"""A browser's session: a cookie that reads pages, and a key that is also needed to act.

A browser sends a host's cookies to all its ports, where other users may run notebooks. So the
cookie holds no token, and whoever gets it can only read. The action key is handed over once, at
sign-in, and lives in the browser's local storage, which no other port can see.

A sign-in with a token is a signed note alone, and only its end is stored. The cookie of any other
sign-in names a session in the log.
"""

import hmac
import json
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from gpuledger.api.errors import Forbidden, Unauthenticated
from gpuledger.core import commands as cmd
from gpuledger.core.model.access import FIRST_ADMIN, Caller
from gpuledger.core.model.fields import Role
from gpuledger.core.model.session import Session
from gpuledger.server.http import auth
from gpuledger.server.leader.writer import Writer
from gpuledger.server.sign_in.signing import Signer

ACTION_KEY_HEADER = "GPULedger-Action-Key"
MAX_COOKIES = 8  # that are tried for one request

_COOKIE = re.compile(r"(?:^|;) *(gpuledger-session(?:-[0-9]{1,5})?)=([^; ]+)")


class Credentials(NamedTuple):
    cookie: str
    action_key: str
    role: Role


class SignedIn(NamedTuple):
    id: str
    caller: Caller
    expires_at: datetime


def cookie_name(headers: Mapping[str, str], stem: str = "session") -> str:
    """Cookies ignore ports. Naming the port stops a demo from signing out the real service."""
    port = re.search(r":([0-9]{1,5})$", headers.get("Host", ""))
    return f"gpuledger-{stem}-{port[1]}" if port else f"gpuledger-{stem}"


class Cookies:
    def __init__(self, signer: Signer, life: timedelta) -> None:
        self._signer, self._life = signer, life

    def for_token(self, caller: Caller, hashed: str, writer: Writer) -> Credentials:
        """The cookie names the very secret that was shown, and never a token of the same name."""
        is_logged = auth.is_in_log(hashed, writer.state)
        if not is_logged and caller != FIRST_ADMIN:
            raise Unauthenticated(
                "this token cannot sign in; use one from `gpuledger token create`"
            )
        return self._for_hash(hashed if is_logged else None, caller.role, writer)

    def for_first_admin(self, writer: Writer) -> Credentials:
        return self._for_hash(None, "admin", writer)

    def for_session(self, session: Session) -> Credentials:
        cookie = self._signer.sign("session", session.id)
        return Credentials(cookie, self._action_key(session.id), session.grant.role)

    def caller(self, headers: Mapping[str, str], writer: Writer) -> Caller:
        return self._signed_in(headers, writer)[0].caller

    def acting_caller(self, headers: Mapping[str, str], writer: Writer) -> Caller:
        given = headers.get(ACTION_KEY_HEADER, "").encode(errors="replace")
        for each in self._signed_in(headers, writer):
            if hmac.compare_digest(given, self._action_key(each.id).encode()):
                return each.caller
        raise Forbidden(
            "this browser may read, but it lacks the key to act at this address; sign in again",
            "action_key_needed",
        )

    def end(self, headers: Mapping[str, str], writer: Writer) -> list[str]:
        """Void the browser's cookies and every copy of them. Returns the logged sessions' ids."""
        logged = []
        for each in self._read_all(headers, writer)[0]:  # an invalid one needs no event
            if each.id in writer.state.sessions.by_id:
                writer.submit(cmd.RevokeSession(each.caller, each.id))
                logged.append(each.id)
            else:
                writer.submit(cmd.EndSession(each.caller, each.id, each.expires_at))
        return logged

    def names_of_ours(self, headers: Mapping[str, str]) -> set[str]:
        """The cookies to drop on signing out. One from a demo, or another ledger, stays."""
        read = self._signer.read
        return {cookie_name(headers)} | {
            name
            for name, cookie in _sent(headers)
            if read("session", cookie, str) or read("itsdangerous", cookie, list[Any])
        }

    def why_ended(self, headers: Mapping[str, str], writer: Writer) -> Unauthenticated | None:
        """None if the browser is signed in, or has no cookie from this address."""
        live, refusal = self._read_all(headers, writer)
        return None if live else refusal

    def _for_hash(self, hashed: str | None, role: Role, writer: Writer) -> Credentials:
        nonce = secrets.token_urlsafe(12)  # makes each sign-in a session of its own
        note = [hashed, (writer.now() + self._life).timestamp(), nonce]
        cookie = self._signer.sign("itsdangerous", note)
        return Credentials(cookie, self._action_key(_id_of(note)), role)

    def _action_key(self, session: str) -> str:
        return self._signer.derive("action key", session)

    def _signed_in(self, headers: Mapping[str, str], writer: Writer) -> list[SignedIn]:
        live, refusal = self._read_all(headers, writer)
        if not live:
            raise refusal or Unauthenticated("sign in, or send 'Authorization: Bearer TOKEN'")
        return live

    def _read_all(
        self, headers: Mapping[str, str], writer: Writer
    ) -> tuple[list[SignedIn], Unauthenticated | None]:
        """The live sessions, and why this port's is not one of them."""
        own, live, refusal = cookie_name(headers), list[SignedIn](), None
        for name, cookie in _sent(headers):
            try:
                live.append(self._read(cookie, writer))
            except Unauthenticated as error:
                refusal = error.with_traceback(None) if name == own else refusal
        return live, refusal

    def _read(self, cookie: str, writer: Writer) -> SignedIn:
        if id_ := self._signer.read("session", cookie, str):
            session = auth.live_session(id_, writer)
            return SignedIn(id_, auth.caller_of(session), session.expires_at)
        note = self._signer.read("itsdangerous", cookie, list[Any])
        if not note:
            raise Unauthenticated(
                "your session is from another ledger, or the first admin token has changed",
                "session_unknown",
            )
        hashed, expires_at = note[0], datetime.fromtimestamp(note[1], UTC)
        if writer.now() >= expires_at:
            raise auth.session_expired(expires_at)
        if _id_of(note) in writer.state.ended_sessions:
            raise Unauthenticated("your session was signed out", "session_ended")
        caller = auth.voucher(hashed, writer) if hashed else FIRST_ADMIN
        return SignedIn(_id_of(note), caller, expires_at)


def _sent(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """This port's cookie, and then other ports': the last leader may have been on one of those."""
    own, found = cookie_name(headers), _COOKIE.findall(headers.get("Cookie", ""))
    return sorted(found, key=lambda cookie: cookie[0] != own)[:MAX_COOKIES]


def _id_of(note: list[Any]) -> str:
    # Hash the note, not the cookie: base64 can spell one signature in several ways. Also, the id
    # goes in the log, which must hold nothing that depends on the signing key.
    return auth.hash_of(json.dumps(note))
