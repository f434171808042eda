"""Which of our GPUs Slurm means by each of its indexes.

They are places in its gres.conf, which need be neither minor numbers nor NVML's indexes.
"""

import asyncio
import re
from collections.abc import Sequence

from gpuledger.agent.discovery import devices
from gpuledger.agent.errors import DiscoveryFailed
from gpuledger.core.requests import GpuReport
from gpuledger.jobs import within

ASK_SECONDS = 30

_LINE = re.compile(r"Gres Name=gpu .*?Count=(\d+) .*?File=(\S+)")
_SPAN = "[0-9]{1,4}(?:-[0-9]{1,4})?"
_NAME = re.compile(rf"([^,\[]+)(?:\[({_SPAN}(?:,{_SPAN})*)\])?")


async def device_files() -> list[list[str]]:
    """For each index, as the node's own slurmd lists them."""
    try:
        slurmd = await asyncio.create_subprocess_exec(
            "slurmd", "-G", stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
        )
    except OSError as error:
        raise DiscoveryFailed(f"cannot run `slurmd -G`: {error.strerror}") from None
    try:
        output, _ = await within(ASK_SECONDS, slurmd.communicate())
    except TimeoutError:
        raise DiscoveryFailed("`slurmd -G` does not answer") from None
    finally:
        if slurmd.returncode is None:
            slurmd.kill()
            await slurmd.wait()
    text = output.decode(errors="replace")
    if not (found := parse(text)):
        raise DiscoveryFailed(f"`slurmd -G` lists no GPU with a File: {text[-200:].strip()}")
    return found


def parse(listing: str) -> list[list[str]]:
    found = []
    for count, names in _LINE.findall(listing):
        files = [
            stem + number for stem, numbers in _NAME.findall(names) for number in _expand(numbers)
        ]
        found += [files] if count == "1" else [[file] for file in files]  # a MIG slice has three
    return found


def uuid_of(files: Sequence[str], gpus: Sequence[GpuReport]) -> str | None:
    numbers = devices.numbers(files)
    having = [gpu for gpu in gpus if numbers and numbers <= devices.numbers_of(gpu)]
    return min(having, key=lambda gpu: bool(gpu.parent)).uuid if having else None


def _expand(numbers: str) -> list[str]:
    """Of "0-2,5". No numbers at all is the one name as it stands."""
    expanded = []
    for first, _, last in (part.partition("-") for part in numbers.split(",")):
        span = range(int(first), int(last) + 1) if first and last else None
        expanded += [str(n).zfill(len(first)) for n in span] if span else [first]
    return expanded
