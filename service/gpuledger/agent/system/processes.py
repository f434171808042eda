"""Processes, identified by PID and start time so that a reused PID is never taken for one."""

import asyncio
import os
import pwd
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import CLOCK_BOOTTIME, clock_gettime, monotonic

from msgspec import Struct

from gpuledger.agent.system import kernel_files, pidfds
from gpuledger.agent.system.text import printable

_GONE = (FileNotFoundError, ProcessLookupError)
# Indexes of the fields of /proc/PID/stat, counted from after the program's name.
_STATE, _PARENT, _FLAGS, _USER_TIME, _THREADS, _START_TIME, _RESIDENT = 0, 1, 6, 11, 17, 19, 21
_EXITING = 4

LOGIN_SECONDS = 0.2
_last_login = -1, "", 0.0  # a uid, its name, and until when that is believed


class Process(Struct, frozen=True):
    pid: int
    started: int  # clock ticks after boot

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        stat = _stat(pid)
        return cls(pid, int(stat[_START_TIME])) if stat else None

    @property
    def name(self) -> str:
        return f"{self.pid}-{self.started}"

    def is_alive(self) -> bool:
        stat = _stat(self.pid)
        if not stat or int(stat[_START_TIME]) != self.started:
            return False
        # A process whose main thread has ended shows as a zombie while its others run on.
        return stat[_STATE] not in (b"Z", b"X") or int(stat[_THREADS]) > 1

    def is_exiting(self) -> bool:
        stat = _stat(self.pid)
        return not stat or bool(int(stat[_FLAGS]) & _EXITING)

    def program(self) -> str | None:
        """The program's name, made printable since a process can set any bytes. None if gone."""
        with suppress(*_GONE):
            raw = kernel_files.read(f"/proc/{self.pid}/comm").removesuffix(b"\n")
            return printable(raw.decode(errors="replace"), "?")
        return None

    def uid(self) -> int | None:
        """The effective uid, or None if the process is gone."""
        with suppress(*_GONE):
            status = kernel_files.read(f"/proc/{self.pid}/status")
            if Process.find(self.pid) == self:
                return int(status.partition(b"\nUid:")[2].split()[1])
        return None

    def runs_as(self, uid: int) -> bool:
        return self.uid() == uid and self.is_alive()

    def lineage(self) -> Iterator["Process"]:
        """This process, its parent, and so on up."""
        pid = self.pid
        while stat := _stat(pid):
            yield Process(pid, int(stat[_START_TIME]))
            pid = int(stat[_PARENT])

    def family(self) -> list["Process"]:
        """This process and its descendants."""
        found = [self] if self.is_alive() else []
        for member in found:  # the list grows during the loop
            with suppress(*_GONE):
                for listing in Path(f"/proc/{member.pid}/task").glob("*/children"):
                    found += filter(None, map(Process.find, map(int, listing.read_text().split())))
        return found

    def send(self, number: signal.Signals) -> None:
        with suppress(PermissionError, ProcessLookupError):
            if (pidfd := self._open()) is not None:
                try:
                    pidfds.send(pidfd, number)
                finally:
                    os.close(pidfd)

    async def ended(self) -> None:
        if (pidfd := self._open()) is None:
            return
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(pidfd, done.set)
        try:
            await done.wait()
        finally:
            loop.remove_reader(pidfd)
            os.close(pidfd)

    def _open(self) -> int | None:
        if not self.is_alive():
            return None
        try:
            pidfd = pidfds.open_(self.pid)
        except ProcessLookupError:
            return None
        if self.is_alive():  # so the PID was not reused before the open
            return pidfd
        os.close(pidfd)
        return None


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


def every() -> Iterator[Process]:
    return filter(None, (Process.find(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def terminate(processes: Collection[Process]) -> None:
    for number in (signal.SIGTERM, signal.SIGCONT):  # a stopped process would miss its grace
        for process in processes:
            process.send(number)


def usage(pids: Iterable[int]) -> tuple[float, float, int]:
    """Seconds of user and of system time, including ended children's, and resident bytes."""
    user = system = pages = 0
    for stat in filter(None, map(_stat, pids)):
        own_user, own_system, their_user, their_system = map(int, stat[_USER_TIME : _USER_TIME + 4])
        user, system = user + own_user + their_user, system + own_system + their_system
        pages += int(stat[_RESIDENT])
    ticks = os.sysconf("SC_CLK_TCK")
    return user / ticks, system / ticks, pages * os.sysconf("SC_PAGE_SIZE")


async def login_of(uid: int) -> str:
    """The last answer is reused for a moment, since one `run` makes several calls in a row."""
    global _last_login
    known_uid, name, until = _last_login
    if uid != known_uid or monotonic() > until:
        try:
            name = (await asyncio.to_thread(pwd.getpwuid, uid)).pw_name  # may block on LDAP
        except KeyError:
            return f"uid-{uid}"
        _last_login = uid, name, monotonic() + LOGIN_SECONDS
    return name


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def uptime() -> float:
    """Seconds since boot. A step of the wall clock or a restart of the agent does not move it."""
    return clock_gettime(CLOCK_BOOTTIME)


def boot_time() -> datetime:
    return datetime.now(UTC) - timedelta(seconds=uptime())


def _stat(pid: int) -> list[bytes]:
    try:
        return kernel_files.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except _GONE:
        return []
