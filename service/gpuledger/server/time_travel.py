"""Parses the times and positions in a query, and rebuilds the state as it was at one of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import NamedTuple

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.times import parse_time, parse_zone
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state_copies import discard
from gpuledger.server.http.call import Call
from gpuledger.server.leader.writer import Writer
from gpuledger.store import replay
from gpuledger.store.history import gaps

CLOCK_SKEW_SECONDS = 60  # a caller's "now" may be a little ahead of ours


class PointInTime(NamedTuple):
    state: ServiceState
    hash: bytes
    at: datetime
    unconfirmed: list[Gap]


def _parse(call: Call, text: str | None, tz: str) -> datetime | None:
    return parse_time(text, call.term.writer.now(), parse_zone(tz)) if text else None


def parse_period(
    call: Call, start_text: str | None, end_text: str | None, tz: str
) -> tuple[datetime | None, datetime | None]:
    start, end = _parse(call, start_text, tz), _parse(call, end_text, tz)
    if start and end and end <= start:
        raise Invalid("`to` must be later than `from`; a bare date means the start of that day")
    return start, end


def parse_past_time(call: Call, text: str | None, tz: str) -> datetime:
    at = _parse(call, text, tz)
    now = call.term.writer.now()
    if at and (at - now).total_seconds() > CLOCK_SKEW_SECONDS:
        raise Invalid(f"{text} is in the future: it is now {now:%Y-%m-%d %H:%M:%S} UTC")
    return min(at or now, now)


def check_position(call: Call, wanted: int) -> int:
    if wanted > call.state.position:
        raise Invalid(f"there is no position {wanted}: the log ends at {call.state.position}")
    return wanted


def state_now(writer: Writer) -> PointInTime:
    return PointInTime(writer.state, writer.head.hash, writer.now(), [])


@asynccontextmanager
async def state_at(call: Call, at: str | None, tz: str) -> AsyncIterator[PointInTime]:
    """The state `at` a time, or at a log position if `at` is a whole number. None means now."""
    if at is None:
        yield state_now(call.term.writer)
        return
    point = await _replayed(call, at, tz)
    try:
        yield point
    finally:
        await call.pace.finish(discard(point.state))


async def _replayed(call: Call, at: str, tz: str) -> PointInTime:
    term, pace = call.term, call.pace
    if at.isascii() and at.isdigit():
        upto = check_position(call, int(at))
        await term.writer.wait_for_commit()
        fold = await replay.replay(term.database, upto, pace=pace)
        return PointInTime(fold.state, fold.head.hash, fold.state.time, [])
    moment = parse_past_time(call, at, tz)
    known_upto = await term.derived.wait_for_history()
    fold = await replay.replay_to_time(term.database, moment, known_upto, pace)
    unconfirmed = gaps.during((await gaps.fleet_wide(term.database)).both(), moment, moment)
    return PointInTime(fold.state, fold.head.hash, moment, unconfirmed)
