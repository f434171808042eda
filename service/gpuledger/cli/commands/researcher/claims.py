"""`extend` and `release`, and finding the claims that a typed name stands for."""

from datetime import UTC, datetime
from typing import Any, TypeVar, cast

import click

from gpuledger.api.codes import Code
from gpuledger.api.errors import Conflict, Forbidden, NotFound
from gpuledger.api.forms.job_wording import show_job
from gpuledger.api.forms.times import show_duration
from gpuledger.api.requests.admin import LiftRequest
from gpuledger.api.requests.claims import ExtendRequest, ReleaseRequest, ReleaseTaskRequest
from gpuledger.api.views.claims import ClaimView, TaskView
from gpuledger.api.views.fleet import Assignments
from gpuledger.api.views.jobs import JobView
from gpuledger.api.views.tokens import CallerView
from gpuledger.cli import completers, options
from gpuledger.cli.output.printing import print_json, say, say_stderr
from gpuledger.cli.requests import build_request
from gpuledger.client import connect, flows
from gpuledger.client.blocking import TIMEOUT_SECONDS, Client
from gpuledger.client.endpoint import route
from gpuledger.client.errors import Refused
from gpuledger.client.task_environment import CLAIM_VARIABLE

T = TypeVar("T")

claim_or_task = click.argument(
    "name", metavar="CLAIM|TASK", envvar=CLAIM_VARIABLE, shell_complete=completers.claims
)
_as_admin = click.option(
    "--admin", is_flag=True, help="Act with the admin token, on anyone's claim."
)


@click.command()
@claim_or_task
@click.option("--for", "duration", required=True, metavar="DURATION", type=options.DURATION)
@_as_admin
@options.as_json
def extend(name: str, duration: float, admin: bool, as_json: bool) -> None:
    """Make a claim last at least this long from now.

    \b
    gpuledger extend 5f0c2a9e41b7d3c8 --for 2h
    """
    request = build_request(ExtendRequest, duration=duration)
    client = connect.client(privileged=admin)
    for found in _live_or_last(client, name):
        claim = _change(client, found, "extend", request)
        print_json(claim) if as_json else say(f"claim {claim.id}: {show_expiry(claim)}")


@click.command()
@claim_or_task
@options.reason
@click.option("--wait", is_flag=True, help="Return only once the GPUs are free.")
@click.option(
    "--force", is_flag=True, help="Do not wait for the agent. Admins only; needs --reason."
)
@click.option("--lift", is_flag=True, help="Make available the GPUs that --force left withheld.")
@_as_admin
@options.as_json
def release(
    name: str, reason: str | None, wait: bool, force: bool, lift: bool, admin: bool, as_json: bool
) -> None:
    """Give GPUs back, ending what runs on them, or leave the queue.

    A task ends in one step, so none of its queued claims is started.

    \b
    gpuledger release train --wait
    gpuledger release 5f0c2a9e --admin --reason "needed for the demo"
    """
    if (force or lift) and not (reason or "").strip():
        raise click.UsageError("--force and --lift need a --reason")
    client = connect.client(privileged=admin or force or lift)
    request = build_request(ReleaseRequest, reason=reason, force=force)
    changed = find(client, name) if lift and not force else release_by_name(client, name, request)
    for claim in changed:
        if lift:
            lifting = build_request(LiftRequest, reason=reason)
            claim = client.send(flows.change_claim(claim.id, "lift", lifting))
        while wait and claim.state != "released":
            claim = client.send(flows.poll_claim(claim, 60, TIMEOUT_SECONDS))
        print_json(claim) if as_json else say(f"claim {claim.id} {_release_outcome(claim, lift)}")


def find(client: Client, name: str) -> list[ClaimView]:
    """Look `name` up as a claim's id, a task, an array's member, or the start of a claim's id."""
    if claim := _get_if_found(client, route("/v1/claims/{}", name), ClaimView):
        return [claim]
    if _get_if_found(client, route("/v1/tasks/{}", name, limit=1), TaskView):
        return _of_one_owner(client, claims_of_task(client, name))
    if job := find_job(client, name):
        if job.member and job.member.claim:
            return find(client, job.member.claim)
        raise NotFound(f"{show_job(job)}, and has had no claim", "no_such_claim")
    live = client.get("/v1/assignments", Assignments).claims if len(name) >= 4 else []
    if len(matches := [claim for claim in live if claim.id.startswith(name)]) == 1:
        return matches
    advice = "`gpuledger status` lists the live ones"
    if any(claim.run_by == "kubernetes" for claim in live):
        pods = name.partition("@")[0] + "@"
        advice = f"`gpuledger history --task {pods}` lists any pods of that name"
    raise NotFound(f"there is no claim or task {name}; {advice}", "no_such_claim")


def find_job(client: Client, name: str) -> JobView | None:
    return _get_if_found(client, route("/v1/jobs/{}", name), JobView)


def _get_if_found(client: Client, path: str, reply: type[T]) -> T | None:
    try:
        return client.get(path, reply)
    except Refused as error:
        if error.status != 404:
            raise
    return None


def _of_one_owner(client: Client, claims: list[ClaimView]) -> list[ClaimView]:
    """Where owners share a name, it means the caller's own task, or else the only live one."""
    owners = {claim.owner for claim in claims}
    if len(owners) > 1 and (caller := client.get("/v1/caller", CallerView).name) in owners:
        owners = {caller}
    elif live := {claim.owner for claim in claims if claim.state != "released"}:
        owners = live
    return [claim for claim in claims if claim.owner in owners]


def claims_of_task(client: Client, task: str) -> list[ClaimView]:
    pages = client.pages(route("/v1/tasks/{}", task), TaskView)
    return [claim for page in pages for claim in page.claims]


def release_by_name(client: Client, name: str, request: ReleaseRequest) -> list[ClaimView]:
    """A task is released in one call, or the GPUs that one claim frees would start the next."""
    claims = _live_or_last(client, name)
    if claims[0].task == name != claims[0].id and claims[0].state != "released":
        body = ReleaseTaskRequest(request.reason, request.force)
        call = flows.Call("POST", route("/v1/tasks/{}/release", name), TaskView, body)
        if ended := cast(TaskView, _send(client, call)).claims:
            return ended
    return [_change(client, claim, "release", request) for claim in claims]


def _live_or_last(client: Client, name: str) -> list[ClaimView]:
    """The live claims that `name` stands for, or else its last finished claim."""
    claims = find(client, name)
    live = [claim for claim in claims if claim.state != "released"]
    if len(owners := sorted({claim.owner for claim in live})) > 1:
        message = f"{' and '.join(owners[:3])} each have a task {name}; give an id instead"
        raise Conflict(message, "ambiguous_name")
    is_spread = client.endpoint.socket and len({claim.node for claim in live if claim.node}) > 1
    if is_spread and not client.get("/v1/caller", CallerView).trusted:
        raise Forbidden(
            f"task {name} is on several nodes, and this agent acts only for its own; set "
            "GPULEDGER_URL and GPULEDGER_TOKEN, or give the id of this node's claim",
            "user_token_needed",
        )
    return live or claims[-1:]


def _change(client: Client, claim: ClaimView, action: str, request: object) -> ClaimView:
    changed: ClaimView = _send(client, flows.change_claim(claim.id, action, request))
    if claim.state == "released":
        say_stderr(f"claim {claim.id} had already ended ({claim.release_reason})")
    return changed


def _send(client: Client, call: flows.Call) -> Any:
    """Make a change. If the agent's socket may not, suggest --admin."""
    try:
        return client.send(call)
    except Refused as error:
        if error.status == 403 and client.endpoint.socket:
            message = f"{error}; if you have the admin token, give --admin"
            raise Forbidden(message, cast(Code, error.code)) from None
        raise


def show_expiry(claim: ClaimView) -> str:
    if claim.expires_at is None:
        return "it has no time limit"
    return f"it ends in {show_duration((claim.expires_at - datetime.now(UTC)).total_seconds())}"


def _release_outcome(claim: ClaimView, lifted: bool) -> str:
    if claim.state == "releasing":
        return f"is releasing: its GPUs are free once the agent on {claim.node} has emptied it"
    if claim.release_reason == "forced" and claim.supervisor and not lifted:
        return "is released; its GPUs are withheld until its agent reports, or you give --lift"
    if claim.reserved_at and claim.note:
        return f"is released: {claim.note}"
    return "is released" if claim.reserved_at else "has left the queue"
