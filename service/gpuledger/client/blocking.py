"""The blocking transport. It avoids aiohttp, whose import would triple a command's start-up."""

import http.client
import io
import socket
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Protocol, TypeVar, cast
from urllib.parse import urlsplit

from gpuledger.client.endpoint import Endpoint, decode, encode
from gpuledger.client.errors import Refused, Unreachable
from gpuledger.client.flows import Call, Flow
from gpuledger.client.leader_url import MAX_HOPS, PROBE_SECONDS, ProbeReply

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

    def send(self, call: Call) -> Any:
        client = Client(self.endpoint, call.timeout or self._timeout)
        return client.call(call.method, call.path, call.reply, call.body, call.headers)

    def run(self, flow: Flow[T]) -> T:
        return _drive(flow, self.send)

    def pages(self, path: str | None, reply: type[Page]) -> Iterator[Page]:
        while path:
            page = self.get(path, reply)
            yield page
            path = page.next

    def lines(self, path: str, max_line_bytes: int) -> Iterator[bytes]:
        """Stream a long reply line by line. Raises Unreachable if the reply is cut short."""
        with self._response("GET", path, None) as response:
            if response.status != 200:
                raise Refused.parse(response.status, response.read())
            reader = io.BufferedReader(response, 2**16)
            while line := reader.readline(max_line_bytes):
                yield line

    @contextmanager
    def _response(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request to the leader. It is resent only if no service can have acted on it."""
        leader, headers = self.endpoint.leader, {**self.endpoint.headers, **(headers or {})}
        for _ in range(MAX_HOPS):
            url = leader.current or _drive(leader.search(self._timeout), self._probe)
            is_sent = False
            try:
                with closing(self._connect(url, self._timeout)) as connection:
                    is_sent = True
                    connection.request(method, urlsplit(url).path + path, body, headers)
                    response = connection.getresponse()
                    location = response.getheader("Location")
                    if not leader.should_resend(url, response.status, location, path):
                        yield response
                        return
            except (OSError, http.client.HTTPException) as error:
                if not leader.mark_failed(url) or is_sent:
                    raise self.endpoint.unreachable(error) from None
        raise leader.no_leader()

    def _probe(self, url: str) -> ProbeReply:
        try:
            with closing(self._connect(url, PROBE_SECONDS)) as connection:
                connection.request("GET", urlsplit(url).path + "/readyz")
                response = connection.getresponse()
                return response.status, response.getheader("Location")
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(str(error)) from None

    def _connect(self, url: str, timeout: float) -> http.client.HTTPConnection:
        host = urlsplit(url).netloc
        connection = (
            http.client.HTTPSConnection(host, timeout=timeout, context=tls)
            if (tls := self.endpoint.tls())
            else http.client.HTTPConnection(host, timeout=timeout)
        )
        try:
            if self.endpoint.socket:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout)
                connection.sock.connect(self.endpoint.socket)
            else:
                connection.connect()
        except OSError:
            connection.close()
            raise
        return connection


def _drive(flow: Generator[Any, Any, T], perform: Callable[[Any], object]) -> T:
    """Run a flow to its end: sleep when it yields a number, and `perform` any other step."""
    try:
        step = next(flow)
        while True:
            try:
                reply = (time.sleep if isinstance(step, int | float) else perform)(step)
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(reply)
    except StopIteration as end:
        return cast(T, end.value)
