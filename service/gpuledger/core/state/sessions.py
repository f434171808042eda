"""The sessions that have yet to expire, and the identity that owns each name."""

from collections.abc import Iterable
from datetime import datetime
from itertools import islice, takewhile

from msgspec.structs import replace

from gpuledger.core.model.session import Identity, Session
from gpuledger.core.state.sparse import drop_member

FORGOTTEN_AT_ONCE = 100


class Sessions:
    def __init__(self) -> None:
        self.by_id: dict[str, Session] = {}  # oldest first
        self.identities: dict[str, Identity] = {}  # by name
        self._by_name: dict[str, dict[str, None]] = {}

    def of(self, name: str) -> list[Session]:
        return [self.by_id[id_] for id_ in self._by_name.get(name, ())]

    def put(self, session: Session) -> None:
        self.by_id[session.id] = session
        self._by_name.setdefault(session.grant.name, {})[session.id] = None

    def start(self, session: Session) -> None:
        self._forget(self.expired(session.started_at))
        self.put(session)
        if session.grant.identity:
            self.identities[session.grant.name] = session.grant.identity

    def end(self, id_: str, actor: str) -> None:
        self.put(replace(self.by_id[id_], ended_by=actor))

    def expired(self, now: datetime) -> list[Session]:
        """The few that the next start will forget."""
        oldest = islice(self.by_id.values(), FORGOTTEN_AT_ONCE)
        return list(takewhile(lambda session: session.expires_at <= now, oldest))

    def _forget(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            del self.by_id[session.id]
            drop_member(self._by_name, session.grant.name, session.id)
