"""Follows one claim's Podman containers, whatever becomes of the command that started them."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from time import monotonic

from msgspec.structs import replace

from gpuledger.agent.cgroups.cgroup import claim_of_process
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.task_record import PodmanRecord, TaskRecord
from gpuledger.agent.system import processes
from gpuledger.agent.system.polling import until
from gpuledger.agent.system.processes import Process
from gpuledger.agent.workloads.podman import conmon
from gpuledger.agent.workloads.podman.conmon import Conmon
from gpuledger.agent.workloads.podman.history import History
from gpuledger.agent.workloads.workload import RunningWorkload

TICK_SECONDS = 0.25
SEARCH_SECONDS = 5  # between searches of all processes, while no event calls for one
RESTART_SECONDS = 2  # `podman restart` leaves a container with no process for a moment
CLEANUP_SECONDS = 10  # for Podman to note a container's end, and remove it if it was asked to


class RunningContainers(RunningWorkload):
    def __init__(
        self, record: TaskRecord, podman: PodmanRecord, hardware: Hardware, save: Callable[[], None]
    ) -> None:
        self.cgroup = podman.parent.cgroup
        self._record = record
        self._podman = podman
        self._parent = podman.parent
        self._hardware = hardware
        # For Podman's own processes, and rootless containers. It is a child of the parent because
        # on v2, a cgroup with processes cannot give controllers to rootful containers.
        self._leaf = replace(self.cgroup, enforcement="none").child("podman", ("cpus", "mem"))
        self._history = History(record, podman, save)
        self._conmons: list[Conmon] = []
        # No `podman run` is left. An agent that has just started may be amid a `podman restart`.
        self._was_found_detached = not any(map(Process.is_alive, podman.clients))
        self._search_due = 0.0  # on the monotonic clock

    def main_processes(self) -> list[Process]:
        """Empty where there is a cgroup, since `_search` itself moves strays back in."""
        return [] if self.cgroup.directories else [each.process for each in self._conmons]

    def left_behind(self) -> list[str]:
        if any(map(Process.is_alive, self._podman.clients)):
            return []
        running = (each for each in self._conmons if each.main_processes())
        return [f"container {each.container[:12]}" for each in running]

    async def terminate(self, grace: float) -> None:
        """Signals only the containers, since Podman and conmon would each pass a signal on."""
        self.forbid_starts()
        self._search()
        processes.terminate(self._containers() or self._podman.clients)
        if not await until(lambda: not self._containers(), grace):
            for process in self._containers():
                process.send(signal.SIGKILL)
        helpers = [*self._podman.clients, *(each.process for each in self._conmons)]
        await until(lambda: not any(map(Process.is_alive, helpers)), CLEANUP_SECONDS)
        await self._finish()
        self.cgroup.kill()  # such as a network's helper, which would otherwise outwait the grace

    def engine_processes(self) -> set[Process]:
        mains = (main for each in self._our_conmons() for main in each.main_processes())
        contained = {member for main in mains for member in main.family()}
        return {*self._podman.clients, *self.members()} - contained

    async def prepare(self) -> None:
        self.cgroup.create(self._hardware.rules(self._record.devices))
        self._move_in(self._podman.clients[-1], self._podman.uid)
        self._parent.allow_starts()
        self._history.pipe.make(self._podman.uid)

    async def watch(self, report: Callable[[], Awaitable[None]]) -> None:
        while True:
            if self._history.read() or monotonic() >= self._search_due:
                self._search()
                await report()
            await asyncio.sleep(TICK_SECONDS)

    async def is_detached(self) -> bool:
        """A conmon with no container is cleaning up, which may end in a restart."""
        if not self.cgroup.directories:  # then only an event says which conmon is the claim's
            await self._history.wait_for_names()
        deadline = monotonic() + CLEANUP_SECONDS
        while self._any_alive():
            if self._containers() or monotonic() > deadline:
                return True
            await asyncio.sleep(TICK_SECONDS / 5)
        return False

    async def ended(self) -> None:
        """Returns once no container is alive, and none can start again."""
        may_restart = await self.is_detached() or self._was_found_detached
        while True:
            while may_restart and await self._is_alive_soon():
                for each in self._conmons:
                    await each.process.ended()
            self.forbid_starts()
            if not self._any_alive():  # a start may have been under way just then
                return await self._finish()
            self._parent.allow_starts()
            may_restart = True

    def end_times(self) -> tuple[list[datetime], bool]:
        ends = [self._history.ends.get(each) for each in self._podman.containers]
        return [*filter(None, ends)], bool(ends) and all(ends)

    def forbid_starts(self) -> None:
        self._parent.forbid_starts()
        self._parent.thaw()

    async def why_not_over(self) -> str | None:
        if not self._any_alive():
            return None
        for each in self._conmons:
            for process in each.process.family():
                process.send(signal.SIGKILL)
        return "a Podman container has yet to end"

    async def remove(self) -> None:
        self._history.pipe.remove(self._podman.uid)
        await self._parent.remove()

    async def _finish(self) -> None:
        await self._history.finish()
        self.exit_status = self._podman.exit_status

    def _containers(self) -> list[Process]:
        return [main for each in self._conmons for main in each.main_processes()]

    async def _is_alive_soon(self) -> bool:
        deadline = monotonic() + RESTART_SECONDS
        while not self._any_alive():
            if monotonic() > deadline:
                return False
            await asyncio.sleep(TICK_SECONDS)
        return True

    def _any_alive(self) -> bool:
        """Searches twice, since one search can miss both conmons of a restart."""
        self._history.read()
        return self._search() or self._search()

    def _search(self) -> bool:
        """Finds the claim's conmons, and says whether a container has one."""
        ours = self._our_conmons()
        self._search_due = monotonic() + SEARCH_SECONDS
        for each in ours:
            self._bring_in(each)
        self._conmons = [each for each in ours if not each.is_exec]
        return bool(self._conmons)

    def _our_conmons(self) -> list[Conmon]:
        inside, clients = self.cgroup.pids(), set(self._podman.clients)
        found = conmon.of_user(self._podman.uid)
        for each in found:
            if each.process.pid in inside or clients.intersection(each.process.lineage()):
                self._history.add(each.container)
        return [each for each in found if each.container in self._podman.containers]

    def _bring_in(self, found: Conmon) -> None:
        """A rootless `podman exec` or `podman restart` begins in its caller's cgroup."""
        outside = [member for member in found.process.family() if not claim_of_process(member)]
        if not (outside and self.cgroup.directories):
            return
        self._search_due = 0  # one of them may fork as it is moved
        if found.is_set_up():  # a runtime fails if it is moved while it sets up cgroups
            for member in outside:
                if (uid := member.uid()) is not None:
                    with suppress(ProcessLookupError):
                        self._move_in(member, uid)

    def _move_in(self, process: Process, uid: int) -> None:
        if self.cgroup.exists():  # one that we made here would have no rules
            self._leaf.create(self._hardware.rules())
            self._leaf.admit(process, uid)
