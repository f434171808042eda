"""What happens to a claim after it is reserved: assignment, extension, release and expiry."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from gpuledger.api.errors import Conflict, Forbidden, NotLive
from gpuledger.api.forms.times import show_duration
from gpuledger.api.job_endings import NODE_FAULTS
from gpuledger.api.requests.claims import AssignRequest, ReleaseRequest, RunnerReport
from gpuledger.api.requests.reports import ContainerReport
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.access import (
    require_admin,
    require_control,
    require_job_control,
    require_node,
)
from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Fact
from gpuledger.core.model.access import Caller
from gpuledger.core.model.attempt import Ending
from gpuledger.core.model.claim import Claim, Container, Hold, Rendezvous
from gpuledger.core.model.fields import ReleaseReason
from gpuledger.core.model.job import Stop
from gpuledger.core.scheduler.service_state import ServiceState

LEASE_LIFE = timedelta(hours=1)  # unless the claim or the request gives a duration
MAX_REPORTED_AGE = timedelta(days=2 * 366)  # an older time comes from a clock that was never set
NODE_CLOCK_SKEW = timedelta(seconds=60)


def assign(state: ServiceState, command: cmd.Assign, now: datetime) -> list[Fact]:
    caller, request = command.caller, command.request
    claim = _active(state, caller, command.claim)
    if caller.role == "agent":
        if claim.supervisor:
            return []
        # Binding a lease brings it under enforcement, and leaves its end where it was.
        expires_at = claim.expires_at if claim.state == "assigned" else claim.deadline
        expires_at = _within_quota(state, claim, expires_at)
        supervisor = request.supervisor or caller.name
        return [
            ev.ClaimAssigned(
                claim.id,
                request.enforcement,
                expires_at,
                supervisor,
                request.program,
                request.limits,
            )
        ]
    if claim.attempt:
        raise Conflict(f"claim {claim.id} is a job's, so only its agent starts it", "claim_of_job")
    if request != AssignRequest(duration=request.duration):
        raise Forbidden("only the node's agent may say how a claim is enforced", "role_not_allowed")
    if claim.state == "assigned":
        return []
    life = timedelta(seconds=request.duration) if request.duration else LEASE_LIFE
    expires_at = _within_quota(state, claim, claim.deadline or now + life)
    return [ev.ClaimAssigned(claim.id, "none", expires_at)]


def extend(state: ServiceState, command: cmd.Extend, now: datetime) -> list[Fact]:
    claim = _active(state, command.caller, command.claim)
    until = now + timedelta(seconds=command.request.duration)
    if claim.expires_at is None or until <= claim.expires_at:
        return []
    if (limit := _within_quota(state, claim, until)) != until and limit:
        longest = show_duration((limit - claim.reserved_at).total_seconds() - claim.skipped_seconds)
        raise Forbidden(
            f"a quota allows claim {claim.id} a hold of {longest} in all", "duration_over_quota"
        )
    for waiter in filter(None, map(state.queue.waiting.get, claim.went_before)):
        raise Conflict(
            f"claim {claim.id} was let past claim {waiter.claim.id} because it would end in time, "
            "and that one is still waiting; make a new claim instead"
        )
    return [ev.ClaimExtended(claim.id, max(until, claim.deadline or until))]


def release(state: ServiceState, command: cmd.Release, now: datetime) -> list[Fact]:
    caller, request = command.caller, command.request
    if request.force:
        require_admin(caller, "force a release")
    facts: list[Fact] = []
    if caller.role == "agent" and (hold := state.hold(command.claim, caller.node)):
        facts.append(lifted(hold, "the agent reports that its processes are gone"))
        if command.claim not in state.on_node.get(hold.node, ()):
            return facts
    claim = _live(state, caller, command.claim)
    if caller.role == "agent" and _has_lost_start(state, claim, command):
        # If it were released now, the agent would forget the task.
        raise Conflict(f"claim {claim.id} has not started, by the log; send the report first")
    if claim.is_granted and caller.role == "agent":
        _require_own_grant(claim)
        return [
            *facts,
            released_by_agent(state, claim, _without_impossible_end(claim, request, now), now),
        ]
    if claim.is_granted and request != ReleaseRequest(request.reason, request.force):
        raise Forbidden(
            "only the node's agent may say how and when a task ended", "role_not_allowed"
        )
    # The owner may be cancelling a queued gang, unaware that it has just been granted.
    leads_a_gang = claim.queued_at and claim.gang == claim.id and not request.force
    ending = (leads_a_gang and _unused_gang(state, claim)) or [claim]
    return [fact for each in ending for fact in _release_on_request(state, each, request)]


def _has_lost_start(state: ServiceState, claim: Claim, command: cmd.Release) -> bool:
    """Whether the claim's task ran, though a restore has left the claim unassigned."""
    if claim.supervisor:
        return False
    if command.caller.node in state.awaited:
        return command.request.cause in ("exited", "reboot")
    # The node has reported, but it may have made that report before the task started.
    return claim.transient and command.request.cause == "exited"


def release_task(state: ServiceState, command: cmd.ReleaseTask, now: datetime) -> list[Fact]:
    """Release in one decision, or the room that one claim frees would go to the task's waiters."""
    request = ReleaseRequest(command.request.reason, command.request.force)
    members = sorted(check_release_task(state, command), key=lambda claim: claim.is_granted)
    facts = [fact for claim in members for fact in _release_on_request(state, claim, request)]
    return [*_stop_jobs_of(state, command, members), *facts]


def _stop_jobs_of(
    state: ServiceState, command: cmd.ReleaseTask, members: list[Claim]
) -> list[Fact]:
    """A job would queue its next member, so releasing its task cancels it."""
    found = filter(None, (state.jobs.of_claim(claim.attempt, claim.owner) for claim in members))
    jobs = {job.id: job for job in found if not (job.stop and job.stop.outcome == "cancelled")}
    for job in jobs.values():
        require_job_control(command.caller, job.spec)
    stop = Stop("cancelled", Ending("cancelled", note=command.request.reason))
    return [ev.JobStopped(id_, stop) for id_ in jobs]


def check_release_task(state: ServiceState, command: cmd.ReleaseTask) -> list[Claim]:
    """The task's live claims. Raises unless the caller may end them all."""
    caller, members = command.caller, list(filter(None, map(state.live, command.claims)))
    if command.request.force:
        require_admin(caller, "force a release")
    if caller.role == "agent":
        raise Forbidden("an agent releases each claim by itself, once that claim is empty")
    for claim in members:
        require_control(caller, claim)
    return members


def abandon(state: ServiceState, command: cmd.Abandon, now: datetime) -> list[Fact]:
    facts: list[Fact] = []
    for claim in filter(None, map(state.live, command.claims)):
        if claim.state == "queued":
            facts.append(ev.ClaimCancelled(claim.id, "abandoned"))
        else:
            facts += [
                released(state, each, "abandoned", None) for each in _unused_gang(state, claim)
            ]
    return facts


def lift_hold(state: ServiceState, command: cmd.LiftHold, now: datetime) -> list[Fact]:
    require_admin(command.caller, "lift a hold")
    if holds := state.holds.get(command.claim):
        return [lifted(hold, command.request.reason) for hold in holds.values()]
    claim = _live(state, command.caller, command.claim)
    raise Conflict(f"claim {claim.id} is still {claim.state}; a hold follows a forced release")


def end_command(state: ServiceState, command: cmd.EndCommand, now: datetime) -> list[Fact]:
    claim = _reported_on(state, command.caller, command.claim)
    return [ev.ClaimCommandEnded(claim.id, command.request.program, command.request.exit_status)]


def note_container(state: ServiceState, command: cmd.NoteContainer, now: datetime) -> list[Fact]:
    claim = _reported_on(state, command.caller, command.claim)
    seen = container_seen(claim.id, command.request)
    return [] if seen.container == claim.container else [seen]


def container_seen(claim: str, report: ContainerReport) -> ev.ClaimContainerSeen:
    return ev.ClaimContainerSeen(claim, Container(report.id, report.image), report.enforcement)


def note_rendezvous(state: ServiceState, command: cmd.NoteRendezvous, now: datetime) -> list[Fact]:
    """The first choice stands, since a worker may have been given it."""
    claim, report = _reported_on(state, command.caller, command.claim), command.request
    if claim.gang != claim.id:
        raise Conflict(f"claim {claim.id} is not the first of a gang")
    chosen = ev.ClaimRendezvous(claim.id, Rendezvous(report.host, report.port))
    return [] if claim.rendezvous else [chosen]


def note_incident(state: ServiceState, command: cmd.NoteIncident, now: datetime) -> list[Fact]:
    claim, incident = _reported_on(state, command.caller, command.claim), command.request
    if not claim.supervisor and incident.kind != "overrun":
        raise Conflict(f"claim {claim.id} is not supervised by an agent")
    if incident.kind == "stuck" and claim.stuck == incident.detail:
        return []
    return [ev.ClaimIncident(claim.id, incident.kind, incident.detail)]


def expire(state: ServiceState, command: cmd.Expire, now: datetime) -> list[Fact]:
    return [fact for claim in due(state, command, now) for fact in end(state, claim, "expired")]


def due(state: ServiceState, command: cmd.Expire, now: datetime) -> list[Claim]:
    # While the ledger's time is ahead, a claim from before the jump ends by the true time.
    true_now = now - timedelta(seconds=command.ahead_seconds)
    ids = state.expiries.near(now) if command.claims is None else command.claims
    return [
        claim
        for claim in filter(None, map(state.claims.get, ids))
        if claim.expires_at
        and claim.expires_at <= now
        and (claim.expires_at <= true_now or claim.reserved_at > true_now)
        and (claim.state != "releasing" or not claim.supervisor)
        # Until its agent reports, a claim's end may be a stale one from a restored backup.
        and claim.node not in state.awaited
    ]


def released_by_agent(
    state: ServiceState, claim: Claim, request: ReleaseRequest, now: datetime
) -> ev.ClaimReleased:
    """The agent reports that the claim's processes are gone. An earlier reason to end it stands."""
    earliest = claim.assigned_at or claim.reserved_at
    ended = request.occurred_at and clamp(request.occurred_at, earliest, now)
    reason = claim.release_reason or request.stopped_for or request.cause or "requested"
    if claim.attempt and request.cause == "exited" and not request.stopped_for:
        reason = "exited"  # it ended before the agent stopped it, and so must not run again
    return ev.ClaimReleased(
        claim.id,
        reason,
        claim.note or request.reason,
        request.exit_status,
        request.summary or state.readings.so_far(claim),
        request.last_seen_at and clamp(request.last_seen_at, earliest, ended or now),
        request.signal,
        request.out_of_memory,
        _runner_ending(claim, request.runner_report),
        occurred_at=ended,
    )


def _runner_ending(claim: Claim, report: RunnerReport | None) -> Ending | None:
    """A node can blame only itself. A claim that was assigned did start, whatever a runner says."""
    if report is None or claim.assigned_at:
        return None
    node = claim.node if report.code in NODE_FAULTS else report.node or claim.node
    return Ending(report.code, node, report.exit_status, report.signal)


def released(
    state: ServiceState, claim: Claim, reason: ReleaseReason, note: str | None
) -> ev.ClaimReleased:
    return ev.ClaimReleased(claim.id, reason, note, summary=state.readings.so_far(claim))


def lifted(hold: Hold, reason: str) -> ev.HoldLifted:
    return ev.HoldLifted(hold.node, hold.claim, hold.gpus, reason)


def clamp(time: datetime, earliest: datetime, latest: datetime) -> datetime:
    """A node's clock may be off, but nothing ends before it began, or in the future."""
    return min(max(time, earliest), latest).astimezone(UTC)


def plausible_time(reported: datetime, now: datetime) -> datetime:
    """A time that a node reports, but `now` if it is in the future or from an unset clock."""
    return now if reported < now - MAX_REPORTED_AGE else clamp(reported, reported, now)


def end(
    state: ServiceState, claim: Claim, reason: ReleaseReason, note: str | None = None
) -> list[Fact]:
    """Release a claim at once if no agent supervises it. Otherwise ask its agent to end it."""
    if not claim.supervisor:  # a lease that was preempted keeps that as its reason
        return [released(state, claim, claim.release_reason or reason, claim.note or note)]
    # Device rules only govern new opens, so the GPUs stay taken until the agent has emptied it.
    return [] if claim.state == "releasing" else [ev.ClaimReleasing(claim.id, reason, note)]


def _without_impossible_end(claim: Claim, request: ReleaseRequest, now: datetime) -> ReleaseRequest:
    """Drop an end time from a wrong clock: the claim then ends now, and its time is unconfirmed."""
    began, ended = claim.assigned_at or claim.reserved_at, request.occurred_at
    if ended is None or began - NODE_CLOCK_SKEW <= ended <= now + NODE_CLOCK_SKEW:
        return request
    return replace(request, occurred_at=None, last_seen_at=began)


def _release_on_request(state: ServiceState, claim: Claim, request: ReleaseRequest) -> list[Fact]:
    """Release or cancel a claim for its owner or an admin."""
    if not request.force:
        _require_own_grant(claim)
    if claim.state == "queued":
        return [ev.ClaimCancelled(claim.id, "cancelled", request.reason)]
    if not request.force:
        return end(state, claim, "requested", request.reason)
    facts: list[Fact] = []
    if claim.supervisor:
        # The hold comes first, so that at no position do these GPUs look free.
        reason, gpus = f"released by force ({request.reason})", claim.uuids
        if earlier := state.hold(claim.id, claim.node):
            facts.append(lifted(earlier, "a forced release takes its place"))
            gpus = tuple(dict.fromkeys(gpus + earlier.gpus))
        facts.append(ev.HoldPlaced(claim.node, claim.id, gpus, claim.supervisor, reason, True))
    return [*facts, released(state, claim, "forced", request.reason)]


def _unused_gang(state: ServiceState, claim: Claim) -> list[Claim]:
    """The claim's whole gang if no member has been assigned, and otherwise nothing."""
    gang = state.gang_of(claim)
    return gang if all(member.state == "reserved" for member in gang) else []


def _within_quota(state: ServiceState, claim: Claim, until: datetime | None) -> datetime | None:
    """`until`, or the end of the longest hold that a quota allows if that comes first."""
    longest = state.quotas.shortest("duration", claim.owner, claim.project)
    if longest is None:
        return until
    limit = claim.reserved_at + timedelta(seconds=longest + claim.skipped_seconds)
    return min(limit, until or limit)


def _live(state: ServiceState, caller: Caller, claim_id: str) -> Claim:
    claim = state.live(claim_id)
    if claim is None:
        raise NotLive(f"there is no claim {claim_id}", "no_such_claim")
    require_control(caller, claim)
    return claim


def _granted(state: ServiceState, caller: Caller, claim_id: str) -> Claim:
    claim = _live(state, caller, claim_id)
    if claim.state == "queued":
        raise Conflict(f"claim {claim.id} is still queued", "claim_queued")
    return claim


def _reported_on(state: ServiceState, caller: Caller, claim_id: str) -> Claim:
    """A granted claim. Raises unless the caller may report for its node."""
    claim = _granted(state, caller, claim_id)
    require_node(caller, claim.node)
    return claim


def _active(state: ServiceState, caller: Caller, claim_id: str) -> Claim:
    claim = _granted(state, caller, claim_id)
    _require_own_grant(claim)
    if claim.state == "releasing":
        raise Conflict(
            f"claim {claim.id} is being released ({claim.release_reason})", "claim_releasing"
        )
    return claim


def _require_own_grant(claim: Claim) -> None:
    if claim.scheduler:
        raise Conflict(
            f"claim {claim.id} only records a {claim.scheduler} job; change it there",
            "other_scheduler",
        )
