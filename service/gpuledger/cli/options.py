"""Options that several commands share.

To add a field to a claim, add one option to `claim_options`, named as in `ClaimRequest`. It then
reaches the request of every command that makes a claim, with no other edit in the command line.
List it in api/forms/claim_options.py too, or a `run` that has it starts more slowly.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import click
import msgspec

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.amounts import parse_amount
from gpuledger.api.forms.claim_options import parse_mebibytes, parse_warn, parse_whole_mebibytes
from gpuledger.api.forms.gpu_names import parse_gpu_count, parse_gpu_ids
from gpuledger.api.forms.months import parse_month
from gpuledger.api.forms.times import parse_duration, parse_zone
from gpuledger.cli import completers
from gpuledger.client import paths
from gpuledger.core.model.fields import explain

MAX_FILE_CHARACTERS = 100_000

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def parsed_by(parse: Callable[[str], T]) -> Callable[[Any], T]:
    """Use one of our parsers as an option's type."""

    def convert(value: Any) -> T:
        try:
            return parse(value) if isinstance(value, str) else value
        except (Invalid, msgspec.ValidationError) as error:
            raise click.BadParameter(explain(error)) from None

    return convert


def setting(name: str, *more: str, **attributes: Any) -> Callable[[Command], Command]:
    """An option that can also be set by a GPULEDGER_* environment variable."""
    variable = "GPULEDGER_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(name, *more, envvar=variable, show_envvar=True, **attributes)


def amount(decimals: int) -> Callable[[Any], str]:
    return parsed_by(lambda text: str(parse_amount(text, decimals)))


def or_from_file(parse: Callable[[str], T]) -> Callable[[Any], T]:
    """As in Mesos, a value of file://PATH stands for that file's text."""

    def read(text: str) -> T:
        if not text.startswith("file://"):
            return parse(text)
        try:
            with open(text.removeprefix("file://"), encoding="utf-8-sig") as file:
                content = file.read(MAX_FILE_CHARACTERS + 1)
        except (OSError, UnicodeError) as error:
            raise Invalid(f"cannot read {text} as UTF-8 text: {error}") from None
        if len(content) > MAX_FILE_CHARACTERS:
            raise Invalid(f"{text} has over {MAX_FILE_CHARACTERS:,} characters")
        return parse(content)

    return parsed_by(read)


def output_format(as_json: bool, as_csv: bool) -> str:
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    return "json" if as_json else "csv" if as_csv else "table"


def _remember_json(context: click.Context, _: click.Parameter, given: bool) -> bool:
    if given:
        context.meta["as_json"] = True  # for cli/main.py, which prints refusals
    return given


def _local_zone() -> ZoneInfo:
    from tzlocal import get_localzone_name

    try:
        return parse_zone(get_localzone_name() or "UTC")
    except (LookupError, ValueError, Invalid):  # the local zone has no name; output says UTC
        return ZoneInfo("UTC")


def _cgroup_name(text: str) -> str:
    name = text.strip("/")
    if not all(re.fullmatch(r"\w[\w.@-]{0,99}", part, re.ASCII) for part in name.split("/")):
        raise Invalid(f"{text!r} is not a cgroup's name: use letters, digits, '.', '_' and '-'")
    return name


def _urls(text: str) -> str:
    from gpuledger.client.endpoint import Endpoint  # only now, so that `run` starts quickly

    return Endpoint(text).url


DURATION = parsed_by(parse_duration)
SIZE = parsed_by(parse_whole_mebibytes)
CGROUP = parsed_by(_cgroup_name)
MONTH = parsed_by(parse_month)
URLS = parsed_by(_urls)
GPU_IDS = parsed_by(parse_gpu_ids)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

as_json = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,  # so that a mistake in another option is printed as JSON too
    callback=_remember_json,
    help="Print JSON, even for a refusal.",
)
as_json_or_csv = together(as_json, click.option("--csv", "as_csv", is_flag=True, help="Print CSV."))
zone = setting(
    "--tz",
    "zone",
    metavar="ZONE",
    type=parsed_by(parse_zone),
    default=_local_zone,
    help="Read and show times in this zone, such as Europe/Berlin, instead of the local one.",
)
# Not from GPULEDGER_TZ, which is one person's choice for showing times: a month closes for good.
ledger_zone = click.option(
    "--tz",
    metavar="ZONE",
    type=parsed_by(lambda name: parse_zone(name).key),
    help="Such as Europe/Berlin.  [default: the ledger's zone, which `month list` shows]",
)
period = together(
    click.option("--from", "start", metavar="TIME", help="Such as 2026-11-03 or '2h ago'."),
    click.option("--to", "end", metavar="TIME", help="Exclusive. A bare date is that day's start."),
)
reason = click.option("--reason", metavar="TEXT", help="The reason, which is kept in the log.")
trusted = click.option(
    "--trusted",
    is_flag=True,
    help="Let the node run anyone's jobs, and its logins act as users across the fleet.",
)
min_memory = click.option(
    "--min-memory",
    "min_memory_mib",
    metavar="SIZE",
    type=SIZE,
    help="Only whole cards of at least this size, such as 40G.",
)
claim_options = together(
    click.option(
        "--gpus",
        type=parsed_by(parse_gpu_count),
        metavar="N",
        help="How many GPUs: a number, all, or with a model as in a100:2.  [default: 1]",
    ),
    click.option(
        "--gpu-ids",
        metavar="LIST",
        type=GPU_IDS,
        help="GPUs by index, as in 0,2 or 0-3, or by the start of a UUID. Or all.",
    ),
    click.option("--share", type=float, metavar="PART", help="A part of one GPU, such as 0.25."),
    click.option(
        "--gpu-memory",
        "gpu_memory_mib",
        metavar="SIZE",
        type=SIZE,
        help="A part of one GPU, by its memory, such as 10G. Use is monitored, not capped.",
    ),
    click.option(
        "--model", "models", metavar="NAME", multiple=True, help="Such as a100. Repeat for more."
    ),
    min_memory,
    click.option("--mixed-models", is_flag=True, help="Accept GPUs that are not all of one model."),
    click.option("--cpus", metavar="N", help="A CPU limit, such as 2.5."),
    click.option(
        "--mem",
        metavar="SIZE",
        type=parsed_by(parse_mebibytes),
        help="A memory limit, such as 16G.",
    ),
    click.option("--resources", metavar="TEXT", help="Others, such as 'disk:5000;ports:2'."),
    click.option(
        "--attributes",
        "--attribute",
        "attributes",
        metavar="NAME:VALUE",
        multiple=True,
        help="Only on a node with this attribute. Repeat for several.",
    ),
    click.option("--task", metavar="ID", help="A name for the work. Several workers can share it."),
    click.option("--worker", metavar="ID", help="Which of the task's workers this is."),
    click.option("--project", metavar="NAME", help="The project that the usage counts towards."),
    click.option(
        "--for", "duration", metavar="DURATION", type=DURATION, help="A time limit, such as 4h."
    ),
    click.option(
        "--warn",
        metavar="DURATION[:SIGNAL]",
        type=parsed_by(parse_warn),
        help="Signal the task this long before its time limit, and when it is preempted, as in "
        "10m:USR1. With no SIGNAL, USR1 goes only to processes that handle it.",
    ),
    click.option("--priority", type=int, metavar="N", help="Higher goes first.  [default: 0]"),
    click.option(
        "--preemptible", is_flag=True, help="May go beyond your quota, and may be preempted."
    ),
    click.option("--no-wait", is_flag=True, help="Fail instead of waiting in the queue."),
    click.option("--timeout", metavar="DURATION", type=DURATION, help="Wait no longer than this."),
)
existing_claim = click.option(
    "--claim",
    metavar="CLAIM|TASK",
    shell_complete=completers.claims,
    help="Run in a claim that you have reserved. The claim outlives the command.",
)
visible_devices = click.option(
    "--visible-devices",
    type=click.Choice(["uuid", "index"]),
    help="How CUDA_VISIBLE_DEVICES names the GPUs. DeepSpeed and some vLLM versions need index.  "
    "[default: the node's choice, or uuid]",
)
data_dir = setting(
    "--data-dir",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False, path_type=Path),  # not every command reads it
    default=paths.default_data_dir,
    help="Holds the SQLite ledger, the admin token and the agent's journal.  "
    "[default: /var/lib/gpuledger, or ~/.local/state/gpuledger without root]",
)
database = setting(
    "--database",
    metavar="URL",
    help="postgresql://USER:PASSWORD@HOST/NAME, or sqlite:////PATH/FILE  "
    "[default: SQLite, in the data directory]",
)
