"""The rules that every event must satisfy, whichever policy decided it.

The writer checks them before it stores an event, and replay and audit check them again.
"""

from gpuledger.core.log import events as ev
from gpuledger.core.log.errors import BadLog
from gpuledger.core.log.events import Event
from gpuledger.core.model.fields import WHOLE
from gpuledger.core.state.state import State

MAX_STEP_SECONDS = 1000 * 366 * 86400


def check(state: State, event: Event) -> None:
    """Raise BadLog unless the event may come next."""
    if reason := _violation(state, event):
        raise BadLog(event.position, reason)


def _violation(state: State, event: Event) -> str | None:
    if event.position != state.position + 1:
        return f"it follows position {state.position}"
    if event.time < state.time:
        return "time goes back"
    if event.occurred_at > event.time:
        return "it is dated after it was written"
    fact = event.data
    match fact:
        case ev.ClaimReserved():
            return _double_booking(state, fact)
        case ev.ClaimQueued():
            return f"claim {fact.claim} is live already" if state.live(fact.claim) else None
        case ev.ClaimPromoted() | ev.ClaimSetAside() | ev.ClaimCancelled():
            return None if fact.claim in state.queue.waiting else f"{fact.claim} is not queued"
        case ev.ClaimFact() if fact.claim not in state.claims:
            return f"claim {fact.claim} is not live"
        case ev.ClaimRenumbered():
            if [(g.uuid, g.parent) for g in fact.gpus] != [
                (g.uuid, g.parent) for g in state.claims[fact.claim].gpus
            ]:
                return f"claim {fact.claim} changes GPUs"
        case ev.JobFact():
            return _job_violation(state, fact)
        case ev.NodeRegistered():
            if len({gpu.uuid for gpu in fact.gpus}) != len(fact.gpus):
                return f"node {fact.node} lists one GPU twice"
        case ev.NodeFact() if fact.node not in state.nodes:
            return f"node {fact.node} is not registered"
        case ev.HoldPlaced():
            if state.hold(fact.claim, fact.node) or len(set(fact.gpus)) != len(fact.gpus):
                return f"the GPUs of claim {fact.claim} are held back twice"
        case ev.NodeRemoved() if fact.node in state.on_node:
            return f"node {fact.node} still has claims"
        case ev.HoldLifted() if not state.hold(fact.claim, fact.node):
            return f"claim {fact.claim} has no hold"
        case ev.IdentityForgotten() if fact.name not in state.sessions.identities:
            return f"no identity is known as {fact.name}"
        case ev.ClockStepped() | ev.ClockSetBack() if not 0 < fact.seconds < MAX_STEP_SECONDS:
            return f"it moves the clock by {fact.seconds} seconds"
    return None


def _job_violation(state: State, fact: ev.JobFact) -> str | None:
    job = state.jobs.live.get(fact.job)
    if isinstance(fact, ev.JobSubmitted) or (isinstance(fact, ev.JobRetried) and not job):
        if job or state.jobs.named(fact.spec.task, fact.spec.owner):
            return f"job {fact.job}, or another of its name and owner, is live already"
        if any(step < 1 for _, _, step in fact.spec.indexes.spans):
            return f"job {fact.job} has a step of less than 1"
        running = fact.running if isinstance(fact, ev.JobSubmitted) else ()
        return next((f"claim {c} is not live" for c in running if c not in state.claims), None)
    if job is None:
        return f"job {fact.job} is not live"
    if isinstance(fact, ev.JobAttemptStarted | ev.JobAttemptEnded):
        attempt = job.attempts.get(fact.member.index)
        if attempt is None or attempt.first_claim != fact.claim:
            return f"claim {fact.claim} is not an attempt at job {fact.job}"
    if isinstance(fact, ev.JobEnded) and (job.attempts or job.next_member()):
        return f"job {fact.job} ends before its members"
    return None


def _double_booking(state: State, fact: ev.ClaimReserved) -> str | None:
    if fact.claim in state.claims:
        return f"claim {fact.claim} is reserved twice"
    if fact.waited != (fact.claim in state.queue.waiting):
        return f"claim {fact.claim} {'was not' if fact.waited else 'is still'} queued"
    if not 0 < fact.share_milli <= WHOLE:
        return f"claim {fact.claim} has a share of {fact.share_milli} thousandths"
    if len({gpu.uuid for gpu in fact.gpus}) != len(fact.gpus):
        return f"claim {fact.claim} lists one GPU twice"
    scheduler = ev.scheduler_of(fact)
    for gpu in fact.gpus:
        if gpu.uuid in fact.conflicts and scheduler and state.is_run_by(fact.node, scheduler):
            continue  # an outside scheduler's grant, recorded as a conflict
        if state.free_milli(gpu.uuid) < fact.share_milli:
            others = ", ".join(state.holders[gpu.uuid])
            return f"two holders: {gpu.uuid} goes to claim {fact.claim} while {others} holds it"
        if fact.occurred_at and fact.occurred_at < state.vacancies.earliest(
            [gpu.uuid], fact.share_milli
        ):
            return f"two holders: claim {fact.claim} is dated into an earlier holding of {gpu.uuid}"
    return None
