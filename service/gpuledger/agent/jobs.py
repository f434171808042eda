"""Running jobs side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first_to_end(*jobs: Coroutine[Any, Any, object]) -> None:
    """Until one of them returns or raises. The others are cancelled, and its error is raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
