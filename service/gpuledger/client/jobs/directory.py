"""One job's directory: its job file, its owner's marks, and a marker for each attempt's worker.

These are stored formats. Marks and markers are JSON lines that are only ever appended, so a crash
can at worst tear the last line, and a torn line is ignored.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuledger.api.job_endings import decisive
from gpuledger.client.jobs import job_file
from gpuledger.client.jobs.job_file import JobFileContent
from gpuledger.core.model.attempt import Ending
from gpuledger.core.model.claim import Rendezvous

T = TypeVar("T")


class Mark(Struct, frozen=True, omit_defaults=True):
    """One word of the owner's. A later mark overrules an earlier one."""

    accepted: bool = False  # the service has stored the job
    cancel_all: bool = False
    cancel: int | None = None
    retry: dict[int, int] = {}  # index -> the attempt that may now start


class Marker(Struct, frozen=True, omit_defaults=True):
    """A worker is about to start the command, or with `ending` has seen it end."""

    claim: str
    gang: str
    node: str
    started_at: datetime
    failures: int = 0  # of earlier attempts, since the owner's last `retry`
    rendezvous: Rendezvous | None = None
    ending: Ending | None = None
    ended_at: datetime | None = None


TORN = Marker("", "", "", datetime.fromtimestamp(0, UTC))  # for a file with no whole line


class Slot(NamedTuple):
    """What a marker is for."""

    member: int
    attempt: int
    worker: int


class OwnersWord(NamedTuple):
    """What the marks say of one member."""

    is_cancelled: bool
    first_attempt: int  # it needs no earlier attempt's word, and has all the retries


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / job_file.NAME
        self._marks = path / "marks"

    def create(self, data: bytes) -> None:
        self.path.mkdir(0o700)
        self.path.chmod(0o700)  # whatever the umask
        _write_new(self._marks, b"")  # now, since NFS hides new files, but not new content
        _write_new(self.file, data)
        _sync(self.path)
        _sync(self.path.parent)

    def read(self) -> tuple[JobFileContent, str]:
        """The content, and its digest."""
        with self.file.open("rb") as file:
            data = file.read(job_file.MAX_BYTES)
        return job_file.decode(data), job_file.digest_of(data)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def refresh(self) -> None:
        """Opening a directory makes an NFS client ask whether it has new files."""
        with suppress(OSError):
            os.close(os.open(self.path, os.O_RDONLY))

    # The owner's marks.

    def add_mark(self, mark: Mark) -> None:
        _append(self._marks, mark)

    def marks(self) -> list[Mark]:
        return _lines(self._marks, Mark)

    def owners_word(self, member: int) -> OwnersWord:
        word = OwnersWord(False, 1)
        for mark in self.marks():
            if member in mark.retry:
                word = OwnersWord(False, mark.retry[member])
            elif mark.cancel_all or mark.cancel == member:
                word = word._replace(is_cancelled=True)
        return word

    # The runners' markers.

    def make_marker(self, slot: Slot, marker: Marker) -> bool:
        """False if it exists. Of all who try, on any node, one succeeds."""
        try:
            _write_new(self._marker_path(slot), msgspec.json.encode(marker) + b"\n")
        except FileExistsError:
            return False
        _sync(self.path)
        return True

    def add_result(self, slot: Slot, marker: Marker, ending: Ending) -> None:
        _append(self._marker_path(slot), replace(marker, ending=ending, ended_at=datetime.now(UTC)))

    def marker(self, slot: Slot) -> Marker | None:
        try:
            return (_lines(self._marker_path(slot), Marker) or [TORN])[-1]
        except FileNotFoundError:
            return None

    def slots(self) -> list[Slot]:
        """All that have a marker, in order."""
        names = (re.fullmatch(r"attempt\.(\d+)\.(\d+)\.(\d+)", n) for n in os.listdir(self.path))
        return sorted(Slot(*map(int, found.groups())) for found in names if found)

    def result(self, member: int, attempt: int, nodes: int) -> Ending:
        """How an attempt that has a marker ended, by all its workers' markers."""
        return decisive(sorted(self._endings(member, attempt, nodes), key=_is_cancelled))

    # A gang starts only once every worker has found that it can.

    def say_ready(self, gang: str, worker: int) -> None:
        with suppress(FileExistsError):
            _write_new(self._ready_path(gang, worker), b"")

    def is_ready(self, gang: str, worker: int) -> bool:
        return self._ready_path(gang, worker).exists()

    def _endings(self, member: int, attempt: int, nodes: int) -> Iterator[Ending]:
        markers = [self.marker(Slot(member, attempt, worker)) for worker in range(nodes)]
        if None in markers:
            yield Ending("interrupted")
        for marker in sorted(filter(None, markers), key=lambda m: m.ended_at or m.started_at):
            yield marker.ending or Ending("outcome_unknown", marker.node or None)

    def _marker_path(self, slot: Slot) -> Path:
        return self.path / "attempt.{}.{}.{}".format(*slot)

    def _ready_path(self, gang: str, worker: int) -> Path:
        return self.path / f"ready.{gang}.{worker}"


def _is_cancelled(ending: Ending) -> bool:
    """These sort last, whatever the nodes' clocks say: another worker's failure came first."""
    return ending.code == "cancelled"


def _write_new(path: Path, data: bytes) -> None:
    """A full disk leaves no file, since even an empty marker says that its attempt has started."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o600)
            if data:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
    except OSError:
        path.unlink()
        raise


def _append(path: Path, line: Struct) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(b"\n" + msgspec.json.encode(line))  # the newline ends a torn line
        file.flush()
        os.fsync(file.fileno())


def _lines(path: Path, type_: type[T]) -> list[T]:
    found = []
    for line in filter(None, path.read_bytes().split(b"\n")):
        with suppress(msgspec.DecodeError, UnicodeError):
            found.append(msgspec.json.decode(line, type=type_))
    return found


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
