"""The `gpuledger` command."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from gpuledger import __version__
from gpuledger.cli.output import plain
from gpuledger.client.errors import CallFailed
from gpuledger.core.errors import Refusal

# A command's module is imported only when it runs, so that none pays for another's libraries.
_SECTIONS = {
    "Get GPUs": {
        "run": "run",
        "docker": "docker",
        "reserve": "claims",
        "extend": "claims",
        "release": "claims",
        "status": "status",
        "show": "show",
        "queue": "queue",
        "why": "queue",
    },
    "Run a fleet": {
        "up": "daemons",
        "demo": "demo",
        "serve": "daemons",
        "agent": "daemons",
        "doctor": "doctor",
        "node": "nodes",
        "cordon": "nodes",
        "uncordon": "nodes",
        "drain": "nodes",
        "fence": "fence",
        "quota": "quotas",
        "project": "quotas",
        "token": "tokens",
        "db": "db",
    },
    "Audit": {"who": "who", "history": "history", "usage": "usage", "audit": "audit"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(8), _load(n).get_short_help_str(68)) for n in names])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (CallFailed, Refusal) as error:
            raise click.ClickException(plain(str(error))) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            raise click.ClickException(plain(str(error))) from None


def _load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f"gpuledger.cli.{_MODULES[name]}"), name)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="gpuledger %(version)s")
def gpuledger() -> None:
    """Hand out GPUs, have the kernel enforce it, and remember who held what."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gpuledger(prog_name="gpuledger")
