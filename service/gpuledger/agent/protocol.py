"""What `run` and the agent say to each other on the agent's socket. See docs/agent.md."""

from typing import Literal

from msgspec import Struct

from gpuledger.core.fields import Enforcement, ExitStatus, Name, Scheduler
from gpuledger.core.requests import Body, Inventory
from gpuledger.core.views import ClaimView

NODE = "/local/node"
RESERVE = "/local/reserve"
START = "/local/start"
EXIT = "/local/claims/{}/exit"
WARNING = "/local/claims/{}/warning"
CLAIM_LABEL = "gpuledger.claim"  # on each container

EXIT_REPLY_SECONDS = 3.0  # the agent answers an exit within this, whatever the service does
WARNING_REPLY_SECONDS = 60.0

Outcome = Literal["recorded", "emptying", "stuck", "deferred", "detached"]


class Introduction(Struct, frozen=True):
    node: str
    enforcement: Enforcement
    inventory: Inventory
    trouble: str | None  # why it is out of step with the service
    scheduler: Scheduler | None = None


class Start(Body, frozen=True):
    """Confine the caller, in this claim, or in this task's claim on this node."""

    program: Name
    claim: Name
    container: bool = False  # the caller is about to become `docker run`


class ContainerPlace(Struct, frozen=True):
    engine: str  # its socket
    cgroup_parent: str | None
    ticket: str | None


class Started(Struct, frozen=True):
    claim: ClaimView
    command: str  # names this command in its Exit
    container: ContainerPlace | None = None


class Exit(Body, frozen=True):
    command: Name
    program: Name
    exit_status: ExitStatus


class Exited(Struct, frozen=True):
    """`emptying`: ask again. `stuck`: a process will not die. `deferred`: the service is down.

    `detached`: its container runs on.
    """

    outcome: Outcome
    warning: str | None = None


class Warned(Struct, frozen=True):
    """Ask for the next with `after` set to this `number`."""

    number: int
    warning: str | None
