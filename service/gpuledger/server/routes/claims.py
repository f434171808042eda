"""The routes of a claim's life: reserve, assign, extend and release."""

import secrets
from contextlib import suppress
from datetime import datetime, timedelta
from time import monotonic

from msgspec.structs import replace

from gpuledger.api.errors import Conflict, NoRoom, NotFound, NotLive
from gpuledger.api.protocol import KEY_HEADER
from gpuledger.api.requests.admin import LiftRequest
from gpuledger.api.requests.claims import AssignRequest, ClaimRequest, ExtendRequest, ReleaseRequest
from gpuledger.api.requests.reports import (
    CommandReport,
    ContainerReport,
    IncidentReport,
    RendezvousReport,
)
from gpuledger.api.views.claims import ClaimView, Steps
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import accounts
from gpuledger.core.decisions.access import require_control
from gpuledger.core.decisions.reserve import earlier_claim, search
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import WHOLE, Name, Position
from gpuledger.core.steps import Unfinished
from gpuledger.core.views import claim_view
from gpuledger.server.http.call import Call
from gpuledger.server.http.parsing import validate
from gpuledger.server.http.routing import Query, Routes, Wait
from gpuledger.server.leader import abandonment, long_polls
from gpuledger.store.history import who
from gpuledger.store.history.tables import claim_history
from gpuledger.store.history.tables.claim_history import ClaimHistory

STEPS_AT_ONCE = 64  # a longer search runs in slices, with other requests in between
MAX_SEARCHES = 5  # for one request, if other claims keep taking the room that it finds
CLOCK_SKEW = timedelta(seconds=5)

routes = Routes()


class ClaimQuery(Query, frozen=True):
    wait: Wait = 0
    after: Position | None = None


@routes("POST", "/v1/claims", statuses=(201, 202), headers={KEY_HEADER: Name})
async def reserve(call: Call, body: ClaimRequest) -> ClaimView:
    """Reserve GPUs: all that were asked for, or none.

    201 gives the claim. If the GPUs are not free now the reply is 409, or with `wait` 202 and a
    queued claim. Poll a queued claim at least every 60 s, or it is cancelled. 422 means that it
    would not fit even an idle, healthy fleet. With `nodes`, the reply is the first worker's claim,
    and its task lists the others. Send an `Idempotency-Key` to make a retry safe.
    """
    key = call.request.headers.get(KEY_HEADER)
    if key is not None:
        key = validate(key.removeprefix('"').removesuffix('"'), Name, KEY_HEADER)
    view = await make_claim(call, body, key)
    call.status = 202 if view.state == "queued" else 201
    return view


async def make_claim(call: Call, body: ClaimRequest, key: str | None) -> ClaimView:
    command = cmd.Reserve(call.caller, secrets.token_hex(8), body, key, STEPS_AT_ONCE)
    now, owner = call.term.writer.now(), body.owner or call.caller.name
    remarks = accounts.remarks(call.state, owner, body.project, now)
    try:
        is_new = call.submit(command)
    except Unfinished:
        now, is_new = await _reserve_in_slices(call, command)
    claim = await find_claim(
        call, command.claim if is_new else earlier_claim(call.state, command, now) or ""
    )
    call.term.scheduler.abandonment.note_poll(claim)
    view = claim_view(claim, call.state if claim.state == "queued" else None)
    return replace(view, remarks=remarks) if remarks else view


# aiohttp tries the routes under /v1/claims in this order, so the busiest come first.
@routes("POST", "/v1/claims/{id}/release")
async def release(call: Call, id: Name, body: ReleaseRequest) -> ClaimView:
    """Give a claim's GPUs back, or cancel the claim if it is queued.

    A claim that an agent assigned stays `releasing` until the agent reports that its processes are
    gone. Repeating a release is harmless. Only an admin may `force` one.
    """
    if body.occurred_at and (ahead := call.term.writer.clock.ahead_seconds()) > 0:
        body = _in_ledger_time(body, timedelta(seconds=ahead), call.term.writer.now())
    return await _change(call, id, cmd.Release(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/assign")
async def assign(call: Call, id: Name, body: AssignRequest) -> ClaimView:
    """Start using a reserved claim.

    From its owner or an admin, this makes a lease, which nothing enforces. From the node's agent,
    it records the enforcement in force. 409 if the claim is queued, releasing or released.
    """
    return await _change(call, id, cmd.Assign(call.caller, id, body))


@routes("GET", "/v1/claims/{id}", is_cheap=True)
async def get_claim(call: Call, id: Name, query: ClaimQuery) -> ClaimView:
    """Get a claim, live or finished. Its owner's request keeps a queued claim in the queue.

    With `wait`, the reply comes at the claim's next change, or after that many seconds. Set `after`
    to the `position` that you last saw, and a change since then is returned at once.
    """
    claim, changed = call.state.live(id), call.term.writer.long_polls
    until = monotonic() + query.wait
    unchanged = claim if claim and query.after in (None, claim.position) else None
    # Wait in stages, so that a queued claim counts as polled while the caller stays connected.
    while unchanged and call.state.live(id) is unchanged and note_poll(call, unchanged):
        if changed.closed or (left := until - monotonic()) <= 0:
            break
        await call.wait(long_polls.of_claim(id), min(left, abandonment.ABANDONED_SECONDS / 3))
    claim = await find_claim(call, id)
    note_poll(call, claim)
    return claim_view(claim, call.state)


@routes("GET", "/v1/claims/{id}/steps")
async def get_steps(call: Call, id: Name) -> Steps:
    """List what has happened to a claim: who acted, when and why."""
    events = await who.events_of(call.term.database, await history_record(call, id))
    return Steps([who.step(event) for event in events])


@routes("POST", "/v1/claims/{id}/extend")
async def extend(call: Call, id: Name, body: ExtendRequest) -> ClaimView:
    """Extend a claim, so that it ends no sooner than `duration` seconds from now."""
    return await _change(call, id, cmd.Extend(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/lift")
async def lift_hold(call: Call, id: Name, body: LiftRequest) -> ClaimView:
    """Offer again the GPUs that were withheld after a claim's forced release. Admins only."""
    return await _change(call, id, cmd.LiftHold(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/commands")
async def end_command(call: Call, id: Name, body: CommandReport) -> ClaimView:
    """Record that a command run inside a claim has ended. For the node's agent."""
    return await _change(call, id, cmd.EndCommand(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/containers")
async def note_container(call: Call, id: Name, body: ContainerReport) -> ClaimView:
    """Record a container that was created in a claim. For the node's agent."""
    return await _change(call, id, cmd.NoteContainer(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/rendezvous")
async def note_rendezvous(call: Call, id: Name, body: RendezvousReport) -> ClaimView:
    """Record where a gang's workers meet. For the agent of its first worker's node."""
    return await _change(call, id, cmd.NoteRendezvous(call.caller, id, body))


@routes("POST", "/v1/claims/{id}/incidents")
async def note_incident(call: Call, id: Name, body: IncidentReport) -> ClaimView:
    """Record that a claim's rules drifted, or that it is stuck or overran. For the node's agent."""
    return await _change(call, id, cmd.NoteIncident(call.caller, id, body))


async def _reserve_in_slices(call: Call, command: cmd.Reserve) -> tuple[datetime, Claim | None]:
    await call.acquire_slot()
    writer = call.term.writer
    for _ in range(MAX_SEARCHES):
        try:
            proposal = await call.term.scheduler.search_pace.finish(
                search(call.state, command, writer.now())
            )
        except NoRoom:
            if not earlier_claim(call.state, command, writer.now()):
                raise
            continue  # a retry with the same key was granted meanwhile
        call.check_token()
        with suppress(Unfinished):
            return writer.now(), call.submit(replace(command, proposal=proposal))
    raise NoRoom(
        "others took the room each time that it was found; try again, or wait in the queue"
    )


async def _change(call: Call, claim_id: str, command: cmd.Command) -> ClaimView:
    """Submit a command about one claim, which may have finished, and return the claim's view."""
    held_on = list(call.state.holds.get(claim_id, ()))
    try:
        changed = call.submit(command)
        if not changed and held_on and not call.state.live(claim_id):
            return claim_view(await _claim_of_lifted_hold(call, claim_id, held_on[0]))
        claim = changed if changed and changed.id == claim_id else await find_claim(call, claim_id)
        call.term.scheduler.abandonment.note_poll(claim)
        return claim_view(claim)
    except NotLive:
        finished = await find_claim(call, claim_id)
    require_control(call.caller, finished)
    if not isinstance(command, cmd.Release | cmd.LiftHold):  # repeating these is harmless
        raise Conflict(
            f"claim {claim_id} was released ({finished.release_reason})", "claim_released"
        )
    return claim_view(finished)


async def _claim_of_lifted_hold(call: Call, claim_id: str, node: str) -> Claim:
    """Makes up a released claim if the log has none: after a 404 the agent would keep trying."""
    with suppress(NotFound):
        return await find_claim(call, claim_id)
    now, position = call.term.writer.now(), call.state.position
    return Claim(
        id=claim_id,
        task=claim_id,
        worker=None,
        owner="",
        project=None,
        transient=False,
        node=node,
        gpus=(),
        share_milli=WHOLE,
        state="released",
        position=position,
        reserved_at=now,
        deadline=None,
        expires_at=None,
        released_at=now,
        release_reason="lost",
    )


def _in_ledger_time(body: ReleaseRequest, ahead: timedelta, now: datetime) -> ReleaseRequest:
    """Shift a node's true times to a ledger that is ahead, or the end would precede the start."""

    def moved(time: datetime | None) -> datetime | None:
        return time and (time + ahead if time <= now - ahead + CLOCK_SKEW else time)

    return replace(body, occurred_at=moved(body.occurred_at), last_seen_at=moved(body.last_seen_at))


def note_poll(call: Call, claim: Claim) -> bool:
    """Keep a queued claim alive if the caller may speak for it. False if the caller hung up."""
    transport, caller = call.request.transport, call.caller
    if transport is None or transport.is_closing():
        return False
    if (
        caller.role == "admin"
        or caller.name == claim.owner
        or (caller.role, caller.node) == ("agent", claim.node)
    ):
        call.term.scheduler.abandonment.note_poll(claim)
    return True


async def find_claim(call: Call, claim_id: str) -> Claim:
    return call.state.live(claim_id) or (await history_record(call, claim_id)).claim


async def history_record(call: Call, claim_id: str) -> ClaimHistory:
    if call.caller.role != "agent":  # an agent needs its slots for its long poll
        await call.acquire_slot()
    await call.term.derived.wait_for_history()
    found = await claim_history.of_claims(call.term.database, [claim_id])
    if not found:
        raise NotFound(f"there is no claim {claim_id}", "no_such_claim")
    return found[claim_id]
