"""Builds the HTTP application, and runs it together with the leader election."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from gpuledger.api.errors import NotFound
from gpuledger.api.protocol import MAX_BODY_BYTES, Problem
from gpuledger.api.views.tokens import ServiceView
from gpuledger.client import cleartext
from gpuledger.concurrency import end
from gpuledger.connections.listening import Listener, listening, open_files_limit
from gpuledger.core.model.access import Caller
from gpuledger.server.dashboard.routes import Dashboard, is_from_browser
from gpuledger.server.http import connection_limits, openapi, problems
from gpuledger.server.http.auth import BearerTokens
from gpuledger.server.http.coalescing import MadeOnce
from gpuledger.server.http.connection_limits import CONNECTION_LIMITS, ConnectionLimits
from gpuledger.server.http.pacing import PACE, readers_pace
from gpuledger.server.http.pod_tokens import PodTokens
from gpuledger.server.http.routing import endpoint
from gpuledger.server.leader.election import Leader, LeaderElsewhere
from gpuledger.server.routes import ALL
from gpuledger.server.routes.tokens import SERVICE_VIEW
from gpuledger.server.sign_in import device
from gpuledger.server.sign_in.links import AdminLinks
from gpuledger.server.sign_in.service import SIGN_IN, SignIn
from gpuledger.server.sign_in.settings import SignInSettings
from gpuledger.store.database import Unavailable

DRAIN_SECONDS = 3

_openapi_json = MadeOnce(lambda: msgspec.json.encode(openapi.document(ALL)))


@asynccontextmanager
async def serving(
    leader: Leader,
    secrets: Mapping[str, Caller],
    listeners: Sequence[Listener],
    links: AdminLinks | None = None,
    limits: ConnectionLimits | None = None,
    sign_in: SignInSettings | None = None,
    pods: PodTokens | None = None,
) -> AsyncIterator["asyncio.Task[None]"]:
    """Serve until the block ends. Yields a task that ends only on a fatal error.

    On exit, requests under way are answered before the writer stops.
    """
    ways_in = SignIn(sign_in or SignInSettings(), secrets, links or AdminLinks())
    app = _application(leader, BearerTokens(secrets, pods), ways_in)
    app[CONNECTION_LIMITS] = limits = limits or ConnectionLimits(open_files_limit())
    exposed = (cleartext.of_listener(each.getsockname(), bool(tls)) for each, tls in listeners)
    app[SERVICE_VIEW] = ServiceView(next(filter(None, exposed), None))
    runner = web.AppRunner(app, shutdown_timeout=DRAIN_SECONDS)
    leading = asyncio.create_task(leader.run())
    try:
        async with listening(runner, listeners, limits.share_of, connection_limits.TIMEOUTS):
            try:
                yield leading
            finally:
                leader.end_long_polls()
    finally:
        await end(leading)


def _application(leader: Leader, tokens: BearerTokens, sign_in: SignIn) -> web.Application:
    dashboard = Dashboard(leader, tokens, sign_in)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readiness(request: web.Request) -> web.Response:
        try:
            await leader.term().writer.wait_for_commit()
        except Unavailable as error:
            # The real reason can name the database, and this route takes no token.
            response = problems.response_for(
                Unavailable("not accepting writes; the service's log says why")
            )
            if isinstance(error, LeaderElsewhere):
                response.headers["Location"] = f"{error.url}/readyz"
            return response
        return web.json_response({"status": "ready"})

    async def description(request: web.Request) -> web.Response:
        return web.Response(body=await _openapi_json.get(), content_type="application/json")

    async def unknown(request: web.Request) -> web.StreamResponse:
        return await (dashboard.not_found if is_from_browser(request) else _no_route)(request)

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app[PACE] = readers_pace(leader)
    app[SIGN_IN] = sign_in
    review = tokens.review_pod_token if tokens.pods else None
    for route in ALL:
        # aiohttp's default pattern for a path parameter refuses braces, which names may contain.
        path = route.path.replace("}", ":[^/]+}")
        app.router.add_route(route.method, path, endpoint(route, leader, tokens, review))
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    app.router.add_get("/openapi.json", description)
    dashboard.mount(app)
    device.mount(app, leader)
    app.router.add_route("*", r"/{rest:[\s\S]*}", unknown)
    return app


async def _no_route(request: web.Request) -> web.Response:
    allowed: set[str] = set()
    for resource in list(request.app.router.resources())[:-1]:
        allowed |= (await resource.resolve(request))[1]
    if not allowed:
        return problems.response_for(NotFound("no such route; /openapi.json lists them"))
    methods = ", ".join(sorted(allowed))
    response = problems.response(Problem.of(405, "wrong-method", f"this route takes {methods}"))
    response.headers["Allow"] = methods
    return response
