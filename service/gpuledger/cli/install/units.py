"""The systemd units that `install` writes, and the files that they name."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import click

ETC = Path("/etc/gpuledger")
CONFIG = ETC / "gpuledger.toml"
TOKEN_FILE = ETC / "agent-token"
GROUP = "gpuledger-service"  # what the service may read. Its user's id can change at each start
HEADER = "# Written by `gpuledger install`, which overwrites it. Use `systemctl edit` for changes."

_SANDBOX = f"""\
DynamicUser=yes
SupplementaryGroups={GROUP}
"""
_ON_A_NODE = """\
# Tasks and jobs live in gpuledger-tasks.scope, so they outlive this unit.
# Add no sandbox: jobs would inherit it, and could lose their homes, their GPUs or sudo.
# When memory runs out, a task should go before the one that watches them all.
OOMScoreAdjust=-500
"""
_NO_WELCOME = """\
# The welcome has a link that signs in as the admin, which the journal must not keep.
StandardOutput=null
StandardError=journal
"""


class Unit(NamedTuple):
    daemon: str
    name: str
    description: str
    after: str
    state: str  # its directory in /var/lib
    env_file: Path
    own_lines: str

    @property
    def path(self) -> Path:
        return Path("/etc/systemd/system", self.name)

    @property
    def data_dir(self) -> Path:
        return Path("/var/lib", self.state)

    def text(self) -> str:
        return f"""\
{HEADER}

[Unit]
Description={self.description}
After=network-online.target {self.after}
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={_quoted(sys.executable)} -I -m gpuledger {self.daemon}
SyslogIdentifier=gpuledger
Environment=GPULEDGER_CONFIG={CONFIG}
EnvironmentFile=-{self.env_file}
StateDirectory={self.state}
StateDirectoryMode=0700
Restart=always
RestartSec=2
{self.own_lines}
[Install]
WantedBy=multi-user.target
"""


# In the order in which they start. The service's and the agent's names are those in deploy/.
UNITS = {
    "up": Unit(
        daemon="up",
        name="gpuledger-up.service",
        description="gpuledger service and node agent",
        after="postgresql.service nvidia-persistenced.service",
        state="gpuledger",
        env_file=ETC / "up.env",
        own_lines=_ON_A_NODE + _NO_WELCOME,
    ),
    "serve": Unit(
        daemon="serve",
        name="gpuledger.service",
        description="gpuledger service",
        after="postgresql.service",
        state="gpuledger",
        env_file=ETC / "service.env",
        own_lines=_SANDBOX,
    ),
    "agent": Unit(
        daemon="agent",
        name="gpuledger-agent.service",
        description="gpuledger node agent",
        after="nvidia-persistenced.service gpuledger.service",
        state="gpuledger-agent",
        env_file=ETC / "agent.env",
        own_lines=_ON_A_NODE,
    ),
}


def installed() -> list[Unit]:
    """Not a masked unit, which is a link to /dev/null."""
    return [unit for unit in UNITS.values() if unit.path.is_file()]


def _quoted(program: str) -> str:
    """systemd refuses most of these in a program's path, even escaped, and expands `$`."""
    if re.search(r"[\"'\\$]", program) or not program.isprintable():
        raise click.ClickException(
            f"systemd cannot run {program!r}; install gpuledger under a path with no quote, "
            "backslash, $ or control character"
        )
    return '"' + program.replace("%", "%%") + '"'
