"""Runs Slurm's commands, each with a time limit."""

import asyncio
import os
from asyncio.subprocess import DEVNULL, PIPE
from typing import NamedTuple

from gpuledger.agent.system.text import printable
from gpuledger.concurrency import within


class NoAnswer(Exception):
    """A command failed or timed out. This says nothing about any job."""


class Output(NamedTuple):
    status: int | None
    out: str
    err: str

    @property
    def error_text(self) -> str:
        return one_line(self.err or self.out)[-200:]


async def run(*words: str, seconds: float) -> Output:
    # A user's own defaults for squeue or sacct could hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        process = await asyncio.create_subprocess_exec(
            *words, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=environment
        )
    except OSError as error:
        raise NoAnswer(f"cannot run `{words[0]}`: {error.strerror}") from None
    try:
        out, err = await within(seconds, process.communicate())
    except TimeoutError:
        raise NoAnswer(f"`{words[0]}` does not answer") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return Output(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))


def one_line(text: str) -> str:
    return printable(text).strip()
