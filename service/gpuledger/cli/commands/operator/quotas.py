"""`gpuledger quota`."""

from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.amounts import parse_amount
from gpuledger.api.forms.times import parse_duration, show_duration
from gpuledger.api.requests.admin import QuotaRequest
from gpuledger.api.views.fleet import NodePage
from gpuledger.api.views.sharing import QuotaList, QuotaView
from gpuledger.cli import options
from gpuledger.cli.output.printing import print_json, print_table, say, say_stderr
from gpuledger.cli.requests import build_request
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.core.model.model_names import is_called

NO_LIMIT = "none"

_account = options.together(
    click.option("--user", metavar="NAME", help="The user. '*' is the default for every user."),
    click.option("--project", metavar="NAME", help="The project, or '*' likewise."),
)


def _or_none(parse: Callable[[str], object], expected: str) -> Callable[[Any], object]:
    def convert(text: str) -> object:
        try:
            return NO_LIMIT if text.strip().lower() == NO_LIMIT else parse(text)
        except ValueError:
            raise Invalid(f"{text!r} is not {expected}, nor '{NO_LIMIT}'") from None

    return options.parsed_by(convert)


def _model_limit(text: str) -> tuple[str, object]:
    model, _, gpus = text.replace("=", ":").rpartition(":")
    if not model.strip():
        raise Invalid(f"{text!r} is not a model and a number, such as a100=2")
    return model.strip(), _GPUS(gpus)


_GPUS = _or_none(float, "a number")
_TIME = _or_none(parse_duration, "a duration")


@click.group()
def quota() -> None:
    """Set, list and remove the limits of users and projects."""


@quota.command("set")
@_account
@click.option("--gpus", metavar="N", type=_GPUS, help="GPUs at once. Shares count as parts.")
@click.option(
    "--model",
    "models",
    metavar="NAME=N",
    multiple=True,
    type=options.parsed_by(_model_limit),
    help="GPUs of this model at once.",
)
@click.option("--for", "duration", metavar="DURATION", type=_TIME, help="The longest claim.")
@click.option("--priority", metavar="N", type=_or_none(int, "a whole number"), help="The maximum.")
@click.option("--idle", metavar="DURATION", type=_TIME, help="End claims idle this long.")
@click.option(
    "--budget",
    metavar="GPU-HOURS",
    type=_or_none(lambda text: float(parse_amount(text, 3)), "a number"),
    help="For each month, preemptible work included.",
)
@options.as_json
def set_(
    user: str | None,
    project: str | None,
    models: tuple[tuple[str, object], ...],
    as_json: bool,
    **limits: object,
) -> None:
    """Change the limits given, and keep the rest. Admins only.

    The value 'none' removes a limit.

    \b
    gpuledger quota set --user '*' --gpus 4 --for 24h --priority 0
    gpuledger quota set --project vision --gpus 16 --model h100=8 --budget 5000
    """
    account = _scope_and_name(user, project)
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if not given and not models:
        raise click.UsageError(
            "give a limit: --gpus, --model, --for, --priority, --idle or --budget"
        )
    client = connect.client(privileged=True)
    quotas = client.get("/v1/quotas", QuotaList).quotas
    old = next((each for each in quotas if (each.scope, each.name) == account), None)
    kept = {name: getattr(old, name, None) for name in limits}
    named = {model.casefold() for model, _ in models}
    others = {m: n for m, n in (old.models if old else {}).items() if m.casefold() not in named}
    request = build_request(
        QuotaRequest,
        **_without_removed(kept | given),
        models=_without_removed({**others, **dict(models)}),
    )
    if limits["budget"] == NO_LIMIT:  # unlike the other limits, it stays if it is left out
        request = replace(request, budget=None)
    made = client.call("PUT", route("/v1/quotas/{}/{}", *account), QuotaView, request)
    print_json(made) if as_json else _print_quotas([made])
    nodes = client.get("/v1/nodes", NodePage).nodes if models else []
    for model in made.models if nodes else ():
        if not any(is_called(gpu.model, model) for node in nodes for gpu in node.gpus):
            say_stderr(f"No GPU is a {model!r} at present; `gpuledger status` shows the models.")


@quota.command("list")
@options.as_json
def list_quotas(as_json: bool) -> None:
    """List every quota, with the GPUs that count against it.

    \b
    gpuledger quota list
    """
    listing = connect.client().get("/v1/quotas", QuotaList)
    if as_json:
        print_json(listing)
    elif listing.quotas:
        _print_quotas(listing.quotas)
    else:
        say("There are no quotas.")


@quota.command("remove")
@_account
def remove_quota(user: str | None, project: str | None) -> None:
    """Remove a quota. The default, if there is one, then applies. Admins only.

    \b
    gpuledger quota remove --user alice
    """
    account = _scope_and_name(user, project)
    connect.client(privileged=True).call("DELETE", route("/v1/quotas/{}/{}", *account), QuotaList)
    say(f"the quota of {' '.join(account)} is removed")


def _scope_and_name(user: str | None, project: str | None) -> tuple[str, str]:
    if bool(user) == bool(project):
        raise click.UsageError("give either --user or --project")
    return ("user", user) if user else ("project", project or "")


def _without_removed(limits: dict[str, Any]) -> dict[str, Any]:
    return {name: limit for name, limit in limits.items() if limit != NO_LIMIT}


def _print_quotas(quotas: list[QuotaView]) -> None:
    def used(held: float | None, limit: float | None) -> str | None:
        if limit is None:
            return None
        return f"{limit}" if held is None else f"{held} of {limit}"

    rows = [
        (
            q.scope,
            q.name,
            used(q.held, q.gpus),
            ", ".join(f"{m}: {used(q.models_held.get(m), gpus)}" for m, gpus in q.models.items()),
            q.duration and show_duration(q.duration),
            q.priority,
            q.idle and show_duration(q.idle),
            used(q.budget_used, q.budget),
        )
        for q in quotas
    ]
    print_table(("SCOPE", "NAME", "GPUS", "MODELS", "LONGEST", "PRIORITY", "IDLE", "BUDGET"), rows)
