"""The `gpuledger` command: the list of subcommands, and how their errors are printed."""

import io
import json
import sys
from importlib import import_module
from typing import Any, NoReturn

import click
import msgspec

from gpuledger import __version__
from gpuledger.api.errors import Invalid, Refusal
from gpuledger.api.protocol import Problem
from gpuledger.cli.output.advice import with_advice
from gpuledger.cli.output.escapes import plain
from gpuledger.client.errors import CallFailed, Refused

# Each command's module, imported on demand so that no command waits for another's imports.
_SECTIONS = {
    "researcher": {
        "run": "run",
        "submit": "jobs.submit",
        "jobs": "jobs.listing",
        "logs": "jobs.logs",
        "wait": "jobs.control",
        "cancel": "jobs.control",
        "retry": "jobs.control",
        "docker": "docker",
        "podman": "podman",
        "reserve": "reserve",
        "extend": "claims",
        "release": "claims",
        "status": "status",
        "show": "show",
        "queue": "queue",
        "why": "queue",
        "dashboard": "sign_in",
        "login": "sign_in",
        "logout": "sign_in",
        "completion": "completion",
    },
    "operator": {
        "install": "install",
        "uninstall": "install",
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
        "project": "projects",
        "token": "tokens",
        "session": "sessions",
        "clock": "clock",
        "db": "db",
    },
    "auditor": {
        "who": "who",
        "history": "history",
        "usage": "usage",
        "price": "prices",
        "month": "months",
        "audit": "audit",
    },
}
_MODULES = {
    name: f"gpuledger.cli.commands.{role}.{module}"
    for role, section in _SECTIONS.items()
    for name, module in section.items()
}
# Names that other tools use, and the command to suggest for each.
_SUGGESTIONS = {
    **dict.fromkeys(["kill", "free"], "release"),
    **dict.fromkeys(["sbatch", "qsub"], "submit"),
    **dict.fromkeys(["ls", "list", "ps", "top"], "status"),
    "claim": "reserve",
    "log": "history",
    "help": "--help",
}
_EPILOG = """\b
Examples:
  gpuledger demo                             see the dashboard, with no GPU
  sudo gpuledger up                          start on this machine
  gpuledger run --gpus 2 -- python train.py
  gpuledger submit --gpus 2 -- python train.py
  gpuledger who gpu-07:3 --at "yesterday 02:14"

\b
Exit codes: 0 done, 1 failed or refused, 2 bad usage. `run`, `docker run` and
`podman run` exit as their command does, or with 125 if gpuledger could not
start it. `wait` exits as the job did, or with 124 at its timeout.
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for role, names in _SECTIONS.items():
            with formatter.section(f"For {role}s"):
                formatter.write_dl([(n.ljust(10), _load(n).get_short_help_str(66)) for n in names])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            meant = _SUGGESTIONS.get(args[0]) or next(
                iter(get_close_matches(args[0], _MODULES)), None
            )
            ctx.fail(
                f"No such command {args[0]!r}." + (f" Did you mean {meant!r}?" if meant else "")
            )
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.ClickException as error:
            shown, message = error, error.format_message()  # it may quote what was typed
            is_usage = isinstance(error, click.UsageError)
            if not message.isprintable():
                kind = click.UsageError if is_usage else click.ClickException
                shown = kind(plain(" ".join(message.split())))
            _fail(ctx, shown, Invalid(message) if is_usage else error)
        except BrokenPipeError:
            raise  # click ends quietly
        except (CallFailed, Refusal, OSError) as error:
            _fail(ctx, click.ClickException(plain(with_advice(error))), error)


def _fail(ctx: click.Context, shown: click.ClickException, cause: Exception) -> NoReturn:
    """With --json, the last line of stderr is the problem, as REST gives it.

    It is not on stdout, because scripts take any output there for the answer.
    """
    if not (ctx.meta.get("as_json") and isinstance(cause, CallFailed | Refusal)):
        raise shown from None
    if isinstance(cause, Refused):
        problem = msgspec.structs.replace(cause.problem, code=cause.code)
    elif isinstance(cause, Refusal):
        problem = Problem.of_refusal(cause)
    else:
        problem = Problem.of(503, "unavailable", str(cause))
    shown.show()
    click.echo(json.dumps(msgspec.to_builtins(problem)), err=True)  # ASCII: safe on a terminal
    ctx.exit(shown.exit_code)


def _load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(_MODULES[name]), name)
    return command


@click.group(
    cls=_Commands, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, message="gpuledger %(version)s")
def gpuledger() -> None:
    """Hand out GPUs, have the kernel enforce it, and remember who held what."""


def main() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller closed it, so discard the output
            setattr(sys, name, io.TextIOWrapper(io.BytesIO()))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gpuledger(prog_name="gpuledger")
