"""Retries, idempotency keys and waiting in the queue, for every caller of the service.

A flow is a generator that opens no socket, so blocking and asyncio callers can share it. It yields
a `Call` to make, or seconds to sleep. `Client.run` sends it the reply, or throws the error into it.
"""

import random
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from gpuledger.api.protocol import KEY_HEADER
from gpuledger.api.requests.claims import ClaimRequest, ReleaseRequest
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.sharing import Why
from gpuledger.client.endpoint import route
from gpuledger.client.errors import CallFailed, Refused

REPLY_SECONDS = 10
POLL_SECONDS = 20
LONGEST_POLL_SECONDS = 30  # of a waiter far back in the queue
NEAR_THE_FRONT = 3  # up to this place, the reason for a wait can change while the place does not

T = TypeVar("T")


class Call(NamedTuple):
    method: str
    path: str
    reply: type[Any] = ClaimView
    body: object = None
    headers: Mapping[str, str] | None = None
    timeout: float | None = None  # by default, the client's own


Flow = Generator[Call | float, Any, T]


def create_claim(request: ClaimRequest, *, repeatable: bool = True) -> Call:
    """With an idempotency key, a retry after a lost reply cannot make a second claim."""
    key = {KEY_HEADER: secrets.token_hex(16)} if repeatable else None
    return Call("POST", "/v1/claims", ClaimView, request, key)


def change_claim(claim_id: str, action: str, body: object = None) -> Call:
    return Call("POST", route("/v1/claims/{}/{}", claim_id, action), ClaimView, body)


def poll_claim(claim: ClaimView, wait: float, timeout: float | None = None) -> Call:
    """A long poll, which is answered when the claim changes or after `wait` seconds."""
    wait = max(0, wait)
    path = route("/v1/claims/{}", claim.id, after=claim.position, wait=f"{wait:.3f}")
    return Call("GET", path, timeout=timeout or wait + REPLY_SECONDS)


def backoff(deadline: float) -> Iterator[float]:
    """Pauses for `retry` that double up to 2 s, with jitter, until a `monotonic()` deadline."""
    pause = 0.1
    while (left := deadline - monotonic()) > 0:
        yield min(pause * random.uniform(0.5, 1), left)
        pause = min(2 * pause, 2)


def retry(
    call: Call | Callable[[], Call],
    pauses: Iterable[float],
    *,
    on_outage: Callable[[CallFailed], None] | None = None,
    retry_busy: bool = True,
) -> Flow[Any]:
    """Make a call that is safe to repeat. After a temporary failure, pause and make it again.

    The failure is raised once `pauses` runs out. `on_outage` is given only the first failure.
    Pass a function as `call` to build the call anew for each attempt.
    """
    pauses = iter(pauses)
    while True:
        try:
            return (yield call if isinstance(call, Call) else call())
        except CallFailed as error:
            is_busy = isinstance(error, Refused) and error.status == HTTPStatus.TOO_MANY_REQUESTS
            pause = next(pauses, None)
            if pause is None or not error.is_passing or (is_busy and not retry_busy):
                raise
            if on_outage:
                on_outage(error)
                on_outage = None
        yield pause


def wait_in_queue(
    claim: ClaimView,
    deadline: float,
    *,
    reply_seconds: float = REPLY_SECONDS,
    on_reason: Callable[[ClaimView, Why], None] | None = None,
    on_outage: Callable[[CallFailed], None] | None = None,
) -> Flow[ClaimView]:
    """Poll until the claim leaves the queue. At the deadline, return it still queued.

    An outage is raised only if it lasts until the deadline. With `on_reason`, the service is also
    asked why the claim waits, whenever that may have changed.
    """
    longest = LONGEST_POLL_SECONDS if on_reason else POLL_SECONDS
    explained_place: int | None = None

    def time_left() -> float:
        return max(0, min(deadline - monotonic(), longest))

    def ask_why() -> Call:
        path = route("/v1/claims/{}/why", claim.id)
        return Call("GET", path, Why, timeout=time_left() + reply_seconds)

    def poll() -> Call:
        # A grant ends the poll at once, so a short poll serves only to refresh the place shown.
        wait = 2 + (claim.place or 0) / 5 if on_reason else longest
        return poll_claim(claim, min(wait, time_left()), time_left() + reply_seconds)

    while claim.state == "queued" and time_left():
        if on_reason and (claim.place != explained_place or (claim.place or 0) <= NEAR_THE_FRONT):
            on_reason(claim, (yield from retry(ask_why, backoff(deadline), on_outage=on_outage)))
            explained_place = claim.place
        claim = yield from retry(poll, backoff(deadline), on_outage=on_outage)
    return claim


def stop_waiting(claim_id: str, timeout: float | None = None) -> Flow[None]:
    """Cancel a queued claim, or release one that has just been granted."""
    call = change_claim(claim_id, "release", ReleaseRequest("gave up waiting"))
    with suppress(CallFailed):  # a claim that nobody polls or assigns ends within a minute anyway
        yield call._replace(timeout=timeout)


def end_reason(claim: ClaimView) -> str:
    """Why a claim ended or was told to end, with its note. Empty for any other claim."""
    return ": ".join(filter(None, [claim.release_reason, claim.note]))
