import asyncio
import sys
import weakref

from gpuledger.server import collector
from tests.support.api import eventually


async def test_garbage_in_cycles_is_collected_once_there_is_much_of_it(monkeypatch):
    class Ring:
        pass

    monkeypatch.setattr(collector, "LOOK_SECONDS", 0.01)
    collecting = asyncio.create_task(collector.keep_collecting())
    await asyncio.sleep(0)
    ring = Ring()
    ring.itself, ring.ballast = ring, [object() for _ in range(sys.getallocatedblocks())]
    gone = weakref.ref(ring)
    del ring
    await eventually(lambda: asyncio.sleep(0, gone() is None))
    collecting.cancel()
