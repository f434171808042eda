"""How events change the state. Live traffic, restart, audit and time travel all use this."""

from datetime import datetime

from msgspec.structs import replace

from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Event
from gpuledger.core.model.access import Token
from gpuledger.core.model.claim import Claim, Hold
from gpuledger.core.model.claim_spec import spec_fields
from gpuledger.core.model.log_gaps import Break, ClockAnchor
from gpuledger.core.model.node import Node, Outsider
from gpuledger.core.model.session import Session
from gpuledger.core.state import apply_jobs, clock_changes
from gpuledger.core.state.idempotency_keys import Key
from gpuledger.core.state.queue import Waiter
from gpuledger.core.state.request_mix import shape_of
from gpuledger.core.state.state import State

BREAKS_KEPT = 20


def apply(state: State, event: Event) -> Claim | None:
    """Fold one event into the state. Returns the claim that it changed, as it now stands."""
    state.position, state.time = event.position, event.time
    state.keys.forget(event.position, event.time)
    fact = event.data
    match fact:
        case ev.ClaimFact():
            return _apply_to_claim(state, event, fact)
        case ev.JobFact():
            apply_jobs.apply_to_job(state, event, fact)
        case ev.NodeRegistered():
            state.put_node(_registered(state.nodes.get(fact.node), fact))
        case ev.NodeConnected():
            node = replace(state.nodes[fact.node], has_agent=True, scheduler=ev.scheduler_of(fact))
            node = replace(node, takes_jobs=fact.takes_jobs, trusted=fact.trusted)
            state.put_node(replace(node, enforcement=fact.enforcement))
        case ev.NodeSilent():
            node = replace(state.nodes[fact.node], silent_source=fact.source)
            state.put_node(replace(node, silent_since=event.occurred_at))
        case ev.NodeReturned():
            state.put_node(replace(state.nodes[fact.node], silent_since=None, silent_source=None))
        case ev.NodeRemoved():
            state.remove_node(fact.node)
        case ev.FenceFact():
            node = state.nodes[fact.node]
            raised = {fact.cgroup} if isinstance(fact, ev.FenceRaised) else set()
            fences = sorted(set(node.fences) - {fact.cgroup} | raised)
            state.put_node(replace(node, fences=tuple(fences)))
        case ev.CordonFact():
            reason = fact.reason if isinstance(fact, ev.CordonPlaced) else None
            if fact.gpu:
                state.set_gpu_cordon(fact.gpu, reason)
            else:
                state.put_node(replace(state.nodes[fact.node], cordon=reason))
        case ev.GpuUsedOutside():
            node = state.nodes[fact.node]
            others = (outsider for outsider in node.outsiders if outsider.gpu != fact.gpu)
            these = (Outsider(fact.gpu, user, user in fact.unclaimed) for user in fact.users)
            state.put_node(replace(node, outsiders=(*others, *these)))
        case ev.HoldPlaced():
            state.add_hold(
                Hold(fact.claim, fact.node, fact.gpus, fact.supervisor, fact.reason, fact.forced)
            )
        case ev.HoldLifted():
            state.remove_hold(fact.claim, fact.node)
        case ev.TokenIssued():
            holder, times = (fact.name, fact.role, fact.node), (event.time, fact.expires_at)
            state.put_token(Token(*holder, fact.secret_hash, *times, fact.trusted, fact.invitation))
        case ev.TokenRevoked():
            state.remove_token(fact.name)
        case ev.SessionStarted():
            state.sessions.start(
                Session(fact.session, fact.kind, fact.grant, event.time, fact.expires_at)
            )
        case ev.IdentityForgotten():
            del state.sessions.identities[fact.name]
        case ev.SessionEnded() if fact.session in state.sessions.by_id:
            state.sessions.end(fact.session, event.actor)
        case ev.SessionEnded():
            _void_cookie(state, fact)
        case ev.QuotaSet():
            state.set_quota((fact.scope, fact.name), fact.quota)
        case ev.ProjectChanged():
            before = state.quotas.members.get(fact.project, frozenset())
            state.set_members(fact.project, before.union(fact.added).difference(fact.removed))
        case ev.ProjectOpened():
            state.set_members(fact.project, None)
        case ev.ProjectRuleSet():
            state.projects.rule = fact.rule
        case ev.DefaultProjectSet():
            state.set_default_project(fact.user, fact.project)
        case ev.BudgetLow():
            state.spending.turn_month(event.time)
            is_spent = fact.used_milli >= fact.budget_milli
            state.spending.note_warning((fact.scope, fact.name), (fact.budget_milli, is_spent))
        case ev.BillingFact():
            state.billing = state.billing.after(event)
            state.spending.set_zone(state.billing.zone, event.time)
        case ev.LogBroken():
            _add_break(
                state, Break(fact.witness, fact.position, fact.hash, event.time, fact.tokens)
            )
            for job in state.jobs.timed.values():
                job.start_by = None  # it may have started in time, in the events that are lost
        case ev.BreaksAcknowledged():
            state.breaks = [
                replace(b, acknowledged=True, tokens_to_review=()) for b in state.breaks
            ]
        case ev.LeaderStarted():
            state.leader_url = fact.url
            anchor = fact.boot and ClockAnchor(fact.boot, fact.uptime or 0, event.time)
            state.clock_anchor = anchor or None
        case ev.ClockStepped():
            clock_changes.step_forward(state, fact.seconds)
        case ev.ClockSetBack():
            clock_changes.set_back(state, clock_changes.Correction(event))
            state.billing = state.billing.after(event)
        case (
            ev.ClockMarked()
            | ev.ClockDisputed()
            | ev.GpuDuplicated()
            | ev.GpuConflict()
            | ev.GpuFaulted()
            | ev.GpuRecovered()
        ):
            pass  # on record for people; the state already follows from other events
        case _:
            raise TypeError(f"no rule to apply {event.type}")
    return None


def advance(claim: Claim | None, event: Event) -> Claim:
    """The claim after one of its events. History rebuilds finished claims with this too."""
    fact, at = event.data, event.position
    if isinstance(fact, ev.ClaimReserved):
        return _reserved(event, fact, claim.queued_at if claim else None)
    if isinstance(fact, ev.ClaimQueued):
        return _queued(event, fact)
    if claim is None:
        raise TypeError(f"{event.type} at position {at} has no claim to change")
    match fact:
        case ev.ClaimReleased():
            return replace(
                claim,
                position=at,
                state="released",
                released_at=event.occurred_at,
                release_reason=fact.reason,
                note=fact.note,
                stuck=None,
                summary=fact.summary,
                last_seen_at=fact.last_seen_at,
                exit_status=claim.exit_status if fact.exit_status is None else fact.exit_status,
                signal=fact.signal,
                out_of_memory=fact.out_of_memory,
                runner_report=fact.runner_report,
            )
        case ev.ClaimAssigned():
            return replace(
                claim,
                position=at,
                state="assigned",
                assigned_at=claim.assigned_at or event.occurred_at,
                enforced_at=None if fact.enforcement == "none" else event.occurred_at,
                enforcement=fact.enforcement,
                supervisor=fact.supervisor,
                program=fact.program,
                limits=fact.limits,
                expires_at=fact.expires_at,
            )
        case ev.ClaimExtended():
            return replace(claim, position=at, deadline=fact.expires_at, expires_at=fact.expires_at)
        case ev.ClaimReleasing():
            return replace(
                claim,
                position=at,
                state="releasing",
                release_reason=fact.reason,
                note=fact.note,
                yields_to=fact.yields_to,
                releasing_since=event.occurred_at,
                expires_at=fact.expires_at or claim.expires_at,
            )
        case ev.ClaimCancelled():
            return replace(
                claim,
                position=at,
                state="released",
                released_at=event.time,
                release_reason=fact.reason,
                note=fact.note,
            )
        case ev.ClaimBorrowing():
            return replace(claim, position=at, borrowed=True)
        case ev.ClaimSetAside():
            return replace(claim, position=at, warning=f"it is set aside: {fact.reason}")
        case ev.ClaimIdle():
            return replace(claim, position=at, found_idle_at=event.time, warning=fact.warning)
        case ev.ClaimIncident(kind="overrun"):
            return replace(claim, position=at, warning=fact.detail)
        case ev.ClaimIncident(kind="stuck"):
            reason = claim.release_reason or "exited"
            return replace(
                claim, position=at, state="releasing", release_reason=reason, stuck=fact.detail
            )
        case ev.ClaimIncident() | ev.ClaimPromoted():
            return replace(claim, position=at)
        case ev.ClaimContainerSeen():
            return replace(claim, position=at, container=fact.container)
        case ev.ClaimRendezvous():
            return replace(claim, position=at, rendezvous=fact.rendezvous)
        case ev.ClaimRenumbered():
            return replace(claim, position=at, gpus=fact.gpus)
        case ev.ClaimCommandEnded():
            return replace(claim, position=at, program=fact.program, exit_status=fact.exit_status)
    raise TypeError(f"no rule to apply {event.type}")


def _queued(event: Event, fact: ev.ClaimQueued) -> Claim:
    demand = fact.demand
    return Claim(
        **spec_fields(fact, Claim),
        **spec_fields(demand, Claim),
        id=fact.claim,
        node=demand.node or "",
        gpus=(),
        share_milli=demand.share_milli,
        state="queued",
        position=event.position,
        reserved_at=event.time,
        deadline=None,
        expires_at=None,
        resources=demand.resources,
        is_granted=False,
        queued_at=event.time,
        gang=fact.claim if demand.nodes > 1 else None,
    )


def _reserved(event: Event, fact: ev.ClaimReserved, queued_at: datetime | None) -> Claim:
    return Claim(
        **spec_fields(fact, Claim),
        id=fact.claim,
        node=fact.node,
        gpus=fact.gpus,
        share_milli=fact.share_milli,
        state="reserved",
        position=event.position,
        reserved_at=event.occurred_at,
        deadline=fact.deadline,
        expires_at=fact.expires_at,
        resources=fact.resources,
        queued_at=queued_at,
        borrowed=fact.borrowed,
        gang=fact.gang,
        went_before=fact.went_before,
        scheduler=ev.scheduler_of(fact),
        pod_uid=fact.pod_uid,
        recovered=fact.recovered,
    )


def _apply_to_claim(state: State, event: Event, fact: ev.ClaimFact) -> Claim:
    claim, queue = advance(state.live(fact.claim), event), state.queue
    match fact:
        case ev.ClaimReserved() if claim.scheduler:  # an outside job counts for no fair share
            state.add_claim(claim)
        case ev.ClaimReserved():
            came_at = state.remove_waiter(claim.id).position if claim.queued_at else event.position
            state.add_claim(claim)
            queue.note_grant(claim, came_at)
            queue.fair_share.change(claim.owner, claim.gpu_milli, event.time)
            state.mix.note(shape_of(len(fact.gpus), fact.share_milli, fact.resources, fact.models))
        case ev.ClaimReleased():
            state.remove_claim(claim)
            if not claim.scheduler:
                queue.fair_share.change(claim.owner, -claim.gpu_milli, event.time)
            state.vacancies.note(claim.uuids, claim.share_milli, event.occurred_at)
        case ev.ClaimQueued():
            job = state.jobs.of_claim(claim.attempt, claim.owner)
            age = job.age if job else None
            waiter = Waiter(claim, fact.demand, age or event.position, queue.granted)
            state.add_waiter(replace(waiter, inherits_age=True) if age else waiter)
        case ev.ClaimPromoted():
            state.promote_waiter(claim)
        case ev.ClaimSetAside():
            state.set_waiter_aside(claim, fact.reason)
        case ev.ClaimCancelled():
            state.remove_waiter(claim.id)
        case _:
            state.replace_claim(claim)
    if isinstance(fact, ev.ClaimReserved | ev.ClaimReleased):
        state.meter(claim, -1 if claim.state == "released" else 1, event.occurred_at)
    if claim.project:
        state.projects.note_use(claim.project)
    if claim.attempt:
        apply_jobs.apply_to_attempt(state, event, claim)
    if claim.state == "released":
        state.keys.claim_ended(claim.id, event.time)
    elif isinstance(fact, ev.ClaimReserved | ev.ClaimQueued) and fact.key:
        state.keys.add(Key(claim.owner, fact.key, fact.fingerprint, claim.id))
    return claim


def _add_break(state: State, new: Break) -> None:
    """Keep only the newest breaks. A dropped break's tokens to review pass to the next."""
    state.breaks.append(new)
    if len(state.breaks) > BREAKS_KEPT:
        oldest, next_oldest = state.breaks.pop(0), state.breaks[0]
        tokens = oldest.tokens_to_review + next_oldest.tokens_to_review
        state.breaks[0] = replace(next_oldest, tokens_to_review=tokens)


def _void_cookie(state: State, fact: ev.SessionEnded) -> None:
    """A sign-in with a token has no `Session`, so its end is kept until its cookie runs out."""
    ended = state.ended_sessions
    ended[fact.session] = fact.expires_at
    while ended and ended[oldest := next(iter(ended))] <= state.time:
        del ended[oldest]


def _registered(node: Node | None, fact: ev.NodeRegistered) -> Node:
    return replace(
        node or Node(fact.node, (), (), {}),
        gpus=fact.gpus,
        resources=fact.resources,
        links=fact.links,
        warnings=fact.warnings,
        attributes=fact.attributes,
        driver=fact.driver,
    )
