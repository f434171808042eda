"""`up`, `serve` and `agent`, and their flags. `gpuledger.daemon` runs them."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from gpuledger.agent.errors import CannotStart
from gpuledger.api.errors import Invalid
from gpuledger.api.forms import resource_text
from gpuledger.api.forms.times import parse_duration
from gpuledger.cli import config_file, options
from gpuledger.cli.commands.operator import kubernetes_flags
from gpuledger.cli.commands.operator.sign_in_options import sign_in_options
from gpuledger.cli.options import parsed_by, setting
from gpuledger.client import paths
from gpuledger.client.endpoint import checked_url
from gpuledger.core.model.fields import Host, NodeName, Scheduler
from gpuledger.daemon.settings import AgentSettings, BadSettings, ServiceSettings


def address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]*)):)?([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise Invalid(f"{text!r} is not HOST:PORT, such as {paths.DEFAULT_LISTEN} or [::1]:7420")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


@contextmanager
def start_up_errors() -> Iterator[None]:
    try:
        yield
    except BadSettings as error:
        raise click.UsageError(str(error)) from None
    except CannotStart as error:
        raise click.ClickException(str(error)) from None


def _duration(flag: str, default: str, at_least: float = 0, help: str | None = None) -> Any:
    def parse(text: str) -> float:
        if (seconds := parse_duration(text)) < at_least:
            raise Invalid(f"it must be at least {at_least:g} s")
        return seconds

    shown = {"metavar": "DURATION", "show_default": True, "help": help}
    return setting(flag, type=parsed_by(parse), default=default, **shown)


def _jobs(*, default: bool) -> Callable[[options.Command], options.Command]:
    help = "Start submitted jobs on this node, each as its owner."
    return setting("--jobs/--no-jobs", default=default, show_default=True, help=help)


_common_options = options.together(
    config_file.option(lambda: DAEMONS),
    options.data_dir,
    kubernetes_flags.api,
    _duration(
        "--grace",
        "30s",
        help="On a node, from SIGTERM to SIGKILL when a running claim is ended. "
        "In the service, how long a preempted lease lasts.",
    ),
    setting(
        "--log-format",
        type=click.Choice(["auto", "text", "json"]),
        default="auto",
        help="auto is text on a terminal, and JSON lines elsewhere.",
    ),
)
_service_options = options.together(
    setting(
        "--listen",
        metavar="HOST:PORT",
        type=parsed_by(address),
        default=paths.DEFAULT_LISTEN,
        show_default=True,
    ),
    setting(
        "--advertise",
        metavar="URL",
        type=parsed_by(checked_url),
        help="Where other services on this database send callers while this one leads.  "
        "[default: from --listen, with the host's name if that is every address]",
    ),
    options.database,
    _duration(
        "--node-timeout",
        "30s",
        at_least=0.5,
        help="A node that sends nothing for this long is marked silent.",
    ),
    setting(
        "--placement",
        type=click.Choice(["least-waste", "best-fit"]),
        default="least-waste",
        show_default=True,
        help="How a node is chosen for a claim.",
    ),
    setting(
        "--notify",
        metavar="URL",
        multiple=True,
        help="Send notices to this Apprise URL. One with {owner} in it is for the owners of jobs. "
        "Repeat for more.",
    ),
    kubernetes_flags.service,
    setting("--tls-cert", type=options.FILE, help="Serve HTTPS with this PEM certificate chain."),
    setting("--tls-key", type=options.FILE, help="The certificate's key, if in another file."),
    sign_in_options,
)
_node_options = options.together(
    setting(
        "--node",
        metavar="NAME",
        type=parsed_by(lambda name: msgspec.convert(name, NodeName)),
        default=socket.gethostname,
        help="[default: the host's name]",
    ),
    setting("--simulate", metavar="N", type=click.IntRange(0, 254), help="Make up N GPUs."),
    setting(
        "--inventory",
        type=options.FILE,
        help="Simulate the GPUs in saved `nvidia-smi -q -x` output, or in a `doctor --report`.",
    ),
    setting(
        "--sysfs",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Simulate the AMD GPUs in a saved copy of /sys.",
    ),
    setting(
        "--visible-devices",
        type=click.Choice(["uuid", "index"]),
        default="uuid",
        show_default=True,
        help="How CUDA_VISIBLE_DEVICES names the GPUs of a task that does not choose.",
    ),
    setting(
        "--enforce",
        type=click.Choice(["auto", "v1", "v2", "none"]),
        default="auto",
        show_default=True,
        help="The cgroup version that denies a task other GPUs.",
    ),
    setting(
        "--cgroup",
        metavar="NAME",
        type=options.CGROUP,
        help="The agent's root in each cgroup hierarchy.  "
        "[default: a delegated scope under systemd, or gpuledger]",
    ),
    setting(
        "--fence",
        metavar="CGROUP",
        type=options.CGROUP,
        multiple=True,
        help="Deny every GPU to this cgroup, such as user.slice. See `gpuledger fence`.",
    ),
    setting(
        "--gpu-ids",
        metavar="LIST",
        type=options.GPU_IDS,
        help="Manage only these GPUs: indexes, as in 0,2 or 0-3, or UUIDs.",
    ),
    setting(
        "--resources",
        metavar="TEXT",
        type=options.or_from_file(resource_text.parse_resources),
        help="Override discovery, as in 'cpus:60;mem:480000;gpus:6;gpus(vision):2', or file://PATH.",
    ),
    setting(
        "--attributes",
        metavar="TEXT",
        type=options.or_from_file(resource_text.parse_attributes),
        help="For claims to select on, as in 'rack:r4;cuda:12.10'.",
    ),
    setting(
        "--topology",
        type=options.FILE,
        help="Take the links from saved `nvidia-smi topo -m` output.",
    ),
    setting(
        "--hook",
        metavar="PROGRAM",
        type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True),
        multiple=True,
        help="A program that adds to the inventory. Several run in the order given.",
    ),
    _duration("--hook-timeout", "10s", at_least=0.1),
    _duration(
        "--interval",
        "2s",
        at_least=0.01,
        help="Between readings of the GPUs. Rules are checked half as often.",
    ),
    _duration("--xid-quiet", "10m", help="How long a hardware Xid withholds its GPU."),
    setting(
        "--docker-socket",
        metavar="PATH",
        type=click.Path(dir_okay=False, path_type=Path),
        default="/var/run/docker.sock",
        show_default=True,
        help="The engine that `gpuledger docker run` uses.",
    ),
    setting(
        "--scheduler",
        type=click.Choice(get_args(Scheduler)),
        help="Another scheduler hands out this node's GPUs: record its jobs, and enforce nothing.",
    ),
    setting(
        "--spool",
        metavar="DIR",
        type=click.Path(file_okay=False, path_type=Path),
        default="/var/spool/gpuledger",
        show_default=True,
        help="Where Slurm's prolog and epilog leave their notes.",
    ),
    kubernetes_flags.agent,
    setting(
        "--address",
        metavar="HOST",
        type=parsed_by(lambda host: msgspec.convert(host, Host)),
        help="Where a gang's other workers reach this node.  "
        "[default: its address towards the service]",
    ),
    setting(
        "--socket",
        metavar="PATH",
        type=click.Path(dir_okay=False, path_type=Path),
        default=paths.default_socket,
        help=f"Where users call.  [default: {paths.SYSTEM_SOCKET}, or a user's own without root]",
    ),
)


@click.command()
@_service_options
@_node_options
@_jobs(default=True)
@_common_options
def up(log_format: str, **given: Any) -> None:
    """Start the service and this machine's agent together.

    With no GPU it simulates eight, and without root it enforces nothing. It says so.

    \b
    gpuledger up
    gpuledger up --database postgresql://gpuledger@localhost/gpuledger
    """
    from gpuledger.cli.output.welcome import print_welcome
    from gpuledger.daemon import launch

    with start_up_errors():
        settings = ServiceSettings.pick_from(given), AgentSettings.pick_from(given)
        launch.run(partial(launch.up, *settings, print_welcome), log_format)


@click.command()
@_service_options
@_common_options
def serve(log_format: str, **given: Any) -> None:
    """Start the service that keeps the ledger.

    The first admin token is GPULEDGER_ADMIN_TOKEN, or else one that is made in the data directory.

    \b
    gpuledger serve --listen 0.0.0.0:7420 --database postgresql://db/gpuledger
    """
    from gpuledger.daemon import launch

    with start_up_errors():
        launch.run(partial(launch.serve, ServiceSettings(**given)), log_format)


@click.command()
@setting(
    "--url",
    metavar="URL",
    type=options.URLS,
    help=f"The service, or several with commas.  [default: {paths.DEFAULT_URL}]",
)
@setting(
    "--token-file", type=options.FILE, help="Holds this node's token, instead of GPULEDGER_TOKEN."
)
@setting("--ca-file", type=options.FILE, help="Trust this CA for the service's certificate.")
@_node_options
@_jobs(default=False)
@_common_options
def agent(log_format: str, **given: Any) -> None:
    """Start a node's agent, which confines its tasks. It needs root.

    \b
    gpuledger agent --url https://ledger:7420 --token-file gpu-07.token
    gpuledger agent --scheduler slurm
    gpuledger agent --scheduler kubernetes --pod-owner example.com/owner
    """
    from gpuledger.daemon import launch

    with start_up_errors():
        launch.run(partial(launch.agent, AgentSettings(**given)), log_format)


DAEMONS: dict[str, click.Command] = {"up": up, "serve": serve, "agent": agent}
