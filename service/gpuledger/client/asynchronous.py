"""A client on aiohttp, which keeps its connections open."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

import aiohttp
from yarl import URL

from gpuledger.client.endpoint import Endpoint, decode, encode

T = TypeVar("T")


class AsyncClient:
    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str] | None = None) -> None:
        self.endpoint = endpoint
        # No limit on connections: long polls must never keep a release waiting.
        connector = (
            aiohttp.UnixConnector(endpoint.socket, limit=0)
            if endpoint.socket
            else aiohttp.TCPConnector(limit=0, ssl=endpoint.tls() or True)
        )
        self._session = aiohttp.ClientSession(
            connector=connector, headers={**endpoint.headers, **(headers or {})}
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self,
        method: str,
        path: str,
        reply: type[T],
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 10,
    ) -> T:
        async with self.response(method, path, encode(body), headers, timeout) as response:
            return decode(response.status, await response.read(), reply)

    @asynccontextmanager
    async def response(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        timeout: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method,
                URL(self.endpoint.url.rstrip("/") + path, encoded=True),
                data=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, ceil_threshold=timeout + 1),
            ) as response:
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise self.endpoint.unreachable(error) from None
