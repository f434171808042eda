"""Which outside scheduler a view of a node or a claim names."""

from typing import Protocol


class _View(Protocol):
    @property
    def run_by(self) -> str | None: ...
    @property
    def scheduler(self) -> str | None: ...


def outside_scheduler(view: _View) -> str | None:
    """An older service or agent sends no `run_by`. Its `scheduler` can name only Slurm."""
    return view.run_by or view.scheduler
