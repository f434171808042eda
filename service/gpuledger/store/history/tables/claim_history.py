"""Each claim's history, live or finished: built from its events, and kept in `claims`."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import select

from gpuledger.core.decisions.claims import MAX_REPORTED_AGE
from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Event
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import thousandths
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.state.apply import advance
from gpuledger.core.state.packed import to_us
from gpuledger.store.database import Database
from gpuledger.store.history.tables import spans
from gpuledger.store.pacing import UNPACED, Pace
from gpuledger.store.schema import claims


class ClaimHistory(msgspec.Struct, omit_defaults=True):
    """A claim, and what its events add about it. It is stored as JSON in `claims.body`."""

    claim: Claim  # whole, so that a new field of ClaimSpec reaches history with no edit here
    positions: list[int]  # of all its events
    reserved_by: str
    assigned_position: int | None = None
    released_by: str | None = None  # who began the release
    release_written_at: datetime | None = None
    granted_position: int | None = None  # set only if it waited in the queue first
    misdated_until: datetime | None = None  # when it was logged, if its start is implausible

    @property
    def position(self) -> int:
        """The row's key. A report as of an earlier position must not count the claim."""
        return self.granted_position or self.positions[0]


_encode = msgspec.json.Encoder().encode
parse = msgspec.json.Decoder(ClaimHistory).decode


def begins_claim(fact: ev.Fact) -> bool:
    if isinstance(fact, ev.ClaimReserved):
        return not fact.waited
    return isinstance(fact, ev.ClaimQueued)


def add_event(history: ClaimHistory | None, event: Event) -> ClaimHistory:
    """Start a history, or update `history` in place."""
    if history is None or begins_claim(event.data):
        # Older logs hold claims that a node with an unset clock dated 1970.
        written = event.time if event.time - event.occurred_at > MAX_REPORTED_AGE else None
        return ClaimHistory(
            advance(None, event), [event.position], event.actor, misdated_until=written
        )
    claim = history.claim = advance(history.claim, event)
    history.positions.append(event.position)
    if isinstance(event.data, ev.ClaimReserved):
        history.granted_position = event.position
    elif claim.state == "assigned":
        history.assigned_position = history.assigned_position or event.position
    elif claim.state in ("releasing", "released"):
        history.released_by = history.released_by or event.actor
        if claim.state == "released":
            history.release_written_at = event.time
    return history


def claim_row(history: ClaimHistory, clock_jumps: Sequence[Gap]) -> tuple[Any, ...]:
    """A row of `claims`, with the values in the order of the table's columns."""
    claim, written, summary = history.claim, history.release_written_at, history.claim.summary
    reserved_us = to_us(claim.reserved_at)
    # The span runs until the release was logged, since a report as of before then sees it open.
    span = spans.span_of(to_us(written) - reserved_us) if written else spans.OPEN
    return (
        history.position,
        claim.id,
        claim.task,
        claim.owner,
        claim.project,
        claim.node,
        claim.share_milli,
        reserved_us,
        claim.assigned_at and to_us(claim.assigned_at),
        claim.released_at and to_us(claim.released_at),
        history.assigned_position,
        claim.position if written else None,
        _busy_milli(claim, clock_jumps),
        span if claim.is_granted else spans.NEVER_GRANTED,
        _encode(history).decode(),
        history.misdated_until and to_us(history.misdated_until),
        claim.last_seen_at and to_us(claim.last_seen_at),
        claim.worker,
        claim.state,
        claim.enforcement,
        claim.program,
        history.reserved_by,
        history.released_by,
        claim.release_reason,
        claim.note,
        claim.queued_at and to_us(claim.queued_at),
        claim.enforced_at and to_us(claim.enforced_at),
        claim.exit_status,
        summary and summary.mean_utilisation,
        summary and summary.peak_memory_mib,
        summary and summary.energy_joules,
        claim.preemptible,
    )


def time_passed(start: datetime, end: datetime, clock_jumps: Sequence[Gap]) -> timedelta:
    """The time from `start` to `end`, less what the ledger's clock jumped over."""
    passed = end - start
    for jump in clock_jumps:
        passed -= max(timedelta(0), min(end, jump.end or end) - max(start, jump.start))
    return passed


def _busy_milli(claim: Claim, clock_jumps: Sequence[Gap]) -> int | None:
    if not (claim.released_at and claim.summary) or claim.summary.busy_seconds is None:
        return None
    lasted = time_passed(claim.reserved_at, claim.released_at, clock_jumps)
    held = lasted.total_seconds() * len(claim.gpus)
    return thousandths(min(1, claim.summary.busy_seconds / held)) if held > 0 else None


def holding_rows(history: ClaimHistory) -> list[tuple[Any, ...]]:
    reserved_us = to_us(history.claim.reserved_at)
    return [
        (history.position, slot, gpu.uuid, gpu.model, gpu.simulated, reserved_us, gpu.card_milli)
        for slot, gpu in enumerate(history.claim.gpus)
    ]


async def of_claims(database: Database, ids: list[str]) -> dict[str, ClaimHistory]:
    query = select(claims.c.body).where(claims.c.id.in_(ids)).order_by(claims.c.position)
    found = [parse(body) for (body,) in await database.fetch(query)]
    return {history.claim.id: history for history in found}


async def at(database: Database, positions: Iterable[int]) -> dict[int, ClaimHistory]:
    query = select(claims.c.position, claims.c.body).where(claims.c.position.in_(set(positions)))
    return {position: parse(body) for position, body in await database.fetch(query)}


async def of_task(
    database: Database,
    task: str,
    after: int,
    limit: int,
    pace: Pace = UNPACED,
    owner: str | None = None,
) -> list[ClaimHistory]:
    """The claims of that name, or only those of `owner`: oldest first, after a position."""
    query = (
        select(claims.c.body)
        .where(claims.c.task == task, claims.c.position > after)
        .order_by(claims.c.position + 0)  # + 0, or the planner may scan the primary key instead
        .limit(limit)
    )
    if owner is not None:
        query = query.where(claims.c.owner == owner)
    return [parse(body) async for (body,) in pace(await database.fetch(query))]
