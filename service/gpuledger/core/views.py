"""Builds the views in `api.views` from the state."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpuledger.api.codes import Code, Reason
from gpuledger.api.forms.resource_text import to_wire
from gpuledger.api.job_endings import show_ending
from gpuledger.api.views.billing import AccountStanding, Standing
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.fleet import Assignments, Cordoned, Fleet, GpuView, NodeView
from gpuledger.api.views.sharing import QuotaView
from gpuledger.api.views.tokens import TokenView
from gpuledger.core.model.access import Token
from gpuledger.core.model.attempt import Ending
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.claim_spec import spec_fields
from gpuledger.core.model.fields import WHOLE, GpuState, from_thousandths, if_first
from gpuledger.core.model.log_gaps import Break
from gpuledger.core.model.model_names import is_called
from gpuledger.core.model.node import Gpu, JobFault, Node
from gpuledger.core.model.quota import DEFAULT, Account
from gpuledger.core.scheduler import backfill
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.state.fleet import problem_code
from gpuledger.core.state.queue import Waiter

JOB_FAULTS_SHOWN_FOR = timedelta(days=1)

KeptFor = Callable[[ServiceState, Node, Gpu], Waiter | None]


def claim_view(claim: Claim, state: ServiceState | None = None) -> ClaimView:
    """With `state`, the view has a live claim's readings, or a waiter's place in the queue."""
    waiter = state.queue.waiting.get(claim.id) if state and claim.state == "queued" else None
    live = state if claim.state != "released" else None
    node = live.nodes.get(claim.node) if live and claim.is_granted else None
    job = live.jobs.of_claim(claim.attempt, claim.owner) if live and claim.attempt else None
    return ClaimView(
        **spec_fields(claim, ClaimView),
        id=claim.id,
        state=claim.state,
        node=claim.node or None,
        gpus=claim.gpus,
        share=claim.share_milli / WHOLE,
        enforcement=claim.enforcement,
        supervisor=claim.supervisor,
        reserved_at=claim.reserved_at if claim.is_granted else None,
        assigned_at=claim.assigned_at,
        enforced_at=claim.enforced_at,
        expires_at=claim.expires_at,
        released_at=claim.released_at,
        release_reason=claim.release_reason,
        note=claim.note,
        program=claim.program,
        exit_status=claim.exit_status,
        position=claim.position,
        resources=to_wire(claim.resources) if claim.resources else {},
        limits=claim.limits,
        stuck=claim.stuck,
        usage=live.readings.of_claim(claim.node, claim.id) if live else None,
        summary=claim.summary,
        queued_at=claim.queued_at,
        place=state.queue.place(waiter, state.time) if state and waiter else None,
        borrowed=claim.borrowed,
        gang=claim.gang,
        warning=claim.warning,
        container=claim.container,
        scheduler=if_first(claim.scheduler),
        run_by=claim.scheduler,
        pod_uid=claim.pod_uid,
        node_silent_since=node.silent_since if node else None,
        releasing_since=claim.releasing_since,
        last_seen_at=claim.last_seen_at,
        signal=claim.signal,
        out_of_memory=claim.out_of_memory,
        rendezvous=claim.rendezvous,
        job_file=job.spec.file if job else None,
    )


def gpu_view(
    state: ServiceState, node: Node, gpu: Gpu, kept_for: KeptFor = backfill.kept_for
) -> GpuView:
    here = [claim for claim in state.holders_of(gpu.uuid) if claim.node == node.name]
    reason = state.why_withheld(node, gpu) or state.why_closed(node)
    shown: GpuState = "withheld" if reason else "free"
    states = {claim.state for claim in here}
    # Of several sharers' states, the last here wins.
    for held in ("releasing", "reserved", "assigned"):
        if held in states:
            shown = held
    trouble = gpu.problem or next((claim.stuck for claim in here if claim.stuck), None)
    if trouble and here:
        holders = ", ".join(f"{claim.owner} (claim {claim.id})" for claim in here[:3])
        code: Code = problem_code(gpu) if gpu.problem else "gpu_not_emptied"
        shown, reason = "withheld", Reason(f"{trouble}; held by {holders}", code)
    reason = reason or state.why_no_second_share(gpu)
    waiter = None if reason else kept_for(state, node, gpu)
    return GpuView(
        uuid=gpu.uuid,
        node=node.name,
        index=gpu.index,
        minor=gpu.minor,
        device=gpu.device,
        model=gpu.model,
        memory_mib=gpu.memory_mib,
        simulated=gpu.simulated,
        state=shown,
        reason=reason.text if reason else None,
        code=reason.code if reason else None,
        claims=[claim.id for claim in here],
        parent=gpu.parent,
        other_devices=gpu.other_devices,
        project=gpu.project,
        card_milli=gpu.card_milli,
        usage=state.readings.of_gpu(node.name, gpu.uuid),
        kept_for=waiter.claim.id if waiter else None,
        kept_for_owner=waiter.claim.owner if waiter else None,
    )


def node_view(state: ServiceState, node: Node, kept_for: KeptFor = backfill.kept_for) -> NodeView:
    faults = tuple(f for f in node.job_faults if state.time - f.at < JOB_FAULTS_SHOWN_FOR)
    return NodeView(
        name=node.name,
        gpus=[gpu_view(state, node, gpu, kept_for) for gpu in node.gpus],
        resources=to_wire(node.resources),
        attributes=node.attributes,
        driver=node.driver,
        has_agent=node.has_agent,
        enforcement=node.enforcement,
        silent=node.silent_since is not None,
        silent_since=node.silent_since,
        cordon=node.cordon,
        links=node.links,
        warnings=(*node.warnings, *map(_show_job_fault, faults)),
        scheduler=if_first(node.scheduler),
        run_by=node.scheduler,
        silent_source=node.silent_source,
        fences=node.fences,
        takes_jobs=node.takes_jobs,
        trusted=node.trusted,
        job_faults=faults,
    )


def _show_job_fault(fault: JobFault) -> str:
    return f"a job of {fault.owner} could not start here, as {show_ending(Ending(fault.code))}"


def cordoned(state: ServiceState, node: str, uuid: str | None) -> Cordoned:
    claims = [
        claim
        for claim in _claims(state, node)
        if uuid is None or any(uuid in (gpu.uuid, gpu.parent) for gpu in claim.gpus)
    ]
    reason = state.gpu_cordons.get(uuid) if uuid else state.nodes[node].cordon
    parts = {gpu.uuid for gpu in state.nodes[node].gpus if uuid in (gpu.uuid, gpu.parent)}
    holds = [hold for hold in state.holds_on(node) if uuid is None or parts.intersection(hold.gpus)]
    return Cordoned(node, uuid, reason, claims, holds)


def quota_view(state: ServiceState, account: Account, now: datetime) -> QuotaView:
    quota, held = state.quotas.given[account], state.quotas.held(account, preemptible_too=True)
    is_default = account[1] == DEFAULT
    return QuotaView(
        *account,
        gpus=None if quota.gpus_milli is None else from_thousandths(quota.gpus_milli),
        models={name: from_thousandths(milli) for name, milli in quota.models_milli.items()},
        duration=quota.duration,
        priority=quota.priority,
        idle=quota.idle,
        held=None if is_default else from_thousandths(sum(milli for _, milli in held)),
        models_held={
            name: from_thousandths(sum(milli for model, milli in held if is_called(model, name)))
            for name in (() if is_default else quota.models_milli)
        },
        budget=None if quota.budget_milli is None else from_thousandths(quota.budget_milli),
        budget_used=None
        if is_default
        else from_thousandths(state.spending.used_milli(account, now)),
    )


def standing(state: ServiceState, owner: str, projects: Iterable[str], now: datetime) -> Standing:
    def of(account: Account) -> AccountStanding:
        held = sum(milli for _, milli in state.quotas.held(account, preemptible_too=False))
        quota = state.quotas.in_force(account)
        used = state.spending.used_milli(account, now)
        at_once = _use_of(held, quota.gpus_milli if quota else None)
        monthly = _use_of(used, state.quotas.budget_milli(account))
        return AccountStanding(account[0], account[1], *at_once, *monthly)

    accounts = [of(("user", owner)), *(of(("project", name)) for name in sorted(projects))]
    renews_at = state.spending.renews_at(now)
    month = f"{renews_at - timedelta(days=1):%Y-%m}"
    return Standing(owner, month, renews_at, state.projects.default_for(owner), accounts)


def _use_of(used: int, limit: int | None) -> tuple[float, float | None, float | None]:
    """What is used, the limit and what is left, from thousandths."""
    if limit is None:
        return from_thousandths(used), None, None
    return from_thousandths(used), from_thousandths(limit), from_thousandths(max(0, limit - used))


def token_view(token: Token) -> TokenView:
    return TokenView(**{name: getattr(token, name) for name in TokenView.__struct_fields__})


def assignments(state: ServiceState, head_hash: bytes, node: str | None) -> Assignments:
    heading = assignments_heading(state, head_hash, node)
    return replace(heading, claims=_claims(state, node), holds=state.holds_on(node))


def assignments_heading(state: ServiceState, head_hash: bytes, node: str | None) -> Assignments:
    is_needed = node is not None and report_needed(state, node)
    return Assignments(state.position, head_hash.hex(), state.time, [], [], is_needed)


def fleet(state: ServiceState, head_hash: bytes, at: datetime, node: str | None) -> Fleet:
    nodes = [node_view(state, state.nodes[n]) for n in ([node] if node else sorted(state.nodes))]
    return replace(fleet_heading(state, head_hash, at), nodes=nodes, claims=_claims(state, node))


def fleet_heading(state: ServiceState, head_hash: bytes, at: datetime) -> Fleet:
    """A Fleet without nodes or claims. Not every role may see its breaks' tokens to review."""
    breaks, waiting = open_breaks(state, with_tokens=True), len(state.queue.waiting)
    return Fleet(state.position, head_hash.hex(), at, [], [], breaks, waiting=waiting)


def open_breaks(state: ServiceState, *, with_tokens: bool) -> list[Break]:
    """The unacknowledged breaks. A token revoked or replaced since then counts as reviewed."""

    def unreviewed(each: Break) -> tuple[str, ...]:
        tokens = filter(None, map(state.tokens.get, each.tokens_to_review if with_tokens else ()))
        return tuple(token.name for token in tokens if token.issued_at <= each.noticed_at)

    return [replace(b, tokens_to_review=unreviewed(b)) for b in state.breaks if not b.acknowledged]


def report_needed(state: ServiceState, name: str) -> bool:
    node = state.nodes.get(name)
    is_asked = name in state.awaited or name in state.awaited.wanted
    return node is None or node.enforcement is None or is_asked


def _claims(state: ServiceState, node: str | None) -> list[ClaimView]:
    return [
        claim_view(c, state) for c in (state.claims_on(node) if node else state.claims.values())
    ]
