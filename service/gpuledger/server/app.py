"""The HTTP application, and the life of the process that serves it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from gpuledger.core.errors import NotFound
from gpuledger.core.protocol import MAX_BODY_BYTES, MAX_URL_BYTES, Problem
from gpuledger.core.records import Caller
from gpuledger.jobs import end
from gpuledger.server import openapi, problems
from gpuledger.server.auth import BearerTokens
from gpuledger.server.dashboard.sessions import OneTimeLinks, Sessions
from gpuledger.server.dashboard.site import Site, is_from_browser
from gpuledger.server.leader import Elsewhere, Leader
from gpuledger.server.pacing import PACE, Pace
from gpuledger.server.routes import ALL
from gpuledger.server.routing import endpoint
from gpuledger.store.database import Unavailable

DRAIN_SECONDS = 3
BACKLOG = 4096  # a whole fleet's agents reconnect at once after a restart

Listener = tuple[socket.socket, ssl.SSLContext | None]


@asynccontextmanager
async def serving(
    leader: Leader,
    secrets: Mapping[str, Caller],
    listeners: Sequence[Listener],
    links: OneTimeLinks | None = None,
) -> AsyncIterator["asyncio.Task[None]"]:
    """Serve until the block ends. The task given ends only with an error that is fatal.

    Requests under way are answered before the writer stops.
    """
    runner = web.AppRunner(
        _application(leader, secrets, links or OneTimeLinks()),
        access_log=None,
        max_line_size=MAX_URL_BYTES,
        shutdown_timeout=DRAIN_SECONDS,
    )
    await runner.setup()
    leading = asyncio.create_task(leader.run())
    try:
        for sock, tls in listeners:
            await web.SockSite(runner, sock, ssl_context=tls, backlog=BACKLOG).start()
        yield leading
    finally:
        leader.end_long_polls()
        await runner.cleanup()
        await end(leading)


def _application(
    leader: Leader, secrets: Mapping[str, Caller], links: OneTimeLinks
) -> web.Application:
    document = msgspec.json.encode(openapi.document(ALL))
    tokens = BearerTokens(secrets)
    site = Site(leader, tokens, Sessions(secrets), links)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readiness(request: web.Request) -> web.Response:
        try:
            await leader.term().writer.settled()
        except Unavailable as error:
            # The reason can name the database, and this route takes no token.
            response = problems.of(Unavailable("not accepting writes; the service's log says why"))
            if isinstance(error, Elsewhere):
                response.headers["Location"] = f"{error.url}/readyz"
            return response
        return web.json_response({"status": "ready"})

    async def description(request: web.Request) -> web.Response:
        return web.Response(body=document, content_type="application/json")

    async def unknown(request: web.Request) -> web.StreamResponse:
        return await (site.not_found if is_from_browser(request) else _no_route)(request)

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app[PACE] = Pace()
    for route in ALL:
        # aiohttp's own pattern for a part of the path refuses braces, which names may hold.
        path = route.path.replace("}", ":[^/]+}")
        app.router.add_route(route.method, path, endpoint(route, leader, tokens))
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    app.router.add_get("/openapi.json", description)
    site.mount(app)
    app.router.add_route("*", r"/{rest:[\s\S]*}", unknown)
    return app


async def _no_route(request: web.Request) -> web.Response:
    allowed: set[str] = set()
    for resource in list(request.app.router.resources())[:-1]:
        allowed |= (await resource.resolve(request))[1]
    if not allowed:
        return problems.of(NotFound("no such route; /openapi.json lists them"))
    methods = ", ".join(sorted(allowed))
    response = problems.response(Problem.of(405, "wrong-method", f"this route takes {methods}"))
    response.headers["Allow"] = methods
    return response
