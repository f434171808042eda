"""Corrects the times in the history tables after the ledger's clock has been set back."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace
from sqlalchemy import BigInteger, Table, case, delete, literal, or_, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.state.clock_changes import Correction
from gpuledger.core.state.packed import from_us, to_us
from gpuledger.core.steps import chunks
from gpuledger.store import schema
from gpuledger.store.database import Database
from gpuledger.store.history.tables import claim_history, job_history
from gpuledger.store.history.tables.claim_history import ClaimHistory
from gpuledger.store.log import PAGE
from gpuledger.store.schema import FOREVER, claims, job_members, jobs

_TIME_COLUMNS = {
    schema.holdings: ("reserved_us",),
    schema.notices: ("time_us",),
    schema.conditions: ("start_us", "end_us"),
    schema.late_events: ("occurred_us",),
}


async def correct_tables(
    database: Database, connection: AsyncConnection, correction: Correction, jumps: Sequence[Gap]
) -> None:
    """Apply a correction to every row. The tables must have reached its event, and no further."""
    since, made_at = to_us(correction.since), to_us(correction.made_at)
    first_wrong = min(since, made_at)
    by = literal(since - to_us(correction.time(correction.since)), BigInteger)
    for table, names in _TIME_COLUMNS.items():
        for column in (table.c[name] for name in names):
            true = case((column >= since, column - by), else_=literal(made_at, BigInteger))
            wrong = update(table).where(column >= first_wrong, column != FOREVER)
            await connection.execute(wrong.values({column: true}))

    is_wrong = or_(claims.c.released_us.is_(None), claims.c.released_us >= first_wrong)
    page = select(claims.c.position, claims.c.body).where(is_wrong).order_by("position").limit(PAGE)
    after = 0
    while found := (await connection.execute(page.where(claims.c.position > after))).all():
        await connection.execute(delete(claims).where(claims.c.position.in_([p for p, _ in found])))
        corrected = (redated(claim_history.parse(body), [correction]) for _, body in found)
        rows = [claim_history.claim_row(history, jumps) for history in corrected]
        await database.insert(connection, claims, rows)
        after = found[-1][0]
    await _correct_jobs(database, connection, correction, first_wrong)


async def _correct_jobs(
    database: Database, connection: AsyncConnection, correction: Correction, first_wrong: int
) -> None:
    def true(time: datetime | None) -> datetime | None:
        return time and correction.time(time)

    ids = await connection.scalars(select(jobs.c.id).where(jobs.c.end_us >= first_wrong))
    for id_ in ids.all():
        popping = delete(jobs).where(jobs.c.id == id_).returning(jobs.c.body)
        job = job_history.parse_job((await connection.execute(popping)).scalar_one())
        job.submitted_at = correction.time(job.submitted_at)
        job.started_at, job.ended_at = true(job.started_at), true(job.ended_at)
        await database.insert(connection, jobs, [job_history.job_row(job)])

        its = delete(job_members).where(job_members.c.job == id_)
        found = await connection.execute(its.returning(job_members.c.member, job_members.c.body))
        for some in chunks(found, PAGE):
            rows = []
            for index, body in some:
                member = job_history.parse_member(body)
                times = {"started_at": true(member.started_at), "ended_at": true(member.ended_at)}
                rows.append(job_history.member_row(id_, index, replace(member, **times)))
            await database.insert(connection, job_members, rows)


def redated(history: ClaimHistory, corrections: Iterable[Correction]) -> ClaimHistory:
    for correction in corrections:
        ended = history.claim.released_at
        if ended is None or ended >= min(correction.since, correction.made_at):
            claim, written = correction.claim(history.claim), history.release_written_at
            history = replace(
                history,
                claim=claim,
                release_written_at=written and max(correction.time(written), claim.reserved_at),
                misdated_until=history.misdated_until and correction.time(history.misdated_until),
            )
    return history


def redated_rows(
    table: Table, written: Sequence[tuple[Any, ...]], corrections: Sequence[Correction]
) -> Sequence[tuple[Any, ...]]:
    """These rows as `correct_tables` would leave them. Not for `claims`: see `redated`."""
    is_time = [column.name in _TIME_COLUMNS[table] for column in table.c] if corrections else []
    for correction in corrections:
        written = [
            tuple(redated_us(v, correction) if t else v for v, t in zip(row, is_time, strict=True))
            for row in written
        ]
    return written


def redated_us(written: int, correction: Correction) -> int:
    return written if written == FOREVER else to_us(correction.time(from_us(written)))
