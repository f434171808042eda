"""Prints the agent's warnings while a command runs, and then reports the command's exit."""

import os
import threading
import time

from gpuledger.api import agent_paths
from gpuledger.cli.run import signals
from gpuledger.cli.run.agent_calls import Failed, NoAnswer, call
from gpuledger.cli.run.lean import loads, signal, suppress
from gpuledger.cli.run.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SETTLE_SECONDS = 0.1  # the kernel counts the last of a process's CPU time after its exit

_EXIT_REMARKS = {
    "emptying": "claim {} keeps its GPUs until its last process is gone",
    "stuck": "claim {} keeps its GPUs until its last process is gone",
    "detached": "claim {} lasts as long as its container",
    "deferred": "the service is down; the agent will settle claim {} when it is back",
}


def exit_of(code: int) -> tuple[int, int | None]:
    """The exit status and the fatal signal, from an exit code that is negative for a signal."""
    return (code, None) if code >= 0 else (128 - code, -code)


class Watcher(threading.Thread):
    def __init__(self, agent: str, from_child: int, delay: float = 0) -> None:
        """It asks for warnings only once the command has run for `delay` seconds."""
        super().__init__(daemon=True)
        self._agent = agent
        self._from_child = from_child
        self._delay = delay
        self._claim = self._command = ""
        self._exit_note: Any = None
        self._agent_takes_signal = False
        self.stopped_for: str | None = None  # the ledger's reason, if the agent ended the command
        self._noted_cpu: int | None = None
        self._child_reported = threading.Event()
        self._exited = threading.Event()
        self._last_warning = ""
        self._warning_lock = threading.Lock()

    def run(self) -> None:
        after = ""
        try:
            with open(self._from_child, "rb") as pipe:
                if started := pipe.read():
                    self._claim, self._command, after, *features = loads(started)
                    self._exit_note, self._agent_takes_signal = features
        finally:
            self._child_reported.set()
        self._exited.wait(self._delay)
        while self._claim and not self._exited.is_set():
            path = f"{agent_paths.WARNING.format(self._claim)}?after={after}"
            try:
                warned = call(self._agent, path, None, agent_paths.WARNING_REPLY_SECONDS + 10)
                after = warned["number"]
                self.stopped_for = self.stopped_for or warned.get("stopped_for")
                self._warn(warned["warning"])
                if warned["is_last"]:
                    return
            except NoAnswer:  # the agent may be restarting
                after = "0"
                self._exited.wait(0.5)
            except Failed:
                return

    def has_joined(self) -> bool:
        """Whether the child got into the claim, and so went on to the command."""
        self._child_reported.wait()
        return bool(self._claim)

    def report_exit(self, program: str, code: int) -> None:
        """Tell the agent. Return once the GPUs are free, or clearly will not be until later."""
        self._child_reported.wait()
        self._exited.set()
        if not self._claim:
            return
        path, seconds = agent_paths.EXIT.format(self._claim), agent_paths.EXIT_REPLY_SECONDS + 0.5
        status, killed_by = exit_of(code)
        report = {"command": self._command, "program": program, "exit_status": status}
        if killed_by and self._agent_takes_signal:
            report["signal"] = killed_by
        self._write_exit_note(code)
        try:
            while (exited := call(self._agent, path, report, seconds))["outcome"] == "emptying":
                if signal.sigpending() & signals.FORWARDED:
                    break
        except NoAnswer:
            time.sleep(SETTLE_SECONDS)
            self._write_exit_note(code)
            say(
                f"the agent is down; it will settle claim {self._claim} when it is back. "
                "Whatever the command left running ends with the claim"
            )
            return
        except Failed:  # the claim was released before this report
            with suppress(Failed):
                if note := call(self._agent, f"/v1/claims/{self._claim}", None, seconds)["note"]:
                    say(f"claim {self._claim}: {note}")
            return
        self.stopped_for = self.stopped_for or exited.get("stopped_for")
        self._warn(exited["warning"])
        self._warn(exited.get("left_behind"))
        if remark := _EXIT_REMARKS.get(exited["outcome"]):
            say(remark.format(self._claim))

    def _write_exit_note(self, code: int) -> None:
        """Record the exit on disk, for an agent that is down or frozen. See its exit_notes.py."""
        if not self._exit_note:
            return
        (status, killed_by), cpu = exit_of(code), 0
        if self._exit_note["cpu_stat"]:
            with suppress(OSError), open(self._exit_note["cpu_stat"]) as counts:
                cpu = int(counts.read().partition("usage_usec")[2].split()[0])
        if cpu != self._noted_cpu:  # if nothing ran since, the earlier note has the truer time
            self._noted_cpu = cpu
            with suppress(OSError):
                os.utime(self._exit_note["path"], ns=(status * 10**9 + (killed_by or 0), cpu))

    def _warn(self, warning: str | None) -> None:
        with self._warning_lock:
            if warning and warning != self._last_warning:
                self._last_warning = warning
                say(warning)
