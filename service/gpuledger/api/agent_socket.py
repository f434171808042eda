"""What `run` and the agent say to each other on the agent's socket. See docs/reference/agent.md."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.api.requests.body import Body
from gpuledger.api.requests.jobs import JobRequest
from gpuledger.api.requests.reports import Inventory
from gpuledger.api.views.claims import ClaimView
from gpuledger.core.model.fields import (
    WHOLE,
    Enforcement,
    ExitStatus,
    FirstScheduler,
    Name,
    SignalNumber,
)

CLAIM_LABEL = "gpuledger.claim"  # on each container
COMMAND_LABEL = "gpuledger.command"  # on each of Podman's: the `command` that started it

Outcome = Literal["recorded", "emptying", "stuck", "deferred", "detached"]
VisibleDevices = Literal["uuid", "index"]


class Trouble(Struct, frozen=True):
    """What keeps the agent from recording its scheduler's jobs in full."""

    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}"


class NodeInfo(Struct, frozen=True):
    """The agent's description of its node."""

    node: str
    enforcement: Enforcement
    inventory: Inventory
    trouble: str | None  # why the agent is out of step with the service
    scheduler: FirstScheduler | None = None
    cleartext: str | None = None  # a warning, if its token crosses a network without TLS
    is_in_step: bool = False
    run_by: str | None = None
    scheduler_troubles: tuple[Trouble, ...] = ()  # the inventory's warnings have these too


def without_card_details(inventory: Inventory) -> Inventory:
    """For NodeInfo, since a released `doctor` refuses a GPU with a field that it does not know."""
    defaults = {"problem_code": None, "card_milli": WHOLE, "one_process": False, "rocm_id": None}
    return replace(inventory, gpus=tuple(replace(gpu, **defaults) for gpu in inventory.gpus))


class Start(Body, frozen=True):
    """Confine the caller, in this claim, or in this task's claim on this node."""

    program: Name
    claim: Name
    container: bool = False  # the caller is about to become `podman run`, or else `docker run`
    job: JobRequest | None = None  # from a job's runner, in case a restore loses the job
    visible_devices: VisibleDevices | None = None  # None leaves it to the node


class ContainerSetup(Struct, frozen=True):
    engine: str  # the path of the container engine's socket. Empty for Podman, which has none
    cgroup_parent: str | None
    ticket: str | None
    events: str | None = None  # for Podman: the named pipe that takes its events


class ExitNoteFiles(Struct, frozen=True):
    """The files for a command's exit note: see agent/tasks/exit_notes.py."""

    path: str
    cpu_stat: str | None


class Started(Struct, frozen=True):
    claim: ClaimView
    command: str  # names this command in its Exit
    variables: dict[str, str]
    remarks: list[str]
    container: ContainerSetup | None = None
    exit_note: ExitNoteFiles | None = None
    unset: list[str] = []  # the caller's variables that the command must not inherit
    warnings: int = 0  # the number of the last `Warned` from before this command


class Exit(Body, frozen=True):
    command: Name
    program: Name
    exit_status: ExitStatus
    signal: SignalNumber | None = None


class Exited(Struct, frozen=True):
    """`emptying`: ask again. `stuck`: a process will not die. `deferred`: the service is down.

    `detached`: its container runs on.
    """

    outcome: Outcome
    warning: str | None = None
    left_behind: str | None = None  # what was ended with the claim, and how to keep it
    stopped_for: str | None = None  # the ledger's reason, if the agent ended the command


class Warned(Struct, frozen=True):
    """A warning for the task's terminal. Ask for the next with `after` set to this `number`."""

    number: int
    warning: str | None
    is_last: bool = False
    stopped_for: str | None = None  # as in Exited
