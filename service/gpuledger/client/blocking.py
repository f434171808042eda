"""A client on the standard library alone: importing aiohttp would triple a command's start."""

import http.client
import io
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Protocol, TypeVar
from urllib.parse import urlsplit

from gpuledger.client.endpoint import Endpoint, decode, encode
from gpuledger.client.errors import Refused

TIMEOUT_SECONDS = 150  # longer than the service lets a query run


class Paged(Protocol):
    @property
    def next(self) -> str | None: ...


T = TypeVar("T")
Page = TypeVar("Page", bound=Paged)


class Client:
    def __init__(self, endpoint: Endpoint, timeout: float = TIMEOUT_SECONDS) -> None:
        self.endpoint = endpoint
        self._timeout = timeout

    def get(self, path: str, reply: type[T]) -> T:
        return self.call("GET", path, reply)

    def call(
        self,
        method: str,
        path: str,
        reply: type[T],
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        with self._response(method, path, encode(body), headers) as response:
            return decode(response.status, response.read(), reply)

    def pages(self, path: str | None, reply: type[Page]) -> Iterator[Page]:
        while path:
            page = self.get(path, reply)
            yield page
            path = page.next

    def lines(self, path: str, longest: int) -> Iterator[bytes]:
        """A long body, line by line. One that is cut short raises Unreachable."""
        with self._response("GET", path, None) as response:
            if response.status != 200:
                raise Refused.parse(response.status, response.read())
            reader = io.BufferedReader(response, 2**16)
            while line := reader.readline(longest):
                yield line

    @contextmanager
    def _response(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        endpoint = self.endpoint
        url = urlsplit(endpoint.url)
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=self._timeout, context=tls)
            if (tls := endpoint.tls())
            else http.client.HTTPConnection(url.netloc, timeout=self._timeout)
        )
        try:
            with closing(connection):
                if endpoint.socket:
                    connection.sock = socket.socket(socket.AF_UNIX)
                    connection.sock.settimeout(self._timeout)
                    connection.sock.connect(endpoint.socket)
                connection.request(
                    method,
                    url.path.rstrip("/") + path,
                    body,
                    {**endpoint.headers, **(headers or {})},
                )
                yield connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            raise endpoint.unreachable(error) from None
