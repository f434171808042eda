"""`gpuledger history --follow`: the log as it grows, through restarts of the service."""

import sys
import time
from collections.abc import Iterator, Mapping
from zoneinfo import ZoneInfo

import msgspec

from gpuledger.cli.output import Table, clock, tell
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import route
from gpuledger.client.errors import CallFailed
from gpuledger.core import chain
from gpuledger.core import events as ev
from gpuledger.core.answers import EventPage, EventView, Who
from gpuledger.core.errors import BadLog, Conflict
from gpuledger.core.events import Event
from gpuledger.core.notices import claim_detail, notices_of
from gpuledger.core.views import Assignments, ClaimView

RETRY_SECONDS = 1


def follow_log(
    client: Client, filters: dict[str, str | None], after: int | None, zone: ZoneInfo, as_json: bool
) -> None:
    if filters["gpu"]:
        filters["gpu"] = client.get(route("/v1/who", gpu=filters["gpu"]), Who).gpu
    start = client.get(route("/v1/assignments", at=after), Assignments)
    sieve = _Sieve({name: value for name, value in filters.items() if value}, start.claims)
    table = Table("POSITION", f"TIME ({zone.key})", "EVENT", "BY", "DETAIL")
    tell(f"Following the log after position {start.position}.")
    for views in _batches(client, start.position, start.hash):
        for view in views:
            event = _parsed(view)
            if (words := sieve.describe(event)) is None:
                continue
            if as_json:
                sys.stdout.buffer.write(msgspec.json.encode(view) + b"\n")
            else:
                table.print([(view.position, clock(view.time, zone), view.type, view.actor, words)])
        sys.stdout.flush()


def _batches(client: Client, position: int, hash_: str) -> Iterator[list[EventView]]:
    waiting = False
    while True:
        try:
            if waiting and position:
                again = client.get(route("/v1/events", after=position - 1, limit=1), EventPage)
                if [event.hash for event in again.events] != [hash_]:
                    raise Conflict(f"the log no longer holds {position}:{hash_}, which it did")
            waiting = False
            events = client.get(route("/v1/events", after=position, wait=60), EventPage).events
        except CallFailed as error:
            if not error.is_passing:
                raise
            if not waiting:
                tell(f"{error}; trying again")
            waiting = True
            time.sleep(RETRY_SECONDS)
            continue
        if events:
            position, hash_ = events[-1].position, events[-1].hash
            yield events


def _parsed(view: EventView) -> Event:
    try:
        data = chain.decode_data(view)
    except BadLog:  # the service is newer than this program
        data = ev.Fact()
    return Event(view.v, view.position, view.time, view.type, view.actor, data)


class _Sieve:
    """Only a claim's first event says whose it is, so the claims that match are remembered."""

    def __init__(self, wanted: Mapping[str, str], live: list[ClaimView]) -> None:
        self._wanted = wanted
        self._claims = {claim.id for claim in live if self._wants(claim)}

    def describe(self, event: Event) -> str | None:
        """An event in words, or None if it is filtered out."""
        fact = event.data
        if isinstance(fact, ev.ClaimFact):
            if isinstance(fact, ev.ClaimReserved) and self._wants(fact):
                self._claims.add(fact.claim)
            if fact.claim not in self._claims:
                return None
            if isinstance(fact, ev.ClaimReleased):
                self._claims.remove(fact.claim)
            return f"claim {fact.claim}: {claim_detail(fact)}"
        for notice in notices_of(event):
            if all(getattr(notice, name, None) == value for name, value in self._wanted.items()):
                return ": ".join(filter(None, [notice.node, notice.gpu, notice.detail]))
        return None if self._wanted else ""

    def _wants(self, claim: ClaimView | ev.ClaimReserved) -> bool:
        uuids = [gpu.uuid for gpu in claim.gpus]
        return all(
            value in uuids if name == "gpu" else getattr(claim, name) == value
            for name, value in self._wanted.items()
        )
