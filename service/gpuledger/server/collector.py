"""When the service collects garbage.

Left alone, Python keeps walking the long polls in flight, which under 5,000 agents stops it for up
to half a second, and finds nothing: they end by reference counts. So it collects only once the
number of objects has grown, which is what garbage in cycles would do.
"""

import asyncio
import gc
import sys

LOOK_SECONDS = 1
GROWTH = 1.3


async def keep_collecting() -> None:
    gc.disable()
    in_use = sys.getallocatedblocks()
    try:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if (now := sys.getallocatedblocks()) > GROWTH * in_use:
                gc.collect()
                in_use = sys.getallocatedblocks()
            in_use = min(in_use, now)
    finally:
        gc.enable()
