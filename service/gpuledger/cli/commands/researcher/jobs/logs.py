"""`gpuledger logs`. It reads the owner's files: no output passes through the service."""

import os
import stat
import sys
import time
from contextlib import suppress

import click

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.job_wording import show_job
from gpuledger.api.views.jobs import JobView
from gpuledger.cli.commands.researcher.jobs.control import job_flows, job_name
from gpuledger.cli.output.printing import say_stderr
from gpuledger.client import connect
from gpuledger.client.blocking import Client
from gpuledger.client.errors import CallFailed
from gpuledger.client.jobs.directory import Slot
from gpuledger.client.jobs.flows import own_directory

READ_SECONDS = 0.2  # between reads of a file that is followed
ASK_SECONDS = 1  # between asking whether the job is over
PIECE_BYTES = 2**16


@click.command()
@job_name
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job is over.")
def logs(name: str, follow: bool) -> None:
    """Print a job's output.

    Where there are several files, as for several nodes, each one's name goes to standard error.

    \b
    gpuledger logs --follow train
    gpuledger logs sweep.7
    """
    client = connect.client()
    job = client.run(job_flows.find(name))
    output, ended = _Output(job), None
    while follow and not (ended := _if_over(client, job)):
        output.find_files()
        for _ in range(round(ASK_SECONDS / READ_SECONDS)):
            output.print_news()
            time.sleep(READ_SECONDS)
    output.find_files()
    output.print_news()
    if follow or not output.printed:
        say_stderr(show_job(ended or job))


def _if_over(client: Client, job: JobView) -> JobView | None:
    """An outage does not stop the output, which needs no service."""
    with suppress(TimeoutError, CallFailed):
        return client.run(job_flows.wait(job, 0.001))
    return None


class _Output:
    """The files of a job's attempts and workers, and how many bytes of each are printed."""

    def __init__(self, job: JobView) -> None:
        self._job, self._directory = job, own_directory(job)
        try:
            self._content, _ = self._directory.read()
        except ValueError:
            raise Invalid(f"{job.path} has been changed", "job_file_changed") from None
        self.printed: dict[str, int] = {}
        self._slots: set[Slot] = set()
        self._last: str | None = None

    def find_files(self) -> None:
        index = self._job.member.index if self._job.member else None
        for slot in self._directory.slots():
            is_wanted = slot not in self._slots and index in (None, slot.member)
            if is_wanted and (marker := self._directory.marker(slot)) and marker.node:
                self._slots.add(slot)
                self.printed.setdefault(self._content.output_path(*slot, marker.node), 0)

    def print_news(self) -> None:
        for path in self.printed:
            try:
                self._print_rest_of(path)
            except FileNotFoundError:
                if self.printed[path] == 0:
                    self.printed[path] = -1  # said once
                    say_stderr(f"{path} is not here: it is removed, or on the job's node alone")
        sys.stdout.buffer.flush()

    def _print_rest_of(self, path: str) -> None:
        # Opened anew each time, since that is when NFS shows what another node has written.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                return
            file.seek(self.printed[path] if 0 < self.printed[path] <= found.st_size else 0)
            while piece := file.read(PIECE_BYTES):
                if path != self._last and (len(self.printed) > 1 or not self._job.member):
                    say_stderr(f"==> {path} <==")
                self._last, self.printed[path] = path, file.tell()
                sys.stdout.buffer.write(piece)
