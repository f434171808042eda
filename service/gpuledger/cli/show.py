"""`gpuledger show`."""

from zoneinfo import ZoneInfo

import click

from gpuledger.cli import claims, connect, options
from gpuledger.cli.output import model_of, moment, print_fields, print_json, print_steps, say
from gpuledger.client.endpoint import route
from gpuledger.core.answers import Steps
from gpuledger.core.views import ClaimView


@click.command()
@claims.claim_or_task
@options.zone
@options.as_json
def show(name: str, zone: ZoneInfo, as_json: bool) -> None:
    """All about one claim, or all of a task's, live or finished."""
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
    why = ": ".join(filter(None, [claim.release_reason, claim.note]))
    ends = claim.expires_at if claim.state in ("reserved", "assigned") else None
    gpus = {
        f"GPU {gpu.index}": "  ".join(
            filter(None, [gpu.uuid, model_of(gpu.model, gpu.simulated), gpu.device])
        )
        for gpu in claim.gpus
    }
    print_fields(
        {
            "claim": claim.id,
            "state": f"{claim.state} ({why})" if why else claim.state,
            "owner": claim.owner,
            "project": claim.project,
            "task": claim.task if claim.task != claim.id else None,
            "worker": claim.worker,
            "node": claim.node,
            **(gpus or {"GPUs": "none"}),
            "share": claim.share if claim.share < 1 else None,
            "enforcement": claim.enforcement or "none: it is not assigned",
            "ends": ends and moment(ends, zone),
            "program": claim.program,
            "exit status": claim.exit_status,
        }
    )
