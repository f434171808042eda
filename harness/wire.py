"""A TCP relay on loopback that can be cut, as a network can."""

import asyncio
import threading
from contextlib import suppress


class Wire:
    def __init__(self, port):
        self._target = port
        self._loop = asyncio.new_event_loop()
        self._whole = asyncio.Event()
        self._whole.set()
        self._doomed = None
        self.dropped = threading.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._call(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._call(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        """Nothing passes, and neither end is told. What was sent arrives once it is mended."""
        self._loop.call_soon_threadsafe(self._whole.clear)

    def mend(self):
        self._doomed = None
        self._loop.call_soon_threadsafe(self._whole.set)

    def drop_after(self, marker):
        """Deliver the next message that holds these bytes, and hang up before its answer."""
        self.dropped.clear()
        self._doomed = marker

    async def _relay(self, near_reader, near):
        far = None
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._pass(near_reader, far, near), self._pass(far_reader, near))
        for end in filter(None, (near, far)):
            end.close()

    async def _pass(self, source, sink, sender=None):
        with suppress(OSError):
            while data := await source.read(2**16):
                await self._whole.wait()
                sink.write(data)
                if sender and self._doomed and self._doomed in data:
                    self._doomed = None
                    sender.transport.abort()
                    self.dropped.set()
                await sink.drain()
        await self._whole.wait()
        sink.close()

    def _call(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()
