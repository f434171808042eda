"""The two processes of `run`.

The wrapper waits for the claim. Its child then asks the agent to confine it, and becomes the
command. The wrapper stays outside: it passes on signals, prints warnings, and reports the exit
status. Killing it by then frees nothing, because the agent watches the child.
"""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from gpuledger.agent import protocol
from gpuledger.agent.protocol import Exit, Exited, Start, Started, Warned
from gpuledger.cli import signals, waiting
from gpuledger.cli.advice import with_advice
from gpuledger.cli.output import plain
from gpuledger.client import places
from gpuledger.client.blocking import Client
from gpuledger.client.connect import NO_AGENT
from gpuledger.client.endpoint import Endpoint, route
from gpuledger.client.errors import CallFailed, Refused, Unreachable
from gpuledger.core.errors import Refusal
from gpuledger.core.grammar import to_text
from gpuledger.core.requests import ClaimRequest
from gpuledger.core.views import ClaimView, cuda_visible_devices

OUR_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127
START_SECONDS = 30

Command = Callable[[Started], Sequence[str]]


def run(
    program: str,
    command: Command,
    claim: str | ClaimRequest,
    timeout: float | None,
    *,
    container: bool = False,
) -> int:
    if (socket := places.agent_socket()) is None:
        _say(NO_AGENT)
        return OUR_FAILURE

    agent = Endpoint(socket=socket)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(claim, ClaimRequest):
        try:
            client = Client(agent, START_SECONDS)
            made = client.call("POST", protocol.RESERVE, ClaimView, claim)
            claim = waiting.until_granted(client, made, timeout, _say).id
        except (CallFailed, Refusal) as error:
            _say(with_advice(error))
            return OUR_FAILURE
    return _run_in(agent, Start(program, claim, container), command)


def _run_in(agent: Endpoint, start: Start, command: Command) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would cost us the exit status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.AWAITED)
    news, child_end = os.pipe()
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(agent, start, command, child_end)
    os.close(child_end)

    watcher = _Watcher(agent, news)
    watcher.start()
    code, interrupted = signals.wait_for(child)
    status = code if code >= 0 else 128 - code
    watcher.report(start.program, status)
    if interrupted and code == -signal.SIGINT:
        # A shell ends its loop or script at Ctrl-C only if it sees us die of it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
    return status


def _become(agent: Endpoint, start: Start, command: Command, news: int) -> NoReturn:
    status, words = OUR_FAILURE, [start.program]
    try:
        started = Client(agent, START_SECONDS).call("POST", protocol.START, Started, start)
        with suppress(BrokenPipeError), open(news, "wb") as pipe:
            pipe.write(msgspec.json.encode((started.claim.id, started.command)))
        if started.claim.enforcement == "none":
            _say("nothing is enforced on this node: only CUDA_VISIBLE_DEVICES is set")
        elif unheld := {key.partition("(")[0] for key in started.claim.resources} & {
            "cpus",
            "mem",
        } - {*started.claim.limits}:
            _say(f"this node cannot enforce {' or '.join(sorted(unheld))}: it is only booked")
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        words = list(command(started))
        os.execvpe(words[0], words, _environment(started.claim))
    except (CallFailed, Refusal) as error:
        _say(with_advice(error))
    except OSError as error:
        status = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN
        _say(f"{words[0]}: {'command not found' if status == NOT_FOUND else error.strerror}")
    finally:
        os._exit(status)


def device_nodes(claim: ClaimView) -> list[str]:
    nodes = (node for gpu in claim.gpus for node in (gpu.device, *gpu.other_devices) if node)
    return list(dict.fromkeys(nodes))


def variables(claim: ClaimView) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": cuda_visible_devices(claim),
        "GPULEDGER_CLAIM": claim.id,
        "GPULEDGER_TASK": claim.task,
        "GPULEDGER_WORKER": claim.worker or "",
        "GPULEDGER_DEVICES": ",".join(device_nodes(claim)),
        "GPULEDGER_GRANTED": to_text(claim.resources),
    }


def _environment(claim: ClaimView) -> dict[bytes, bytes]:
    # As we were given it: Python adds LC_CTYPE to its own.
    pairs = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    given = {name: value for name, _, value in pairs if name}
    return given | {name.encode(): value.encode() for name, value in variables(claim).items()}


class _Watcher(threading.Thread):
    """The wrapper's side of the talk with the agent."""

    def __init__(self, agent: Endpoint, news: int) -> None:
        super().__init__(daemon=True)
        self._agent = agent
        self._news = news
        self._claim = self._command = ""
        self._heard = threading.Event()
        self._over = threading.Event()
        self._last_warning = ""
        self._warning = threading.Lock()

    def run(self) -> None:
        try:
            with open(self._news, "rb") as pipe, suppress(msgspec.DecodeError):
                self._claim, self._command = msgspec.json.decode(pipe.read())
        finally:
            self._heard.set()
        client = Client(self._agent, protocol.WARNING_REPLY_SECONDS + 10)
        after = None
        while self._claim and not self._over.is_set():
            try:
                warned = client.get(route(protocol.WARNING, self._claim, after=after), Warned)
                after = warned.number
                self._warn(warned.warning)
            except Refused:
                return
            except Unreachable:  # the agent may be restarting
                after = 0
                self._over.wait(0.5)

    def report(self, program: str, status: int) -> None:
        """Return once the GPUs are free, or as soon as it is clear that they will be later."""
        self._heard.wait()
        self._over.set()
        if not self._claim:
            return
        client = Client(self._agent, protocol.EXIT_REPLY_SECONDS + 0.5)
        path, report = route(protocol.EXIT, self._claim), Exit(self._command, program, status)
        try:
            while (exited := client.call("POST", path, Exited, report)).outcome == "emptying":
                if signal.sigpending() & signals.PASSED_ON:
                    break
        except Refused:
            return  # it was released before we could tell
        except Unreachable:
            _say(f"the agent is down; it will see to claim {self._claim} when it is back")
            return
        self._warn(exited.warning)
        if exited.outcome in ("emptying", "stuck"):
            _say(f"claim {self._claim} keeps its GPUs until its last process is gone")
        if exited.outcome == "detached":
            _say(f"claim {self._claim} lasts as long as its container")
        if exited.outcome == "deferred":
            _say(f"the service is down; the agent will see to claim {self._claim} when it is back")

    def _warn(self, warning: str | None) -> None:
        with self._warning:
            if warning and warning != self._last_warning:
                self._last_warning = warning
                _say(warning)


def _say(text: str) -> None:
    if sys.__stderr__:  # if it was closed, descriptor 2 may be anything by now
        with suppress(OSError):
            os.write(2, f"gpuledger: {plain(text)}\n".encode())
