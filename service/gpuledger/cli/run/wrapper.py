"""The two processes of `run`.

The wrapper waits for the claim, and forks. The child asks the agent to confine it, and execs the
command. The wrapper stays outside the claim: it forwards signals, prints warnings, and reports the
exit status. From then on, killing the wrapper frees nothing, because the agent watches the child.

Messages have the shapes in api/agent_socket.py, but are plain JSON here: see quick.py.
"""

import errno
import os

from gpuledger.api import agent_paths
from gpuledger.cli.output.escapes import plain
from gpuledger.cli.run import signals
from gpuledger.cli.run.agent_calls import Failed, call, find_agent
from gpuledger.cli.run.lean import dumps, signal, suppress
from gpuledger.cli.run.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any, NoReturn

    Command = Callable[[Any], Sequence[str]]  # builds argv from the agent's `Started` reply

OUR_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127
BRIEF_SECONDS = 0.05  # a command that ends within this spares the agent a poll for warnings


class Reserved:
    """The agent's reply to a request for a claim."""

    def __init__(self, view: "Any") -> None:
        self.view = view


def fail(error: Failed) -> int:
    say(str(error))
    return OUR_FAILURE


def program_of(command: "Sequence[str]") -> str:
    """Only the program's name is logged, since arguments, even quoted with it, hold secrets."""
    return plain(os.path.basename(command[0]).partition(" ")[0])[:200] or "?"


def run(
    program: str,
    command: "Command",
    claim: "str | Mapping[str, object] | Reserved",
    timeout: float | str | None,
    *,
    container: bool = False,
    visible_devices: str | None = None,
) -> int:
    """Run a command and return its exit status.

    `claim` is a name to join, a ClaimRequest, or the reply to one. `timeout` may be as typed.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        agent = find_agent()
        if not isinstance(claim, str):
            made = (
                claim.view
                if isinstance(claim, Reserved)
                else call(agent, agent_paths.RESERVE, claim)
            )
            for remark in made.get("remarks", ()):  # an older agent passes on none
                say(remark)
            is_queued = made["state"] == "queued"
            claim = _wait_for_grant(agent, made, timeout) if is_queued else made["id"]
    except Failed as error:
        return fail(error)
    start = {"program": program, "claim": claim, "container": container}
    if visible_devices:  # an older agent refuses the field
        start["visible_devices"] = visible_devices

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.AWAITED)
    from_child, to_parent = os.pipe()
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        exec_in_claim(agent, start, command, to_parent, initial_environment())
    os.close(to_parent)

    from gpuledger.cli.run.watcher import Watcher, exit_of  # while the child waits for the agent

    watcher = Watcher(agent, from_child, BRIEF_SECONDS)
    watcher.start()
    code, interrupted = signals.wait_for(child)
    watcher.report_exit(program, code)
    if interrupted and code == -signal.SIGINT:
        # A shell ends its loop or script at Ctrl-C only if its child dies of SIGINT.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
    return exit_of(code)[0]


def _wait_for_grant(agent: str, queued: object, timeout: float | str | None) -> str:
    from gpuledger.api.forms.times import parse_duration
    from gpuledger.cli.run import waiting

    seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
    return waiting.through_agent(agent, queued, seconds, say)


def exec_in_claim(
    agent: str,
    start: "Mapping[str, object]",
    command: "Command",
    to_parent: int,
    inherited: "Mapping[bytes, bytes]",
) -> "NoReturn":
    """In the child: join the claim, tell the wrapper about it, and exec the command."""
    status, words = OUR_FAILURE, ["the command"]
    try:
        started = call(agent, agent_paths.START, start)
        with suppress(BrokenPipeError), open(to_parent, "wb") as pipe:
            names = started["claim"]["id"], started["command"], started.get("warnings", "")
            # An older agent has no exit notes, and would refuse an exit with a signal.
            features = started.get("exit_note"), "signal" in started["claim"]
            pipe.write(dumps([*names, *features]))
        for remark in started["remarks"]:
            say(remark)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        words = list(command(started))
        if not words[0]:  # such as an unset "$CMD"
            raise FileNotFoundError(errno.ENOENT, "")
        os.execvpe(words[0], words, _environment(inherited, started))
    except Failed as error:
        say(str(error))
    except OSError as error:
        status = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN
        say(f"{words[0]}: {'command not found' if status == NOT_FOUND else error.strerror}")
    finally:
        os._exit(status)


def initial_environment() -> dict[bytes, bytes]:
    """Not os.environ, to which Python may have added LC_CTYPE."""
    with open("/proc/self/environ", "rb") as file:
        pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in pairs if name}


def _environment(inherited: "Mapping[bytes, bytes]", started: "Any") -> dict[bytes, bytes]:
    unset = {name.encode() for name in started.get("unset", ())}
    kept = {name: value for name, value in inherited.items() if name not in unset}
    return kept | {name.encode(): value.encode() for name, value in started["variables"].items()}
