"""`gpuledger status`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import click
import msgspec
from msgspec.structs import replace

from gpuledger.api.forms.times import show_duration
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.fleet import Fleet, GpuView
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.cli import completers, options
from gpuledger.cli.commands.researcher.free import matching, obtainable, print_free
from gpuledger.cli.commands.researcher.idle import print_idle
from gpuledger.cli.output.formatting import (
    gap_warnings,
    gpu_name,
    is_owned_by_account,
    show_model,
    show_readings,
    show_zoned_time,
    task_name,
)
from gpuledger.cli.output.printing import Csv, count, print_json, print_table, print_warnings, say
from gpuledger.cli.output.watch import watch as repeat_listing
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.client.errors import CallFailed

WATCH_SECONDS = 2

_HOLDER_HEADERS = ("OWNER", "CLAIM", "TASK", "HELD", "LEFT")
_READING_HEADERS = ("UTIL", "MEMORY", "POWER", "TEMP", "AGE")
_HEADERS = ("GPU", "MODEL", "STATE", *_HOLDER_HEADERS, *_READING_HEADERS, "NOTE")
_GPU_COLUMNS = ("node", "index", "uuid", "model", "simulated", "state", "reason")
_CLAIM_COLUMNS = ("task", "owner", "project", "share", "enforcement", "reserved_at", "expires_at")
_KEPT_COLUMNS = ("kept_for", "kept_for_owner")


@click.command()
@click.option("--node", metavar="NAME", shell_complete=completers.nodes, help="Only this node.")
@click.option("--owner", "--user", "owner", metavar="NAME", help="Only what this user holds.")
@click.option("--free", is_flag=True, help="Only what a claim could get now, node by node.")
@click.option("--model", "models", metavar="NAME", multiple=True, help="Only GPUs of this model.")
@options.min_memory
@click.option(
    "--gpus", type=click.IntRange(1), metavar="N", help="With --free: only nodes with N alike."
)
@click.option("--watch", "-w", is_flag=True, help="Refresh the table until Ctrl-C.")
@click.option(
    "--at", metavar="TIME|POSITION", help="Show an earlier state. A whole number is a log position."
)
@click.option(
    "--idle", metavar="DURATION", type=options.DURATION, help="Only claims idle this long."
)
@options.zone
@options.as_json_or_csv
def status(
    node: str | None,
    owner: str | None,
    free: bool,
    models: tuple[str, ...],
    min_memory_mib: int | None,
    gpus: int | None,
    watch: bool,
    at: str | None,
    idle: float | None,
    zone: ZoneInfo,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show every GPU and who holds it, now or at any earlier time.

    \b
    gpuledger status
    gpuledger status --at "2026-11-03 02:14"
    gpuledger status --free --gpus 4 --min-memory 40G
    gpuledger status --idle 2h
    gpuledger status --owner "$USER" --watch
    """
    form = options.output_format(as_json, as_csv)
    if idle and at:
        raise click.UsageError("--idle cannot go with --at, because past readings are not kept")
    if watch and (at or form != "table"):
        raise click.UsageError(
            "--watch takes no --at, --json or --csv; programs can use `history --follow`"
        )
    if (free and (idle or owner)) or (gpus and not free):
        raise click.UsageError("--gpus goes with --free, which takes no --idle or --owner")
    client, path = connect.client(), route("/v1/status", node=node, at=at, tz=zone.key)

    def show() -> None:
        fleet = client.get(path, Fleet)
        if fleet.breaks and client.endpoint.socket:
            with suppress(CallFailed):  # only an admin is told which tokens to review
                fleet = connect.client(privileged=True).get(path, Fleet)
        if owner:
            fleet = _held_by(fleet, owner)
        if models or min_memory_mib:
            fleet = matching(fleet, models, min_memory_mib)
        if free:
            fleet = obtainable(fleet, gpus or 1)
        print_free(fleet) if free and form == "table" else _print(fleet, idle, form, zone)

    repeat_listing(show, WATCH_SECONDS) if watch else show()


def _held_by(fleet: Fleet, owner: str) -> Fleet:
    claims = [claim for claim in fleet.claims if claim.owner == owner]
    ids, node_names = {claim.id for claim in claims}, {claim.node for claim in claims}

    def held(gpus: list[GpuView]) -> list[GpuView]:
        narrowed = (replace(gpu, claims=[c for c in gpu.claims if c in ids]) for gpu in gpus)
        return [gpu for gpu in narrowed if gpu.claims]

    nodes = [replace(node, gpus=held(node.gpus)) for node in fleet.nodes if node.name in node_names]
    return replace(fleet, nodes=nodes, claims=claims)


def _print(fleet: Fleet, idle: float | None, form: str, zone: ZoneInfo) -> None:
    if idle:
        print_idle(fleet, idle, form, zone)
        return
    claims = {claim.id: claim for claim in fleet.claims}
    gpus = [gpu for node in fleet.nodes for gpu in node.gpus]
    if form == "json":
        print_json({**msgspec.structs.asdict(fleet), "gpus": gpus})
    elif form == "csv":
        table = Csv([*_GPU_COLUMNS, "claim", *_CLAIM_COLUMNS, *_KEPT_COLUMNS], zone)
        table.write(
            _csv_row(gpu, claims.get(claim)) for gpu in gpus for claim in gpu.claims or [""]
        )
        print_warnings(_warnings(fleet, zone), form)
    else:
        states = Counter(gpu.state for gpu in gpus)
        totals = ", ".join(f"{number:,} {state}" for state, number in sorted(states.items()))
        kind = "simulated GPU" if gpus and all(gpu.simulated for gpu in gpus) else "GPU"
        size = f"{count(len(gpus), kind)} on {count(len(fleet.nodes), 'node')}"
        say(f"{size}{totals and ': '}{totals}")
        rows = [_row(gpu, [claims[claim] for claim in gpu.claims], fleet.at) for gpu in gpus]
        print_table(_HEADERS, rows, ("TEMP", "POWER", "MODEL", "HELD", "MEMORY", "CLAIM"))
        say(f"At {show_zoned_time(fleet.at, zone)}, log position {fleet.position}.")
        for remark in (*_remarks(fleet), *_warnings(fleet, zone)):
            say(remark)


def _row(gpu: GpuView, holders: list[ClaimView], now: datetime) -> list[str | None]:
    ends = [claim.expires_at for claim in holders if claim.expires_at]
    taken = sum(claim.share for claim in holders)
    notes = [
        gpu.reason,
        gpu.kept_for and f"kept for claim {gpu.kept_for} of {gpu.kept_for_owner}",
        _list_some(f"ending ({c.release_reason})" for c in holders if c.state == "releasing"),
        gpu.project and f"set aside for {gpu.project}",
        f"{taken:.3g} taken" if any(claim.share < 1 for claim in holders) else None,
        "preemptible" if holders and all(claim.preemptible for claim in holders) else None,
        "not enforced" if any(claim.enforcement == "none" for claim in holders) else None,
    ]
    return [
        gpu_name(gpu.node, gpu.index),
        show_model(gpu.model, gpu.simulated),
        gpu.state,
        _list_some((claim.owner for claim in holders), 3),
        _list_some(claim.id for claim in holders),
        _list_some(task_name(claim) for claim in holders if claim.task != claim.id),
        show_duration((now - (holders[0].reserved_at or now)).total_seconds()) if holders else None,
        show_duration((max(ends) - now).total_seconds())
        if ends and len(ends) == len(holders)
        else None,
        *show_readings([gpu.usage] if gpu.usage else []),
        "; ".join(filter(None, notes)),
    ]


def _csv_row(gpu: GpuView, claim: ClaimView | None) -> list[object]:
    of_claim = [getattr(claim, name, None) for name in ("id", *_CLAIM_COLUMNS)]
    of_gpu = [getattr(gpu, name) for name in _GPU_COLUMNS]
    return [*of_gpu, *of_claim, gpu.kept_for, gpu.kept_for_owner]


def _remarks(fleet: Fleet) -> Iterator[str]:
    if fleet.waiting:
        yield f"{count(fleet.waiting, 'claim')} waiting; see `gpuledger queue`."
    if kept := sum(bool(gpu.kept_for) for node in fleet.nodes for gpu in node.gpus):
        yield f"{count(kept, 'GPU')} kept for queued claims; see the NOTE column."
    run_by = {node.name: outside_scheduler(node) for node in fleet.nodes}
    for scheduler in sorted(set(filter(None, run_by.values()))):
        names = _list_some((name for name in run_by if run_by[name] == scheduler), 3)
        yield f"{scheduler.title()} runs {names}: gpuledger only records its jobs."
    if unnamed := [claim.task for claim in fleet.claims if is_owned_by_account(claim)]:
        yield (
            f"Pods that count for their service accounts: {_list_some(unnamed, 3)}. "
            "To name an owner, make a pod with the label in the agent's --pod-owner."
        )
    pods = (claim for claim in fleet.claims if claim.run_by == "kubernetes")
    if unknown := [claim.task for claim in pods if claim.owner == "(unknown)"]:
        yield (
            f"Pods with no known owner: {_list_some(unknown, 3)}. Their agent needs --kube-api, "
            "the right to list pods, and a --node that is the node's name in Kubernetes."
        )
    if fenced := [f"{cgroup} on {node.name}" for node in fleet.nodes for cgroup in node.fences]:
        yield f"Fenced off from every GPU: {_list_some(fenced, 3)}"


def _warnings(fleet: Fleet, zone: ZoneInfo) -> Iterator[str]:
    shown = {claim for node in fleet.nodes for gpu in node.gpus for claim in gpu.claims}
    if others := [f"{c.id} ({c.owner})" for c in fleet.claims if c.id not in shown]:
        yield f"Claims with no GPU above: {_list_some(others, 3)}"
    if unenforced := [
        node.name
        for node in fleet.nodes
        if node.enforcement == "none" and not outside_scheduler(node)
    ]:
        yield f"Nothing is enforced on {_list_some(unenforced, 3)}."
    if silent := [node.name for node in fleet.nodes if node.silent]:
        yield f"Silent nodes, whose state is unconfirmed: {_list_some(silent, 3)}"
    for node in fleet.nodes:
        yield from (f"{node.name}: {warning}" for warning in node.warnings)
    yield from gap_warnings(fleet.unconfirmed, zone)
    if fleet.clock_warning:
        yield f"THE CLOCKS DISAGREE: {fleet.clock_warning}"
    if fleet.breaks:
        last = fleet.breaks[-1]
        noticed = show_zoned_time(last.noticed_at, zone)
        witnesses = _list_some((each.witness for each in fleet.breaks), 3)
        yield (
            f"BREAK IN THE LOG, noticed {noticed}: the log no longer holds "
            f"position {last.position} as it was seen by {witnesses}."
        )
        if tokens := [name for each in fleet.breaks for name in each.tokens_to_review]:
            yield f"Review these tokens, which may have been revoked: {_list_some(tokens, 50)}"
        yield "An admin can clear this with `gpuledger audit acknowledge --reason …`."


def _list_some(names: Iterable[str], most: int = 1) -> str:
    """The first distinct names and a count of the rest, as in "a, b +3"."""
    distinct = list(dict.fromkeys(names))
    more = f" +{len(distinct) - most}" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
