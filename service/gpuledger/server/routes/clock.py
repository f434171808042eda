"""The routes that show the ledger's time, and correct it after a wrong clock."""

from datetime import timedelta

from gpuledger.api.errors import Conflict, Invalid
from gpuledger.api.forms.times import show_duration
from gpuledger.api.requests.admin import SetClockRequest
from gpuledger.api.views.fleet import ClockView
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.access import require_admin
from gpuledger.core.log.events import ClockStepped
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Routes
from gpuledger.server.leader.clock import REMOTE_TOLERANCE_SECONDS, TOLERANCE_SECONDS
from gpuledger.store import log
from gpuledger.store.history import gaps

GAPS_LISTED = 10

routes = Routes()


@routes("GET", "/v1/clock", is_cheap=True)
async def get_clock(call: Call) -> ClockView:
    """Compare the ledger's time with the clocks of the service, the database and the agents."""
    return call.term.writer.clock.view()


@routes("POST", "/v1/clock/set-back")
async def set_clock_back(call: Call, body: SetClockRequest) -> ClockView:
    """Set a ledger that is ahead back to the time that most clocks give. Admins only.

    History then shows the events since the jump at their true times. No stored event changes. 409
    if the ledger is not ahead, or if several gaps could be the jump: then name it in `since`.
    """
    require_admin(call.caller, "set the ledger's clock")
    writer = call.term.writer
    if (seconds := writer.clock.ahead_seconds()) <= 0:
        raise Conflict(
            "the ledger's time is not ahead of most clocks; `gpuledger clock` shows them"
        )
    upto = await call.term.derived.wait_for_history()
    times, least = await log.Times.of(call.term.database), seconds - TOLERANCE_SECONDS
    first_wrong = await _first_wrong_event(times, seconds, upto, body.since)
    # The earliest time that the wrong clock can have shown. Some facts predate their own event.
    since = await times.at(max(1, first_wrong - 1)) + timedelta(seconds=least * (first_wrong > 1))
    if abs(writer.clock.ahead_seconds() - seconds) > TOLERANCE_SECONDS:
        raise Conflict("the clocks have changed meanwhile; `gpuledger clock` shows them")
    call.submit(cmd.SetClockBack(call.caller, seconds, since, body))
    return writer.clock.view()


async def _first_wrong_event(times: log.Times, seconds: float, upto: int, given: int | None) -> int:
    """The first position after the jump. A quiet period leaves a like gap, so this may refuse."""
    least, error = seconds - TOLERANCE_SECONDS, show_duration(seconds)
    if given:
        if given > upto or (given > 1 and not await times.last_gap(least, given - 1, given)):
            raise Invalid(f"the log's time does not jump by {error} at position {given}")
        return given
    for event in reversed(await gaps.clock_steps(times.database)):
        if not isinstance(event.data, ClockStepped):
            break
        if abs(event.data.seconds - seconds) <= REMOTE_TOLERANCE_SECONDS and event.position < upto:
            return event.position + 1
    found: list[int] = []
    while len(found) < GAPS_LISTED and (gap := await times.last_gap(least, 1, upto)):
        found, upto = [*found, gap], gap - 1
    if len(found) > 1:
        places = [f"{gap} (at {await times.at(gap):%Y-%m-%d %H:%M} UTC)" for gap in found]
        raise Conflict(
            f"the log has several gaps of {error} or more, so say with `since` at which position "
            f"the wrong times begin. The last gaps end at {', '.join(places)}"
        )
    return found[0] if found else 1
