"""Each job's history and its members', built from the job's events."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import delete
from sqlalchemy.ext.asyncio import AsyncConnection

from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Event
from gpuledger.core.model.attempt import Ending
from gpuledger.core.model.job import JobSpec, JobState, Stop, Tally
from gpuledger.core.state.packed import to_us
from gpuledger.core.steps import chunks
from gpuledger.store.database import Database
from gpuledger.store.pacing import Pace
from gpuledger.store.schema import FOREVER, job_members, jobs

ROWS_AT_ONCE = 1000


class JobHistory(msgspec.Struct, omit_defaults=True):
    """Stored as JSON in `jobs.body`."""

    id: str
    position: int
    spec: JobSpec
    submitted_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    tally: Tally = Tally()  # as of its last end
    stop: Stop | None = None  # the one in force
    first_stop: Stop | None = None  # the outcome of the members that have no row


class MemberHistory(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored as JSON in `job_members.body`. A member with no row has these defaults."""

    state: JobState = "waiting"
    attempt: int = 1
    ending: Ending | None = None
    claim: str | None = None
    node: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None

    def stopped(self, stop: Stop, time: datetime | None) -> "MemberHistory":
        return replace(self, state=stop.outcome, ending=stop.ending, ended_at=time)


_encode = msgspec.json.Encoder().encode
parse_job = msgspec.json.Decoder(JobHistory).decode
parse_member = msgspec.json.Decoder(MemberHistory).decode


async def take(
    database: Database, connection: AsyncConnection, batch: Sequence[Event], pace: Pace
) -> None:
    """Bring the two tables up to date with these events."""
    by_job: dict[str, list[Event]] = {}
    for event in batch:
        if isinstance(event.data, ev.JobFact):
            by_job.setdefault(event.data.job, []).append(event)
    older = [id_ for id_, its in by_job.items() if not isinstance(its[0].data, ev.JobSubmitted)]
    found: dict[str, JobHistory] = {}
    if older:
        deleting = delete(jobs).where(jobs.c.id.in_(older)).returning(jobs.c.id, jobs.c.body)
        found = {id_: parse_job(body) for id_, body in await connection.execute(deleting)}

    job_rows, member_rows = [], []
    async for id_, events in pace(by_job.items()):
        job = found.get(id_)
        members = await _pop_members(connection, id_, events, pace) if job else {}
        async for event in pace(events):
            if isinstance(event.data, ev.JobSubmitted):
                job = JobHistory(id_, event.position, event.data.spec, event.time)
            elif job:
                _add_event(job, members, event)
        if job:
            job_rows.append(job_row(job))
            member_rows += [member_row(id_, *each) async for each in pace(members.items())]
    for some in chunks(job_rows, ROWS_AT_ONCE):
        await database.insert(connection, jobs, some)
    for rows in chunks(member_rows, ROWS_AT_ONCE):
        await database.insert(connection, job_members, rows)


def job_row(job: JobHistory) -> tuple[Any, ...]:
    end_us = to_us(job.ended_at) if job.ended_at else FOREVER
    return job.position, job.id, job.spec.task, job.spec.owner, end_us, _encode(job).decode()


def member_row(job: str, index: int, member: MemberHistory) -> tuple[Any, ...]:
    return job, index, member.state, _encode(member).decode()


async def _pop_members(
    connection: AsyncConnection, job: str, events: list[Event], pace: Pace
) -> dict[int, MemberHistory]:
    """Delete the rows that these events can change, and return them to be inserted again."""
    indexes: set[int] = set()
    tests = []
    for fact in (event.data for event in events):
        match fact:
            case ev.JobAttemptStarted() | ev.JobAttemptEnded():
                indexes.add(fact.member.index)
            case ev.JobRetried():
                indexes.update(member.index for member in fact.members)
            case ev.JobStopped(index=int(index)):
                indexes.add(index)
            case ev.JobStopped():
                tests = [job_members.c.state == "waiting"]
    tests += [job_members.c.member.in_(some) for some in chunks(indexes, ROWS_AT_ONCE)]

    members = {}
    for test in tests:
        deleting = delete(job_members).where(job_members.c.job == job, test)
        rows = await connection.execute(
            deleting.returning(job_members.c.member, job_members.c.body)
        )
        members.update({index: parse_member(body) async for index, body in pace(rows)})
    return members


def _add_event(job: JobHistory, members: dict[int, MemberHistory], event: Event) -> None:
    fact, time = event.data, event.time
    match fact:
        case ev.JobAttemptStarted():
            job.started_at = job.started_at or time
            members[fact.member.index] = MemberHistory(
                "running", fact.member.attempt, None, fact.claim, fact.node, time
            )
        case ev.JobAttemptEnded():
            before = members.get(fact.member.index, MemberHistory())
            members[fact.member.index] = MemberHistory(
                state=fact.outcome or "waiting",
                attempt=(fact.next or fact.member).attempt,
                ending=fact.ending,
                claim=fact.claim,
                node=fact.ending.node if fact.outcome else None,
                started_at=before.started_at if before.attempt == fact.member.attempt else None,
                ended_at=time if fact.outcome else None,
            )
        case ev.JobStopped(index=int(index)):
            if (member := members.get(index, MemberHistory())).state == "waiting":
                members[index] = member.stopped(fact.stop, time)
        case ev.JobStopped():
            job.stop, job.first_stop = fact.stop, job.first_stop or fact.stop
            for index, member in members.items():
                if member.state == "waiting":
                    members[index] = member.stopped(fact.stop, time)
        case ev.JobRetried():
            job.stop = job.ended_at = None
            members.update({m.index: MemberHistory(attempt=m.attempt) for m in fact.members})
        case ev.JobEnded():
            job.ended_at, job.tally = time, fact.tally
