"""Starts one worker of one attempt, at most once, and writes down how it ended."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from math import inf
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuledger.api.codes import JobCode
from gpuledger.api.job_endings import code_of_stop
from gpuledger.api.runner_messages import Launch
from gpuledger.cli.run import wrapper
from gpuledger.cli.run.watcher import Watcher, exit_of
from gpuledger.client import gang_environment
from gpuledger.client.jobs import submission
from gpuledger.client.jobs.directory import JobDirectory, Marker, Slot
from gpuledger.core.model.attempt import Ending
from gpuledger.runner import permission
from gpuledger.runner.errors import CannotRun
from gpuledger.runner.waiting import RESULT_SECONDS, until

# Left to their defaults, these would lose the result of a command that a shutdown ends too.
OUTLIVED = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


class Worker:
    """It runs as the job's owner, and is the only part of gpuledger that touches their paths."""

    def __init__(self, launch: Launch, agent: socket.socket) -> None:
        self._launch, self._agent = launch, agent
        self._content = permission.read_job_file(launch, agent)
        self._directory = JobDirectory(Path(launch.file.path).parent)
        self._slot = Slot(launch.attempt.index or 0, launch.attempt.number, launch.worker)

    def run(self) -> None:
        """Raises CannotRun, or Withdrawn, only if this runner has not started the command."""
        launch = self._launch
        marker = Marker(launch.claim, launch.gang, launch.node, datetime.now(UTC))
        try:
            marker = self._follow(marker) if launch.worker else self._lead(marker)
            if not self._directory.make_marker(self._slot, marker):
                raise self._earlier_result()
        except OSError as error:
            raise CannotRun("markers_not_writable", error) from None
        self._run_command(marker)

    def _lead(self, marker: Marker) -> Marker:
        """The first worker decides whether the attempt may start, and where its gang meets."""
        launch, directory = self._launch, self._directory
        if directory.marker(self._slot):
            raise self._earlier_result()
        failures = permission.failures_before(directory, self._content, self._slot, self._agent)
        self._prepare()
        rendezvous = None
        if launch.nodes > 1:
            for worker in range(1, launch.nodes):
                self._wait_for(partial(directory.is_ready, launch.gang, worker))
            rendezvous = gang_environment.choose_rendezvous(launch.address)
        return replace(marker, failures=failures, rendezvous=rendezvous)

    def _follow(self, marker: Marker) -> Marker:
        """Another worker starts only if the first has started this very gang."""
        directory, first_slot = self._directory, self._slot._replace(worker=0)

        def first_marker() -> Marker | None:
            found = directory.marker(first_slot)
            return found if found and found.gang == marker.gang else None

        if not directory.marker(first_slot) or first_marker():
            self._prepare()
            directory.say_ready(marker.gang, self._slot.worker)
        self._wait_for(first_marker)
        return replace(marker, rendezvous=(first_marker() or marker).rendezvous)

    def _wait_for(self, condition: Callable[[], object]) -> None:
        """For as long as the claim is reserved, which the ledger limits."""

        def is_met() -> object:
            self._directory.refresh()
            return condition()

        until(self._agent, is_met, inf)

    def _earlier_result(self) -> CannotRun:
        def result() -> Ending:
            return self._directory.result(self._slot.member, self._slot.attempt, self._launch.nodes)

        if self._slot.attempt < self._directory.owners_word(self._slot.member).first_attempt:
            return CannotRun("interrupted")  # its owner has asked for a later attempt since
        until(self._agent, lambda: result().code != "outcome_unknown", RESULT_SECONDS)
        return CannotRun.has_run(result())

    def _prepare(self) -> None:
        """Take on the owner's directory, umask and output."""
        content, launch = self._content, self._launch
        try:
            os.chdir(content.directory)
        except OSError as error:
            is_gone = launch.file.node == launch.node
            code: JobCode = "directory_missing" if is_gone else "directory_not_visible"
            raise CannotRun(code, error.strerror) from None
        if not submission.find_command(content):
            raise CannotRun("command_not_found")

        os.umask(content.umask)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
        try:
            output = os.open(content.output_path(*self._slot, launch.node), flags, 0o666)
        except OSError as error:
            raise CannotRun("output_not_writable", error.strerror) from None
        os.set_blocking(output, True)  # it was only so that a FIFO cannot hang the open
        for stream in (1, 2):
            os.dup2(output, stream)
        os.close(output)

    def _run_command(self, marker: Marker) -> None:
        """As `run --claim` does: a child joins the claim and becomes the command."""
        launch, command = self._launch, self._content.command
        program = wrapper.program_of(command)
        request = replace(self._content.request, digest=launch.file.digest)
        start = {"program": program, "claim": launch.claim, "job": msgspec.to_builtins(request)}
        start["visible_devices"] = self._content.visible_devices
        environment = self._environment(marker)

        signal.pthread_sigmask(signal.SIG_BLOCK, OUTLIVED)
        try:
            from_child, to_parent = os.pipe()
            child = os.fork()
        except OSError as error:  # such as the owner's limit on processes
            self._record(marker, Ending("interrupted", launch.node))
            raise CannotRun("runner_failed", error) from None
        if child == 0:
            os.setsid()  # so that the command's `kill 0` spares this process
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            wrapper.exec_in_claim(launch.socket, start, lambda _: command, to_parent, environment)
        os.close(to_parent)
        watcher = Watcher(launch.socket, from_child)
        watcher.start()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        if not watcher.has_joined():
            self._record(marker, Ending("interrupted", launch.node))
            return
        status, killed_by = exit_of(code)

        def ending() -> Ending:
            how = code_of_stop(watcher.stopped_for) if watcher.stopped_for else "exited"
            return Ending(how, launch.node, status, killed_by)

        # The result comes first, since the report lets the next attempt start, and read it.
        self._record(marker, first := ending())
        watcher.report_exit(program, code)
        if ending() != first:
            self._record(marker, ending())

    def _record(self, marker: Marker, ending: Ending) -> None:
        with suppress(OSError):  # on a full disk, the ledger still gets the exit status
            self._directory.add_result(self._slot, marker, ending)

    def _environment(self, marker: Marker) -> dict[bytes, bytes]:
        launch, index = self._launch, self._launch.attempt.index
        variables = self._content.environment | {
            submission.ATTEMPT_VARIABLE: str(launch.attempt.number),
            "GPULEDGER_SOCKET": launch.socket,
            "PWD": self._content.directory,
        }
        if index is not None:
            variables[submission.INDEX_VARIABLE] = str(index)
        if marker.rendezvous:
            size = launch.worker, launch.nodes, launch.gpus
            variables |= gang_environment.variables(marker.rendezvous, *size)
        return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
