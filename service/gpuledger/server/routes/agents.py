"""The routes by which agents report to the service."""

import logging
from datetime import timedelta
from itertools import takewhile

from msgspec.structs import asdict, replace

from gpuledger.api.protocol import CLOCK_HEADER
from gpuledger.api.requests import partial_reports
from gpuledger.api.requests.reports import HeartbeatReport, ObservedJobs, Poll, Report
from gpuledger.api.views.fleet import Polled, Pulse
from gpuledger.core import commands as cmd
from gpuledger.core import views
from gpuledger.core.decisions import idle, observed_jobs, recovery
from gpuledger.core.decisions.access import require_node
from gpuledger.core.log.chain import Head
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import NodeName
from gpuledger.core.steps import chunks
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Routes
from gpuledger.server.leader import long_polls
from gpuledger.server.routes.fleet import CLAIMS_AT_ONCE
from gpuledger.store.history.tables import claim_history
from gpuledger.store.pacing import UNPACED

# Heartbeat replies list revocations this recent. An agent that missed them has since sent a report,
# whose reply lists all.
RECENT = timedelta(minutes=2)
LOOKUPS_AT_ONCE = 250
HEARTBEATS_PER_SECOND = 800  # from the whole fleet, as far as the node timeout allows

logger = logging.getLogger(__name__)
routes = Routes()


# aiohttp tries the routes under /v1/nodes in this order, so the busiest come first.
@routes("POST", "/v1/nodes/{name}/poll", salvage=partial_reports.poll)
async def poll(call: Call, name: NodeName, body: Poll) -> Polled:
    """Send a heartbeat, and wait for a change to the node's claims and holds, in one request.

    For the node's agent. Set `after` to the `position` of the last reply. Without it, or if the
    service needs a report, the reply comes at once. While this agent is connected, an agent with
    another `supervisor` is refused.
    """
    require_node(call.caller, name)
    call.term.agent_sessions.register(name, body.supervisor, call.request.transport)
    await _take_heartbeat(call, name, body)
    state, polls, topic = call.state, call.term.writer.long_polls, long_polls.of_node(name)
    if polls.is_unchanged(topic, body.after) and not views.report_needed(state, name):
        await call.wait(topic, body.wait)
    if polls.is_unchanged(topic, body.after):
        return Polled(**asdict(_pulse(call, name, _recently_revoked(call))))
    await call.acquire_slot()
    pulse = _pulse(call, name, _recently_revoked(call))
    heading = Polled(**asdict(pulse), changed=True, holds=state.holds_on(name))
    claims = state.claims_on(name)
    pace = call.term.timers.pace if len(claims) > CLAIMS_AT_ONCE else UNPACED
    encoded = await long_replies.encode_list(pace, (views.claim_view(c, state) for c in claims))
    return await long_replies.send(call, heading, claims=encoded)


@routes("POST", "/v1/nodes/{name}/heartbeat", salvage=partial_reports.heartbeat)
async def heartbeat(call: Call, name: NodeName, body: HeartbeatReport) -> Pulse:
    """Tell the service that a node's agent is alive, and send its readings.

    For the node's agent. After its first heartbeat, a node is marked silent if heartbeats stop. The
    reply says when to send the next one, and whether the service needs a report.
    """
    await _take_heartbeat(call, name, body)
    return _pulse(call, name, _recently_revoked(call))


@routes("POST", "/v1/nodes/{name}/report", salvage=partial_reports.report)
async def report(call: Call, name: NodeName, body: Report) -> Pulse:
    """Report a node's inventory and every claim that its agent runs.

    For the node's agent. After the service restarts, the node takes no claims until this arrives.
    An entry that is invalid, or conflicts with the log, withholds only the GPUs that it concerns.
    """
    require_node(call.caller, name)
    agent_sessions = call.term.agent_sessions
    agent_sessions.register(name, body.supervisor, call.request.transport)
    async with agent_sessions.report_lock(name):
        call.submit(cmd.RevokeAgain(call.caller, f"node {name}", body.revoked))
        if seen := body.seen:
            head = Head(seen.position, bytes.fromhex(seen.hash))
            if not await call.term.checkpoints.is_in_log(head):
                call.submit(cmd.NoteBreak(call.caller, name, seen))  # even if the rest is refused
        await _take_report(call, name, body)
        call.state.reported(name)
        call.term.writer.serve_queue()
    await call.term.revocations.remember(call.state.revoked if body.revoked else ())
    _note_alive(call, name)
    return _pulse(call, name, tuple(call.state.revoked))


@routes("PUT", "/v1/nodes/{name}/jobs", salvage=partial_reports.jobs)
async def take_jobs(call: Call, name: NodeName, body: ObservedJobs) -> Pulse:
    """Record an outside scheduler's jobs on a node, with their true start and end times.

    For the agent of a node whose report named a `scheduler`. Repeating a request is harmless.
    Overlapping jobs are recorded as a conflict. A live job that is left out is closed as lost,
    unless the last of the `silences` still lasts. The node counts as silent during each of those.
    """
    require_node(call.caller, name)
    async with call.term.agent_sessions.report_lock(name):
        finished = await _FinishedClaims(call).look_up([job.id for job in body.jobs])
        live = {job.id for job in body.jobs if call.state.live(job.id)}
        unreadable = body.unreadable if isinstance(body, partial_reports.SalvagedJobs) else ()
        for job in unreadable:
            logger.error("a job cannot be recorded", extra={"node": name, "reason": job.problem})
        known = frozenset([*(job.id for job in body.jobs), *(job.id for job in unreadable)])
        unfinished = [job for job in body.jobs if job.id not in finished]
        now = call.term.writer.now()
        unfinished = observed_jobs.not_yet_recorded(call.state, name, unfinished, now)
        call.submit(cmd.NoteSilences(call.caller, name, body.silences))
        if not call.state.nodes[name].silent_source:
            new = tuple(job for job in unfinished if job.id not in live)
            call.submit(cmd.CloseLostObservedJobs(call.caller, name, known, new))
        steps = observed_jobs.steps(call.caller, name, unfinished)
        async for step in call.term.timers.pace(steps):
            # Skip jobs that were live: an admin may have ended one since, and it must not restart.
            if not (isinstance(step, cmd.BeginObservedJob) and step.job.id in live):
                call.submit(step)
    _note_alive(call, name)
    return _pulse(call, name)


async def _take_heartbeat(call: Call, node: str, heartbeat: HeartbeatReport) -> None:
    call.submit(cmd.Heartbeat(call.caller, node, heartbeat.outside))
    _note_alive(call, node)
    call.state.readings.take(node, heartbeat.gpus, heartbeat.claims)
    if heartbeat.claims and call.state.quotas.given:  # older readings may predate an outage
        await _check_idle(call, node)


async def _check_idle(call: Call, node: str) -> None:
    """One decision for each idle claim, since each decision may have to check a whole gang."""
    async for claim in call.term.timers.pace(call.state.claims_on(node)):
        if idle.passed_limit(call.state, claim):
            call.submit(cmd.CheckIdle(SYSTEM, claim.id))


async def _take_report(call: Call, node: str, report: Report) -> None:
    """Apply a report in parts. The node takes no claims between parts, or if a part is refused."""
    state, finished = call.state, _FinishedClaims(call)
    await finished.look_up([line.id for line in report.claims])
    unreadable = report.unreadable if isinstance(report, partial_reports.SalvagedReport) else ()
    command = cmd.TakeReport(call.caller, node, report, finished.claims, unreadable)
    async for part in call.term.timers.pace(recovery.parts(state, command)):
        await finished.look_up([line.id for line in part.claims])
        state.await_report(node)
        try:
            call.submit(replace(command, part=part))
        finally:
            if node not in state.nodes:
                state.awaited.nodes.discard(node)
        call.term.timers.note_alive(node)
        # Only the first part applies these fields: a heartbeat may bring newer values meanwhile.
        command = replace(command, report=replace(report, outside=None, fences=None))


class _FinishedClaims:
    """Asks history whether claims that are not live have finished, or were lost from the log."""

    def __init__(self, call: Call) -> None:
        self.claims: dict[str, Claim] = {}
        self._call = call
        self._looked_up: set[str] = set()

    async def look_up(self, ids: list[str]) -> dict[str, Claim]:
        """Add the finished claims among `ids` to `self.claims`, and return that."""
        state, term = self._call.state, self._call.term
        # Loop, since more claims may finish during a query.
        while unknown := [id_ for id_ in ids if not state.live(id_) and id_ not in self._looked_up]:
            await term.derived.wait_for_history()
            for some in chunks(unknown, LOOKUPS_AT_ONCE):
                records = await claim_history.of_claims(term.database, some)
                self.claims.update({id_: record.claim for id_, record in records.items()})
            self._looked_up.update(unknown)
        return self.claims


def _note_alive(call: Call, node: str) -> None:
    if node in call.state.nodes:
        call.term.timers.note_alive(node)
    call.term.writer.clock.record_agent_clock(node, call.request.headers.get(CLOCK_HEADER))


def _recently_revoked(call: Call) -> tuple[str, ...]:
    revoked, since = call.state.revoked, call.term.writer.now() - RECENT
    return tuple(takewhile(lambda hash_: revoked[hash_] > since, reversed(revoked)))[::-1]


def _pulse(call: Call, node: str, revoked: tuple[str, ...] = ()) -> Pulse:
    timers, state = call.term.timers, call.state
    head_hash = call.term.writer.head.hash.hex()
    needed = views.report_needed(state, node)
    interval = timers.heartbeat_interval
    spacing = min(timers.longest_spacing, len(state.nodes) / HEARTBEATS_PER_SECOND)
    return Pulse(state.position, head_hash, state.time, needed, interval, revoked, spacing)
