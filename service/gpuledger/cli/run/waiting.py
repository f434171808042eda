"""Waiting in the queue as `run` and `reserve` do: with progress lines, and cancelled by signals."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import cast

import msgspec

from gpuledger.api.codes import Code
from gpuledger.api.errors import Conflict, NoRoom, Refusal
from gpuledger.api.forms.times import show_duration
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.sharing import Why
from gpuledger.cli.output.advice import with_advice
from gpuledger.cli.run.agent_calls import Failed
from gpuledger.client import flows
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from gpuledger.client.errors import CallFailed

REPLY_SECONDS = 3  # short, so that a frozen service barely delays Ctrl-C or --timeout

Say = Callable[[str], None]


class _Signalled(BaseException):
    pass


def until_granted(client: Client, claim: ClaimView, timeout: float | None, say: Say) -> ClaimView:
    """Return the claim once it is granted. On a timeout, an error or a signal, cancel it."""
    if claim.state != "queued":
        return claim
    with _cancelled_on_failure(client, claim.id):
        claim = _wait(client, claim, inf if timeout is None else timeout, say)
    if claim.state not in ("reserved", "assigned"):
        message = f"claim {claim.id} ended while it waited ({flows.end_reason(claim)})"
        raise Conflict(message, "claim_released")
    return claim


def through_agent(agent: str, queued: object, timeout: float | None, say: Say) -> str:
    """`until_granted` for the wrapper, which has plain JSON. Returns the claim's id."""
    client = Client(Endpoint(socket=agent))
    try:
        return until_granted(client, msgspec.convert(queued, ClaimView), timeout, say).id
    except (CallFailed, Refusal) as error:
        raise Failed(with_advice(error)) from None


def _wait(client: Client, claim: ClaimView, timeout: float, say: Say) -> ClaimView:
    place, reason, code = None, "", ""

    def on_reason(polled: ClaimView, why: Why) -> None:
        nonlocal place, reason, code
        if why.place and (polled.place, why.reason) != (place, reason):
            say(f"claim {claim.id} is number {why.place:,} in the queue: {why.reason}")
        place, reason, code = polled.place, why.reason, why.code

    flow = flows.wait_in_queue(
        claim,
        monotonic() + timeout,
        reply_seconds=REPLY_SECONDS,
        on_reason=on_reason,
        on_outage=lambda error: say(f"{error}; claim {claim.id} goes on waiting"),
    )
    try:
        if (last := client.run(flow)).state != "queued":
            return last
    except CallFailed as error:
        if not error.is_passing:  # otherwise an outage has lasted until the timeout
            raise
    message = f"gave up after {show_duration(timeout)}{reason and ': '}{reason}"
    raise NoRoom(message, cast(Code, code) or None)


@contextmanager
def _cancelled_on_failure(client: Client, claim_id: str) -> Iterator[None]:
    """Cancel the claim if the block raises or a signal ends it. Then die of that signal."""

    def interrupt(number: int, _: object) -> None:
        restore()  # so that a second signal does not wait for the service
        raise _Signalled(number)

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    fatal = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {n: h for n in fatal if (h := signal.getsignal(n)) is not signal.SIG_IGN}
    try:
        for number in handlers:
            signal.signal(number, interrupt)
        yield
    except BaseException as error:
        client.run(flows.stop_waiting(claim_id, REPLY_SECONDS))
        if isinstance(error, _Signalled):
            signal.signal(error.args[0], signal.SIG_DFL)
            signal.raise_signal(error.args[0])
        raise
    finally:
        restore()
