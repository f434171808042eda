"""`gpuledger show`."""

from collections.abc import Iterable
from zoneinfo import ZoneInfo

import click

from gpuledger.api.forms.resource_text import to_text
from gpuledger.api.forms.times import show_duration
from gpuledger.api.job_endings import show_exit
from gpuledger.api.views.claims import ClaimView, Step, Steps
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.cli import options
from gpuledger.cli.commands.researcher import claims
from gpuledger.cli.output.formatting import (
    show_model,
    show_readings,
    show_time,
    show_zoned_time,
    task_name,
)
from gpuledger.cli.output.printing import Table, print_fields, print_json, say
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.client.flows import end_reason


@click.command()
@claims.claim_or_task
@options.zone
@options.as_json
def show(name: str, zone: ZoneInfo, as_json: bool) -> None:
    """Show a claim, or all of a task's claims, live or finished.

    \b
    gpuledger show train
    """
    client = connect.client()
    found = claims.find(client, name)
    if as_json:
        print_json(found[0] if found[0].id == name else {"task": name, "claims": found})
        return
    for claim in found:
        if claim is not found[0]:
            say()
        print_claim(claim, zone)
        say()
        print_steps(client.get(route("/v1/claims/{}/steps", claim.id), Steps).steps, zone)


def print_claim(claim: ClaimView, zone: ZoneInfo) -> None:
    why = end_reason(claim)
    is_lease_in_grace = claim.state == "releasing" and not claim.supervisor
    ends = (
        claim.expires_at if claim.state in ("reserved", "assigned") or is_lease_in_grace else None
    )
    releasing_since = claim.releasing_since if claim.state == "releasing" else None
    preemptible = "yes, and beyond its quota" if claim.borrowed else "yes"
    gpus = {
        f"GPU {gpu.index}": "  ".join(
            filter(None, [gpu.uuid, show_model(gpu.model, gpu.simulated), gpu.device])
        )
        for gpu in claim.gpus
    }
    print_fields(
        {
            "claim": claim.id,
            "state": f"{claim.state} ({why})" if why else claim.state,
            "unconfirmed": _why_unconfirmed(claim, zone),
            "place": claim.place,
            "owner": claim.owner,
            "project": claim.project,
            "task": task_name(claim) if claim.task != claim.id else None,
            "job": claim.attempt and f"{claim.attempt.job}, attempt {claim.attempt.number}",
            "worker": claim.worker,
            "node": claim.node,
            **(gpus or {"GPUs": "none"}),
            "share": claim.share if claim.share < 1 else None,
            "GPU memory": claim.gpu_memory_mib and f"{claim.gpu_memory_mib:,} MiB, not capped",
            "priority": claim.priority or None,
            "preemptible": preemptible if claim.preemptible else None,
            "resources": to_text(claim.resources),
            "limits": " and ".join(claim.limits),
            "enforcement": claim.enforcement or "none: it is not assigned",
            "told to end": releasing_since and show_zoned_time(releasing_since, zone),
            "ends": show_zoned_time(ends, zone)
            if ends
            else releasing_since and "when the node's grace period is over",
            "program": claim.program,
            "container": claim.container and f"{claim.container.id[:12]}, {claim.container.image}",
            "granted by": outside_scheduler(claim),
            "pod uid": claim.pod_uid,
            "exit status": claim.exit_status,
            "ended": show_exit(None, claim.signal),
            "stuck": claim.stuck,
            "last warning": claim.warning,
            **_usage(claim),
        }
    )


def print_steps(steps: Iterable[Step], zone: ZoneInfo) -> None:
    def row(step: Step) -> list[str]:
        actor = f"{step.actor} via {step.via}" if step.via else step.actor
        time, written = show_time(step.time, zone), show_time(step.written_at, zone)
        late = f" (reported {written})" if step.written_at != step.time else ""
        return [time, step.type.removeprefix("claim."), actor, step.detail + late]

    Table(f"TIME ({zone.key})", "STEP", "BY", "DETAIL").print(map(row, steps))


def _why_unconfirmed(claim: ClaimView, zone: ZoneInfo) -> str | None:
    if claim.node_silent_since:
        since = show_zoned_time(claim.node_silent_since, zone)
        return f"node {claim.node} has been silent since {since}, so the task may have ended"
    if claim.last_seen_at and claim.released_at:
        earliest = show_zoned_time(claim.last_seen_at, zone)
        latest = show_zoned_time(claim.released_at, zone)
        return f"nobody saw it end; that was between {earliest} and {latest}"
    return None


def _usage(claim: ClaimView) -> dict[str, str]:
    found, live = {}, claim.usage
    if live:
        *figures, age = show_readings(live.gpus)
        found["GPU use"] = age and f"{', '.join(filter(None, figures))} ({age} ago)"
    if live and live.idle_for:
        found["idle for"] = show_duration(live.idle_for)
    if live and live.mem_rss_bytes is not None:
        cpu = show_duration((live.cpus_user_time_secs or 0) + (live.cpus_system_time_secs or 0))
        memory, age = live.mem_rss_bytes / 2**20, show_duration(live.age_seconds)
        found["host use"] = f"{cpu} of CPU, {memory:,.0f} MiB resident ({age} ago)"
    if summary := claim.summary or (live and live.so_far):
        energy = summary.energy_joules and summary.energy_joules / 3600
        templates = {
            "mean utilisation {:.0f}%": summary.mean_utilisation,
            "peak memory {:,.0f} MiB": summary.peak_memory_mib,
            "energy {:,.2f} Wh": energy,
        }
        found["in all"] = ", ".join(
            f.format(value) for f, value in templates.items() if value is not None
        )
    return found
