"""What `run` and the agent say to each other on the agent's socket. See docs/agent.md."""

from typing import Literal

from msgspec import Struct

from gpuledger.core.fields import Enforcement, ExitStatus, Name
from gpuledger.core.requests import Body, ClaimRequest, Inventory
from gpuledger.core.views import ClaimView

NODE = "/local/node"
START = "/local/start"
EXIT = "/local/claims/{}/exit"
WARNING = "/local/claims/{}/warning"

EXIT_REPLY_SECONDS = 3.0  # the agent answers an exit within this, whatever the service does
WARNING_REPLY_SECONDS = 60.0


class Introduction(Struct, frozen=True):
    node: str
    enforcement: Enforcement
    inventory: Inventory
    trouble: str | None  # why it is out of step with the service


class Start(Body, frozen=True):
    """Confine the caller: in a claim that exists, or in a new one that ends with it."""

    program: Name
    claim: Name | None = None
    request: ClaimRequest | None = None

    def __post_init__(self) -> None:
        if (self.claim is None) == (self.request is None):
            raise ValueError("give either `claim` or `request`")


class Started(Struct, frozen=True):
    claim: ClaimView
    command: str  # names this command in its Exit


class Exit(Body, frozen=True):
    command: Name
    program: Name
    exit_status: ExitStatus


class Exited(Struct, frozen=True):
    """`emptying`: ask again. `stuck`: a process will not die. `deferred`: the service is down."""

    outcome: Literal["recorded", "emptying", "stuck", "deferred"]
    warning: str | None = None


class Warned(Struct, frozen=True):
    warning: str | None
