"""The object that every route's handler is given."""

from aiohttp import web

from gpuledger.api.errors import Forbidden
from gpuledger.core.commands import Command
from gpuledger.core.model.access import Caller
from gpuledger.core.model.claim import Claim
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.server.http import admission
from gpuledger.server.http.auth import Authenticator
from gpuledger.server.http.connection_limits import CONNECTION_LIMITS
from gpuledger.server.http.pacing import PACE
from gpuledger.server.leader.election import Term
from gpuledger.server.leader.long_polls import Topic
from gpuledger.store.pacing import Pace

JSON_HEADERS = {"Content-Type": "application/json"}


class Call:
    """One request, with its caller and the leader's term that serves it."""

    __slots__ = (
        "_allowances",
        "_authenticate",
        "_is_streaming",
        "_slots",
        "caller",
        "request",
        "status",
        "stream",
        "term",
    )

    def __init__(self, request: web.Request, term: Term, authenticate: Authenticator) -> None:
        """Authenticates and admits the request. Whoever makes a Call must `close` it."""
        self.request = request
        self.term = term
        self.caller: Caller = authenticate(request.headers, term.writer)
        request.app[CONNECTION_LIMITS].charge(request, self.caller)
        self.stream: web.StreamResponse | None = None
        self.status: int | None = None  # overrides the route's usual status
        self._authenticate = authenticate
        self._is_streaming = False
        self._slots: list[admission.Allowance] = []
        self._allowances = term.admission.enter(self.caller)

    def close(self) -> None:
        self._release_slot()
        for allowance in self._allowances:
            allowance.streams -= self._is_streaming
        self.term.admission.leave(self._allowances)

    async def acquire_slot(self) -> None:
        """Take one of the caller's few slots for costly work, and hold it until the call ends."""
        if not self._slots:
            for allowance in self._allowances:
                await allowance.acquire_slot()
                self._slots.append(allowance)
            await self.throttle()
            self.check_token()

    async def throttle(self) -> None:
        if self.term.admission.must_throttle(self._allowances[-1]):
            await self.term.admission.throttle(self._allowances[-1])
            self.check_token()

    @property
    def state(self) -> ServiceState:
        return self.term.writer.state

    @property
    def pace(self) -> Pace:
        """The Pace that all long reads share."""
        return self.request.app[PACE]

    def submit(self, command: Command) -> Claim | None:
        return self.term.writer.submit(command)

    async def wait(self, topic: Topic, seconds: float) -> None:
        """Long-poll on `topic`. The call gives up its slot while it waits."""
        had_slot = self._release_slot()
        await self.term.writer.long_polls.wait(topic, seconds)
        if had_slot:
            await self.acquire_slot()
        else:
            self.check_token()

    def check_token(self) -> None:
        """Authenticate again after a wait, since the token may have been revoked meanwhile."""
        self._authenticate(self.request.headers, self.term.writer)

    @property
    def may_audit(self) -> bool:
        """Whether the caller may see raw events, and anything about tokens."""
        return self.caller.role in ("admin", "auditor")

    def require_auditor(self, action: str) -> None:
        if not self.may_audit:
            raise Forbidden(f"only an auditor or an admin may {action}", "role_not_allowed")

    def link(self, **changes: str | int) -> str:
        return str(self.request.rel_url.update_query(changes))

    async def open_stream(self, content_type: str, *, compress: bool = False) -> web.StreamResponse:
        await self.term.writer.wait_for_commit()
        admission.open_stream(self._allowances)
        self._is_streaming = True
        self._release_slot()
        self.stream = web.StreamResponse(headers={"Cache-Control": "no-store"})
        self.stream.content_type = content_type
        if compress:
            self.stream.enable_compression()
        await self.stream.prepare(self.request)
        return self.stream

    async def open_reply(self, length: int) -> web.StreamResponse:
        """Begin a JSON reply that is sent in parts. It is all in memory, so the slot is kept."""
        await self.term.writer.wait_for_commit()
        self.stream = web.StreamResponse(headers=JSON_HEADERS)
        self.stream.content_length = length
        await self.stream.prepare(self.request)
        return self.stream

    def _release_slot(self) -> bool:
        slots, self._slots = self._slots, []
        for allowance in slots:
            allowance.slots.release()
        return bool(slots)
