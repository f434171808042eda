"""Takes back GPUs that are held but unused, where a quota says so. A warning comes first."""

from datetime import datetime, timedelta

from gpuledger.api.forms.times import show_duration
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import claims
from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Fact
from gpuledger.core.model.claim import Claim
from gpuledger.core.scheduler.service_state import ServiceState

NOTICE_SECONDS = 600  # from the warning to the end, or the idle limit if that is shorter


def check(state: ServiceState, command: cmd.CheckIdle, now: datetime) -> list[Fact]:
    claim = state.claims.get(command.claim)
    return _check(state, claim, now) if claim else []


def passed_limit(state: ServiceState, claim: Claim) -> float | None:
    """The quota's idle limit, if this claim has been idle that long. Its gang is not checked."""
    idle = state.readings.idle_seconds(claim.node, claim.id)
    if not idle or claim.state == "releasing" or claim.scheduler:
        return None
    limit = state.quotas.shortest("idle", claim.owner, claim.project)
    return limit if limit and idle >= limit else None


def _check(state: ServiceState, claim: Claim, now: datetime) -> list[Fact]:
    if not (limit := passed_limit(state, claim)):
        return []
    # A gang is idle only if all its workers are: one may be waiting for the others.
    idle = min(state.readings.idle_seconds(c.node, c.id) or 0 for c in state.gang_of(claim))
    if idle < limit:
        return []
    notice, lasted = min(NOTICE_SECONDS, limit), show_duration(idle)
    if claim.found_idle_at is None or claim.found_idle_at < now - timedelta(seconds=idle):
        advice = f"use them within {show_duration(notice)}, or it ends"
        return [ev.ClaimIdle(claim.id, f"its GPUs have been idle for {lasted}: {advice}")]
    if now - claim.found_idle_at < timedelta(seconds=notice):
        return []
    note = f"unused for {lasted}"
    return [fact for each in state.gang_of(claim) for fact in claims.end(state, each, "idle", note)]
