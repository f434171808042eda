"""`node`, `cordon`, `uncordon` and `drain`."""

import os
import shlex
from collections import Counter
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import click

from gpuledger.api.errors import Conflict, Invalid
from gpuledger.api.forms import resource_text
from gpuledger.api.forms.times import parse_duration
from gpuledger.api.requests.admin import CordonRequest
from gpuledger.api.requests.joining import MAX_SECONDS, Invitation, InvitationRequest
from gpuledger.api.views.fleet import Assignments, Cordoned, NodePage, NodeView
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.cli import completers, options
from gpuledger.cli.output.formatting import show_model, show_zoned_time
from gpuledger.cli.output.printing import (
    count,
    print_fields,
    print_json,
    print_table,
    say,
    say_stderr,
)
from gpuledger.cli.requests import build_request
from gpuledger.client import cleartext, connect
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import route
from gpuledger.core.model.resources import in_order

_UNHEEDED = "the ledger's cordon is only a note, and {} goes on placing work there"

_target = click.argument("target", metavar="NODE|GPU", shell_complete=completers.nodes)
_shown_reason = click.option("--reason", metavar="TEXT", required=True, help="Shown to every user.")


def _lifetime(text: str) -> float:
    if (seconds := parse_duration(text)) > MAX_SECONDS:
        raise Invalid("an invitation lasts a day at most")
    return seconds


@click.group()
def node() -> None:
    """Invite, list, show and remove nodes."""


@node.command()
@click.argument("name")
@options.trusted
@click.option("--jobs", is_flag=True, help="Have its agent start submitted jobs.")
@click.option(
    "--replace",
    is_flag=True,
    help="The name may be in use. The node's present token ends when the line is used.",
)
@click.option(
    "--for",
    "duration",
    metavar="DURATION",
    type=options.parsed_by(_lifetime),
    help="How long the line works, up to 24h.  [default: 1h]",
)
@click.option(
    "--url",
    metavar="URL",
    type=options.URLS,
    help="Where the node reaches the service, or several with commas.  "
    "[default: what the service advertises]",
)
@options.zone
def invite(name: str, jobs: bool, url: str | None, zone: ZoneInfo, **fields: object) -> None:
    """Print the line that joins a machine to the fleet as this node. Admins only.

    The line works once, and for this name alone.

    \b
    gpuledger node invite gpu-07 --trusted --jobs
    """
    request, client = build_request(InvitationRequest, **fields), connect.client(privileged=True)
    made = client.call("POST", route("/v1/nodes/{}/invitation", name), Invitation, request)
    ours = client.endpoint
    url = url or (ours.url if ours.leader.has_several else made.url) or ours.url
    words = ["--join", "-", "--url", url, "--node", made.node, *["--jobs"] * jobs]
    if ours.ca_file:
        words += ["--ca-file", os.path.abspath(ours.ca_file)]
    # By a pipe, since a command's arguments show in `ps` and in sudo's log.
    say(f"echo {shlex.quote(made.secret)} | sudo gpuledger install agent {shlex.join(words)}")
    until = f", until {show_zoned_time(made.expires_at, zone)}" if made.expires_at else ""
    say_stderr(f"Run that line on {made.node}. It works once{until}.")
    if ours.ca_file:
        say_stderr(f"First copy {words[-1]} to the same path there.")
    if cleartext.is_loopback(urlsplit(url.partition(",")[0]).hostname or ""):
        say_stderr(f"Only this machine can reach {url}; see the service's --listen.")
    if warning := cleartext.of_urls(url):
        say_stderr(f"Warning: {warning}; {cleartext.FIX}")


@node.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List every node, with its state and resources.

    \b
    gpuledger node list --json
    """
    nodes = [each for page in connect.client().pages("/v1/nodes", NodePage) for each in page.nodes]
    if as_json:
        print_json({"nodes": nodes})
        return
    rows = [
        (n.name, _state(n), _enforcement(n), sum(g.state == "free" for g in n.gpus), _resources(n))
        for n in nodes
    ]
    print_table(("NODE", "STATE", "ENFORCEMENT", "FREE GPUS", "RESOURCES"), rows)
    if not nodes:
        say("No node is registered yet.")


@node.command()
@click.argument("name", shell_complete=completers.nodes)
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Show a node's resources, attributes, GPUs and links.

    \b
    gpuledger node show gpu-07
    """
    found = connect.client().get(route("/v1/nodes/{}", name), NodeView)
    if as_json:
        print_json(found)
        return
    print_fields(
        {
            "node": found.name,
            "state": _state(found),
            "enforcement": found.enforcement,
            "jobs": "takes them" if found.takes_jobs else None,
            "trusted": "its logins act as users across the fleet" if found.trusted else None,
            "fences": ", ".join(found.fences),
            "driver": found.driver,
            "resources": _resources(found),
            "attributes": resource_text.to_text(found.attributes),
            "warnings": "; ".join(found.warnings),
        }
    )
    say()
    indexes = {gpu.uuid: gpu.index for gpu in found.gpus}
    rows = [
        (
            gpu.index,
            gpu.uuid,
            show_model(gpu.model, gpu.simulated),
            gpu.memory_mib,
            gpu.device,
            gpu.state,
            gpu.project,
            " ".join(
                f"{indexes.get(peer)}:{k}" for peer, k in found.links.get(gpu.uuid, {}).items()
            ),
            gpu.reason,
        )
        for gpu in found.gpus
    ]
    print_table(
        ("GPU", "UUID", "MODEL", "MIB", "DEVICE", "STATE", "FOR", "LINKS", "NOTE"),
        rows,
        ("MIB", "DEVICE", "MODEL", "UUID"),
    )


@node.command()
@click.argument("name", shell_complete=completers.nodes)
@click.option("--force", is_flag=True, help="Close its claims too. Only for a node that is dead.")
@options.reason
def remove(name: str, force: bool, reason: str | None) -> None:
    """Take a node out of the fleet. Its history stays. Admins only.

    \b
    gpuledger node remove gpu-07 --force --reason "board is dead"
    """
    path = route("/v1/nodes/{}", name, force="true" if force else None, reason=reason)
    closed = connect.client(privileged=True).call("DELETE", path, dict)["claims"]
    say(
        f"node {name} is removed"
        + (f", and {count(len(closed), 'claim')} closed" if closed else "")
    )


@click.command()
@_target
@_shown_reason
@options.as_json
def cordon(target: str, reason: str, as_json: bool) -> None:
    """Give a node or a GPU no new claims. Running claims carry on.

    A GPU is NODE:INDEX, a UUID or the start of one.

    \b
    gpuledger cordon gpu-07:3 --reason "fan rattles"
    """
    client = connect.client(privileged=True)
    done = _change_cordon(client, "/v1/cordons/{}", target, reason)
    print_json(done) if as_json else say(f"{_describe(done)} is cordoned{_claims_left(done)}")
    if advice := _advice(_scheduler_of(client, done.node), "cordon", done.node):
        say_stderr(f"Warning: {advice}")


@click.command()
@_target
@options.reason
@options.as_json
def uncordon(target: str, reason: str | None, as_json: bool) -> None:
    """Offer a cordoned or drained node or GPU again.

    \b
    gpuledger uncordon gpu-07:3
    """
    done = _change_cordon(connect.client(privileged=True), "/v1/cordons/{}/lift", target, reason)
    print_json(done) if as_json else say(f"{_describe(done)} is no longer cordoned")


@click.command()
@_target
@_shown_reason
@click.option("--wait", is_flag=True, help="Return only once its last claim has ended.")
def drain(target: str, reason: str, wait: bool) -> None:
    """Cordon a node or a GPU, and let its claims finish.

    No claim is ended. To end one, use `gpuledger release`.

    \b
    gpuledger drain gpu-07 --reason "driver upgrade" --wait && reboot
    """
    client = connect.client(privileged=True)
    done = _change_cordon(client, "/v1/cordons/{}", target, reason)
    scheduler = _scheduler_of(client, done.node)
    advice = _advice(scheduler, "drain", done.node)
    if scheduler == "kubernetes":  # a pod need never end
        problem = f"{_describe(done)} is cordoned but not drained: {advice}"
        raise Conflict(problem, "other_scheduler")
    if advice:
        say_stderr(f"Warning: {advice}")
    # A claim that was released by force may still be running.
    awaited = {claim.id for claim in done.claims} | {hold.claim for hold in done.holds}
    if not wait:
        say(f"{_describe(done)} is {'draining' if awaited else 'drained'}{_claims_left(done)}")
        return
    if awaited:
        say_stderr(f"{_describe(done)} is draining{_claims_left(done)}")
    after = None
    while awaited:
        now = client.get(
            route("/v1/assignments", node=done.node, after=after, wait=60), Assignments
        )
        awaited &= {claim.id for claim in now.claims} | {hold.claim for hold in now.holds}
        after = now.position
    say(f"{_describe(done)} is drained")


def _change_cordon(client: Client, path: str, target: str, reason: str | None) -> Cordoned:
    return client.call(
        "POST", route(path, target), Cordoned, build_request(CordonRequest, reason=reason)
    )


def _scheduler_of(client: Client, name: str) -> str | None:
    node = client.get(route("/v1/nodes/{}", name), NodeView)
    return outside_scheduler(node)


def _advice(scheduler: str | None, verb: str, node: str) -> str | None:
    if scheduler is None:
        return None
    command = f"kubectl {verb} {node}"
    if scheduler == "slurm":
        command = f"scontrol update nodename={node} state=drain reason=…"
    return f"{_UNHEEDED.format(scheduler.title())}; use `{command}`"


def _describe(done: Cordoned) -> str:
    return f"{done.gpu} on {done.node}" if done.gpu else f"node {done.node}"


def _claims_left(done: Cordoned) -> str:
    owners = Counter(claim.owner for claim in done.claims)
    held = ", ".join(f"{owner} has {count(number, 'claim')}" for owner, number in owners.items())
    return f"; {held} there" if held else ""


def _state(found: NodeView) -> str:
    states = [
        "silent" if found.silent else None,
        (scheduler := outside_scheduler(found)) and f"run by {scheduler}",
        found.cordon and f"cordoned: {found.cordon}",
    ]
    return ", ".join(filter(None, states)) or ("up" if found.has_agent else "no agent")


def _enforcement(found: NodeView) -> str | None:
    return f"{found.enforcement}, fenced" if found.fences else found.enforcement


def _resources(found: NodeView) -> str:
    lists_gpus = any(key.partition("(")[0] == "gpus" for key in found.resources)
    wire = found.resources if lists_gpus else {**found.resources, "gpus": len(found.gpus)}
    return resource_text.to_text(resource_text.to_wire(in_order(resource_text.from_wire(wire))))
