"""`gpuledger install` and `uninstall`. Their parts are in `gpuledger.cli.install`."""

import os
import sys
from pathlib import Path

import click

import gpuledger
from gpuledger.agent.cgroups.systemd import is_running as is_systemd_running
from gpuledger.cli import options
from gpuledger.cli.commands.operator.daemons import DAEMONS
from gpuledger.cli.config_file import ConfigFile
from gpuledger.cli.install import joining, plan, readiness, settings, systemd, units
from gpuledger.cli.install.files import closed_to_others
from gpuledger.cli.install.plan import Plan
from gpuledger.cli.install.units import CONFIG, ETC, GROUP, TOKEN_FILE, UNITS
from gpuledger.cli.output.printing import count, say, say_stderr
from gpuledger.client import cleartext

MAX_SECRET_CHARACTERS = 1000

_dry_run = click.option("--dry-run", is_flag=True, help="Show what it would do, and do nothing.")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="[up|serve|agent] [ITS FLAGS]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--join",
    "invitation",
    metavar="SECRET",
    help="For an agent: the invitation from `gpuledger node invite`, or - for standard input.",
)
@click.option(
    "--config",
    type=options.FILE,
    help="Copy the daemon's settings from this TOML file. Flags beat it.",
)
@_dry_run
def install(
    words: tuple[str, ...], invitation: str | None, config: Path | None, dry_run: bool
) -> None:
    """Set up or upgrade a daemon under systemd. It needs root.

    It keeps the daemon's flags in /etc/gpuledger/gpuledger.toml, writes a unit, restarts it, and
    waits until it works. Tasks and jobs run on. With no daemon named, it takes those that this
    machine has, or else `up`.

    \b
    sudo gpuledger install
    sudo gpuledger install serve --listen 0.0.0.0:7420 --dry-run
    sudo gpuledger install agent --fence user.slice
    """
    if not dry_run:
        _require_root_and_systemd()
    try:
        plans = _plans(list(words), config, is_joining=invitation is not None)
    except PermissionError as error:
        raise click.ClickException(f"cannot read {error.filename}; run it with sudo") from None
    for warning in filter(None, [*map(_cleartext_warning, plans), _program_warning()]):
        say_stderr(f"Warning: {warning}")
    if dry_run:
        _show(plans, is_joining=invitation is not None)
        return
    for each in plans:
        readiness.require_not_started_by_hand(each)
    if invitation is not None:
        secret = sys.stdin.readline(MAX_SECRET_CHARACTERS) if invitation == "-" else invitation
        say(joining.join(secret.strip(), plans[0].in_effect))
    for each in plans:
        _carry_out(each)


@click.command()
@click.argument("daemon", type=click.Choice(list(UNITS)), required=False)
@_dry_run
def uninstall(daemon: str | None, dry_run: bool) -> None:
    """Stop and remove the units, and keep the data. It needs root.

    The ledger, the settings and the node's token stay, so `install` brings it all back. Running
    tasks and raised fences stay too.

    \b
    sudo gpuledger uninstall
    sudo gpuledger uninstall agent --dry-run
    """
    if not dry_run:
        _require_root_and_systemd()
    chosen = [unit for unit in reversed(units.installed()) if daemon in (None, unit.daemon)]
    for unit in chosen:
        if not dry_run:
            systemd.systemctl("disable", "--now", unit.name)
            unit.path.unlink(missing_ok=True)
            systemd.systemctl("daemon-reload")
        say(f"{'Would stop and remove' if dry_run else 'Stopped and removed'} {unit.path}.")
    if not chosen:
        say(f"{f'`{daemon}`' if daemon else 'gpuledger'} is not installed under systemd here.")
        return
    say(f"The data directory and {ETC} are kept.")
    if any(unit.daemon != "serve" for unit in chosen):
        say("Tasks run on, and a fence stays until `gpuledger fence CGROUP --lift`.")


def _require_root_and_systemd() -> None:
    if os.geteuid():
        raise click.ClickException("this needs root; run it with sudo, or give --dry-run")
    if not is_systemd_running():
        raise click.ClickException(
            "systemd does not run this machine; start `gpuledger up`, `serve` or `agent` yourself"
        )


def _plans(words: list[str], copied: Path | None, is_joining: bool) -> list[Plan]:
    config = plan.present_config()
    source = ConfigFile.read(copied, DAEMONS) if copied else None
    if words and not words[0].startswith("-"):
        if words[0] not in UNITS:
            raise click.UsageError(f"{words[0]!r} is not a daemon: name up, serve or agent")
        daemons = [words.pop(0)]
    elif is_joining:
        daemons = ["agent"]
    else:
        tables = (source and source.tables) or config.tables
        daemons = [unit.daemon for unit in units.installed()] or tables or ["up"]
    if len(daemons) > 1 and (words or "up" in daemons):
        raise click.UsageError(f"say which daemon to install: {' or '.join(daemons)}")
    if is_joining and daemons != ["agent"]:
        raise click.UsageError("--join is for an agent")

    if (
        source
        and source.tables
        and not any(each in source.tables or source.values_for(each) for each in daemons)
    ):
        tables_named = " and ".join(f"[{name}]" for name in source.tables)
        raise click.UsageError(f"{copied} sets nothing for `{daemons[0]}`, only {tables_named}")

    plans = []
    for daemon in daemons:
        given = source.values_for(daemon) if source else {}
        given |= settings.from_flags(daemon, words)
        plans.append(plan.for_unit(UNITS[daemon], config, given, is_joining))
        config = plans[-1].config
    return plans


def _cleartext_warning(each: Plan) -> str | None:
    given = each.in_effect
    if each.unit.daemon == "agent":
        warning = cleartext.of_urls(given["url"] or "")
    else:
        warning = cleartext.of_listener(given["listen"], bool(given["tls_cert"]))
    return warning and f"{warning}; {cleartext.FIX}"


def _program_warning() -> str | None:
    for path in (Path(gpuledger.__file__), Path(sys.executable)):
        if path.stat().st_uid:
            return f"{path} is not root's, so its owner can change what the units run"
        if closed := closed_to_others(path):
            return f"other users cannot enter {closed}, so they cannot run this gpuledger"
    return None


def _show(plans: list[Plan], is_joining: bool) -> None:
    if is_joining:
        say(f"Would join as {plans[0].in_effect['node']}, and write its token to {TOKEN_FILE}.")
    latest = {file.path: file for each in plans for file in each.files}
    if any(file.group for file in latest.values()):
        say(f"Would make the group {GROUP}, if there is none.")
    for file in latest.values():
        if file.is_changed():
            say(f"Would write {file.path}, mode {file.mode:04o}:")
            for line in file.difference():
                say(f"  {line}")
    say(f"Would enable and restart {' and '.join(each.unit.name for each in plans)}.")
    say("Nothing was changed.")


def _carry_out(each: Plan) -> None:
    if any(file.group for file in each.files):
        systemd.make_group()
    for file in each.files:
        is_changed = file.is_changed()
        file.write()  # even so, to mend its mode and group
        if is_changed:
            say(f"Wrote {file.path}.")
    name = each.unit.name
    systemd.systemctl("daemon-reload")
    systemd.systemctl("enable", name)
    systemd.systemctl("restart", name)
    readiness.wait(each)
    say(f"{name} is running, and starts at boot. Its settings are in {CONFIG}.")
    if each.unit.daemon != "serve" and (agent := readiness.agent_of(each.in_effect)):
        gpus = agent.inventory.gpus
        kind = "simulated GPU" if any(gpu.simulated for gpu in gpus) else "GPU"
        say(f"Node {agent.node} has {count(len(gpus), kind)}. Enforcement: {agent.enforcement}.")
    sys.stdout.flush()
