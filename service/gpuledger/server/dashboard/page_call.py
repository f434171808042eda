"""What a page's handler is given, and what it returns."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from aiohttp import web

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.times import parse_zone
from gpuledger.core import views
from gpuledger.core.model.log_gaps import Break, Gap
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state.jobs import Job
from gpuledger.server import time_travel
from gpuledger.server.http.auth import Authenticator
from gpuledger.server.http.call import Call
from gpuledger.server.leader.election import Term


class Moment(NamedTuple):
    """The ledger as a page shows it: now, or in the past."""

    state: ServiceState
    time: datetime
    unconfirmed: list[Gap]
    at: str | None  # the `at` parameter that leads back here; None for the present


class PageCall(Call):
    """A Call for a page, with the viewer's time zone. Templates know it as `viewer`."""

    __slots__ = ("now", "replayed", "zone")

    def __init__(self, request: web.Request, term: Term, authenticate: Authenticator) -> None:
        self.zone = _zone(request)
        super().__init__(request, term, authenticate)
        self.now: datetime = term.writer.now()
        self.replayed = AsyncExitStack()  # past states, to discard once the page is made

    @property
    def is_admin(self) -> bool:
        return self.caller.role == "admin"

    @property
    def may_act(self) -> bool:
        return self.caller.role in ("admin", "user")

    def job_of(self, claim_id: str) -> Job | None:
        """The live job of which this claim is an attempt."""
        claim = self.state.live(claim_id)
        return self.state.jobs.of_claim(claim.attempt, claim.owner) if claim else None

    async def moment(self, at: str | None) -> Moment:
        point = await self.replayed.enter_async_context(
            time_travel.state_at(self, at, self.zone.key)
        )
        if at and not at.isdigit():
            at = point.at.isoformat()  # "2h ago" would have moved by the next click
        return Moment(point.state, point.at, point.unconfirmed, at)

    def open_breaks(self) -> list[Break]:
        return views.open_breaks(self.state, with_tokens=self.may_audit)


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    refresh_seconds: int | None = None  # None for a page about the past
    moment: Moment | None = None  # for a page that takes `at`


class Redirect(NamedTuple):
    location: str


class Download(NamedTuple):
    name: str
    content_type: str
    parts: AsyncIterator[bytes]


def _zone(request: web.Request) -> ZoneInfo:
    if asked := request.query.get("tz"):
        return parse_zone(asked)
    with suppress(Invalid):  # a browser may know a zone that we do not; pages name the one in use
        return parse_zone(unquote(request.cookies.get("gpuledger-zone", "UTC")))
    return parse_zone("UTC")
