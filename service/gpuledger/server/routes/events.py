"""The routes for the raw log: pages, a live stream, the export, checkpoints and breaks.

Events are read from the database as fast as the reader takes them, so a slow reader holds nothing
in memory and cannot hold up the writer.
"""

from collections.abc import AsyncIterator

import msgspec

from gpuledger.api.errors import Conflict
from gpuledger.api.requests.admin import AcknowledgeRequest
from gpuledger.api.requests.reports import Checkpoint
from gpuledger.api.views.fleet import BreakList
from gpuledger.api.views.history import EventPage, EventView
from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.log import chain, export
from gpuledger.core.log.chain import Entry
from gpuledger.core.model.fields import Name, Position
from gpuledger.core.steps import chunks
from gpuledger.server import time_travel
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.parsing import validate
from gpuledger.server.http.routing import Limit, Query, Routes, Wait
from gpuledger.server.leader import long_polls
from gpuledger.store import log

EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/jsonl"
KEEP_ALIVE_SECONDS = 15
EVENTS_AT_ONCE = 100

routes = Routes()


class EventsQuery(Query, frozen=True):
    after: Position = 0
    limit: Limit = 1000
    wait: Wait = 0


class ExportQuery(Query, frozen=True):
    upto: Position | None = None


@routes("GET", "/v1/events", headers={"Last-Event-ID": Name}, streams=EVENT_STREAM)
async def list_events(call: Call, query: EventsQuery) -> EventPage | None:
    """List the events `after` a position. Auditors and admins only.

    If there are none yet, wait up to `wait` seconds for one. With `Accept: text/event-stream`, the
    reply is an endless stream of server-sent events, which `Last-Event-ID` resumes. Send that
    header as POSITION:HASH to get 409 if the log no longer holds the event.
    """
    call.require_auditor("read raw events")
    if EVENT_STREAM in call.request.headers.get("Accept", ""):
        resume = call.request.headers.get("Last-Event-ID")
        await _stream(
            call,
            await _resume_position(call, resume)
            if resume
            else time_travel.check_position(call, query.after),
        )
        return None
    if query.after >= call.state.position:
        await call.wait(long_polls.LOG, query.wait)
    upto = call.state.position
    await call.term.writer.wait_for_commit()
    events, last = long_replies.JsonList(), min(upto, query.after + query.limit)
    async for entries in _batches(call, query.after, last):
        for entry in entries:
            events.add(_view(entry))
    more = call.link(after=last) if last < upto else None
    return await long_replies.send(call, EventPage([], more), events=events)


@routes("GET", "/v1/audit/checkpoint")
async def get_checkpoint(call: Call) -> Checkpoint:
    """Get the log's newest position and hash. Keep them to detect a later rewrite of the log."""
    position, hash_ = call.term.writer.head
    return Checkpoint(position, hash_.hex(), call.state.time)


@routes("GET", "/v1/audit/export", streams=JSON_LINES)
async def export_log(call: Call, query: ExportQuery) -> None:
    """Export the log as JSON Lines, whole or `upto` a position. Auditors and admins only."""
    call.require_auditor("export the log")
    upto = (
        call.state.position if query.upto is None else time_travel.check_position(call, query.upto)
    )
    stream = await call.open_stream(JSON_LINES)
    async for entries in _batches(call, 0, upto):
        await stream.write(export.write(entries))


@routes("POST", "/v1/audit/acknowledge")
async def acknowledge_breaks(call: Call, body: AcknowledgeRequest) -> BreakList:
    """Clear the warnings of lost events from the status, and list them. Admins only.

    History keeps the record of each break.
    """
    acknowledged = views.open_breaks(call.state, with_tokens=True)
    call.submit(cmd.AcknowledgeBreaks(call.caller, body))
    return BreakList(acknowledged)


async def _batches(call: Call, after: int, upto: int) -> AsyncIterator[list[Entry]]:
    async for entries in log.pages(call.term.database, after, upto):
        async for some in call.pace(chunks(entries, EVENTS_AT_ONCE)):
            call.check_token()
            yield some


async def _resume_position(call: Call, last_id: str) -> int:
    if ":" not in last_id:
        return time_travel.check_position(call, validate(last_id, Position, "Last-Event-ID"))
    seen = export.parse_checkpoint(last_id)
    if not await log.contains(call.term.database, seen):
        raise Conflict(
            f"the log no longer holds {last_id}: it was restored or rewritten", "log_rewritten"
        )
    return seen.position


async def _stream(call: Call, after: int) -> None:
    writer = call.term.writer
    stream = await call.open_stream(EVENT_STREAM)
    await stream.write(b"retry: 1000\n\n")
    while not writer.long_polls.closed:
        if after == call.state.position:
            await call.wait(long_polls.LOG, KEEP_ALIVE_SECONDS)
        upto = call.state.position
        await writer.wait_for_commit()
        if upto == after:
            await stream.write(b":\n\n")
        async for entries in _batches(call, after, upto):
            await stream.write(b"".join(map(_message, entries)))
        after = upto


def _view(entry: Entry) -> EventView:
    event = chain.envelope(entry)
    return EventView(
        event.v, event.position, event.time, event.type, event.actor, event.data, entry.hash.hex()
    )


def _message(entry: Entry) -> bytes:
    return b"id: %d\ndata: %s\n\n" % (entry.position, msgspec.json.encode(_view(entry)))
