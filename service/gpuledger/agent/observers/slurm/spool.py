"""The notes that deploy/slurm-record leaves, as prolog and as epilog. This is a stored format."""

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from gpuledger.agent.observers.job_claims import claim_id
from gpuledger.core.model.fields import Name, Number, Position

LAST_SIGNAL = 64  # Slurm makes up higher ones, such as 125 for "out of memory"

logger = logging.getLogger(__name__)


class Note(msgspec.Struct, frozen=True):
    """A file of NAME=VALUE lines. An empty value counts as absent."""

    context: Literal["prolog_slurmd", "epilog_slurmd"]
    time: Annotated[float, msgspec.Meta(ge=0, lt=2**33)]
    boot: str
    job: Position
    user: Name
    gpus: str = ""
    account: Name | None = None
    exit: Annotated[str, msgspec.Meta(max_length=16)] = ""  # STATUS:SIGNAL
    # An older script leaves these out.
    node: Name | None = None
    restarts: Number | None = None
    mps: Number | None = None  # per cent of the job's GPU

    @property
    def at(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)

    @property
    def task(self) -> str:
        return task_name(self.job)

    @property
    def exit_status(self) -> int | None:
        """A 0 proves nothing: Slurm also gives it for a job that it is about to kill."""
        return exit_status(self.exit)

    @property
    def indexes(self) -> list[int]:
        return [int(i) for i in self.gpus.split(",") if i.isdecimal() and len(i) < 5]

    @property
    def is_prolog(self) -> bool:
        return self.context == "prolog_slurmd"

    def claim(self, node: str) -> str:
        """A claim id that is the same at each reading. It covers the time, as job ids recur."""
        return claim_id(node, self.job, self.time)


def task_name(job: int) -> str:
    return f"slurm-{job}"


def exit_status(code: str) -> int | None:
    """Converts Slurm's STATUS:SIGNAL to the status that a shell would give."""
    status, _, signal = code.partition(":")
    if not (status.isdecimal() and signal.isdecimal()) or int(signal) > LAST_SIGNAL:
        return None
    return (128 + int(signal) if int(signal) else int(status)) % 256


def notes(directory: Path) -> list[tuple[Path, Note]]:
    """The spool's notes, oldest first. A damaged note is set aside."""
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
