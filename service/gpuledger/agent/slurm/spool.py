"""The notes that deploy/slurm-record leaves, as prolog and as epilog. This is a stored format."""

import logging
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from gpuledger.core.fields import Name, Position

logger = logging.getLogger(__name__)


class Note(msgspec.Struct, frozen=True):
    """A file of NAME=VALUE lines. An empty value is no value."""

    context: Literal["prolog_slurmd", "epilog_slurmd"]
    time: Annotated[float, msgspec.Meta(ge=0, lt=2**33)]
    boot: str
    job: Position
    user: Name
    gpus: str = ""
    account: Name | None = None
    exit: Annotated[str, msgspec.Meta(max_length=16)] = ""  # STATUS:SIGNAL

    @property
    def at(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)

    @property
    def task(self) -> str:
        return f"slurm-{self.job}"

    @property
    def exit_status(self) -> int | None:
        status, _, signal = self.exit.partition(":")
        if not (status.isdecimal() and signal.isdecimal()):
            return None
        return (128 + int(signal) if int(signal) else int(status)) % 256

    def claim(self, node: str) -> str:
        """The same if the note is read again. Job ids come round, so the time is a part of it."""
        return sha256(f"{node} {self.job} {self.time}".encode()).hexdigest()[:16]


def notes(directory: Path) -> list[tuple[Path, Note]]:
    """Oldest first."""
    found = []
    for path in directory.glob("*.note"):
        lines = (line.partition("=") for line in path.read_text(errors="replace").splitlines())
        try:
            fields = {name: value for name, _, value in lines if value}
            found.append((path, msgspec.convert(fields, Note, strict=False)))
        except msgspec.ValidationError as error:
            logger.error("setting a damaged note aside", extra={"file": path, "reason": error})
            path.replace(path.with_suffix(".damaged"))
    return sorted(found, key=lambda each: each[1].time)
