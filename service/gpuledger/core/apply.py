"""How events change the state. Live traffic, restart, audit and time travel all use this."""

from msgspec.structs import replace

from gpuledger.core import events as ev
from gpuledger.core.events import Event
from gpuledger.core.keys import Key
from gpuledger.core.records import Break, Claim, Hold, Node, Outsider, Token
from gpuledger.core.state import State

BREAKS_KEPT = 20


def apply(state: State, event: Event) -> Claim | None:
    """Fold one event into the state. Returns the claim that it changed, as it now stands."""
    state.position, state.time = event.position, event.time
    fact = event.data
    match fact:
        case ev.ClaimFact():
            return _apply_to_claim(state, event, fact)
        case ev.NodeRegistered():
            state.put_node(_registered(state.nodes.get(fact.node), fact))
        case ev.NodeConnected():
            node = state.nodes[fact.node]
            state.put_node(replace(node, has_agent=True, enforcement=fact.enforcement))
        case ev.NodeSilent():
            state.put_node(replace(state.nodes[fact.node], silent_since=event.occurred_at))
        case ev.NodeReturned():
            state.put_node(replace(state.nodes[fact.node], silent_since=None))
        case ev.NodeRemoved():
            state.remove_node(fact.node)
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
            state.remove_hold(fact.claim)
        case ev.TokenIssued():
            state.put_token(
                Token(
                    fact.name, fact.role, fact.node, fact.secret_hash, event.time, fact.expires_at
                )
            )
        case ev.TokenRevoked():
            state.remove_token(fact.name)
        case ev.LogBroken():
            state.breaks.append(Break(fact.witness, fact.position, fact.hash, event.time))
            del state.breaks[:-BREAKS_KEPT]
        case (
            ev.LeaderStarted()
            | ev.ClockMarked()
            | ev.GpuDuplicated()
            | ev.GpuFaulted()
            | ev.GpuRecovered()
        ):
            pass  # on record for people; the state already follows from other events
        case _:
            raise TypeError(f"no rule to apply {event.type}")
    return None


def advance(claim: Claim | None, event: Event) -> Claim:
    """One claim after one of its events. History folds finished claims with this too."""
    fact, at = event.data, event.position
    if isinstance(fact, ev.ClaimReserved):
        return Claim(
            id=fact.claim,
            task=fact.task,
            worker=fact.worker,
            owner=fact.owner,
            project=fact.project,
            node=fact.node,
            gpus=fact.gpus,
            share_milli=fact.share_milli,
            transient=fact.transient,
            state="reserved",
            position=at,
            reserved_at=event.occurred_at,
            deadline=fact.deadline,
            expires_at=fact.expires_at,
            resources=fact.resources,
        )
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
                exit_status=claim.exit_status if fact.exit_status is None else fact.exit_status,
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
                claim, position=at, state="releasing", release_reason=fact.reason, note=fact.note
            )
        case ev.ClaimIncident(kind="stuck"):
            reason = claim.release_reason or "exited"
            return replace(
                claim, position=at, state="releasing", release_reason=reason, stuck=fact.detail
            )
        case ev.ClaimIncident():
            return replace(claim, position=at)
        case ev.ClaimRenumbered():
            return replace(claim, position=at, gpus=fact.gpus)
        case ev.ClaimCommandEnded():
            return replace(claim, position=at, program=fact.program, exit_status=fact.exit_status)
    raise TypeError(f"no rule to apply {event.type}")


def _apply_to_claim(state: State, event: Event, fact: ev.ClaimFact) -> Claim:
    claim = advance(state.claims.get(fact.claim), event)
    if isinstance(fact, ev.ClaimReserved):
        state.add_claim(claim)
        if fact.key:
            state.keys.add(Key(claim.owner, fact.key, fact.fingerprint, claim.id))
    elif claim.state == "released":
        state.remove_claim(claim)
        state.keys.claim_ended(claim.id, event.time)
        state.vacancies.note(claim.uuids, claim.share_milli, event.occurred_at)
    else:
        state.claims[claim.id] = claim
    return claim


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
