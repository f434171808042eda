"""The routes of the agent's socket. All local users may call; the kernel says who each is."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, cast

import msgspec
from aiohttp import web

from gpuledger.agent.local_socket import limits
from gpuledger.agent.local_socket.relay import relay
from gpuledger.agent.service.client import Service
from gpuledger.agent.sync import ServiceSync
from gpuledger.agent.system.processes import Process, login_of
from gpuledger.agent.tasks.supervisor import Supervisor
from gpuledger.agent.tasks.task import Peer, Task
from gpuledger.api import agent_paths, agent_socket
from gpuledger.api.errors import Forbidden, Invalid, Malformed, NotFound, Refusal
from gpuledger.api.forms.claim_options import request_from_flags
from gpuledger.api.nesting import check_nesting
from gpuledger.api.protocol import MAX_BODY_BYTES, PROBLEM_MEDIA_TYPE, Problem
from gpuledger.api.requests.claims import ClaimRequest
from gpuledger.client import cleartext
from gpuledger.client.errors import Refused, Unreachable
from gpuledger.connections.listening import connection_of
from gpuledger.core.model.fields import explain, if_first

MAX_FLAGS_BYTES = 4096

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

logger = logging.getLogger(__name__)


def application(service: Service, supervisor: Supervisor, sync: ServiceSync) -> web.Application:
    async def introduce(request: web.Request) -> web.Response:
        report = supervisor.report(None)
        inventory = agent_socket.without_card_details(report.inventory)
        facts = report.enforcement, inventory, sync.trouble, if_first(report.scheduler)
        warning = cleartext.of_urls(service.client.endpoint.url)
        observed = report.scheduler, sync.observer.troubles if sync.observer else ()
        return _json(
            agent_socket.NodeInfo(service.node, *facts, warning, sync.synced.is_set(), *observed)
        )

    async def reserve(request: web.Request) -> web.Response:
        return await reserve_for(request, await _body(request, ClaimRequest))

    async def reserve_by_flags(request: web.Request) -> web.Response:
        typed, body = await request.read(), None
        with suppress(UnicodeError):
            if len(typed) <= MAX_FLAGS_BYTES:
                body = request_from_flags(typed.decode().split("\0")[:-1])
        if body is None:
            raise NotFound("the agent does not read these flags; send a request instead")
        return await reserve_for(request, body)

    async def reserve_for(request: web.Request, body: ClaimRequest) -> web.Response:
        supervisor.warm_up.begin()
        peer = await _peer(request)
        await sync.require_synced()
        return _json(await supervisor.reserve(peer, body))

    async def start(request: web.Request) -> web.Response:
        peer, body = await _peer(request), await _body(request, agent_socket.Start)
        await sync.require_synced()
        return _json(await supervisor.start(peer, body))

    async def exit_(request: web.Request) -> web.Response:
        body = await _body(request, agent_socket.Exit)
        return _json(await (await own_task(request)).command_ended(body))

    async def warning(request: web.Request) -> web.Response:
        # Not `request.query`: parsed, a long query holds a hundred times its size during the wait.
        after = re.search(r"(?:^|&)after=([0-9]{1,9})", request.rel_url.raw_query_string)
        if request.match_info["id"] not in supervisor.tasks:
            return _json(agent_socket.Warned(0, None, is_last=True))
        task = await own_task(request)
        return _json(await task.next_warning(int(after[1]) if after else None))

    async def own_task(request: web.Request) -> Task:
        login = await login_of(_uid(request))
        task = supervisor.tasks.get(request.match_info["id"])
        if task is None or task.record.claim.owner != login:
            raise NotFound("no such claim of yours runs here", "no_such_claim")
        return task

    async def forward(request: web.Request) -> web.StreamResponse:
        return await relay(service, request, await login_of(_uid(request)))

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_middleware])
    app.router.add_get(agent_paths.NODE, introduce)
    app.router.add_post(agent_paths.RESERVE, reserve)
    app.router.add_post(agent_paths.RESERVE_BY_FLAGS, reserve_by_flags)
    app.router.add_post(agent_paths.START, start)
    app.router.add_post(agent_paths.EXIT.format("{id}"), exit_)
    app.router.add_get(agent_paths.WARNING.format("{id}"), warning)
    app.router.add_route("*", r"/{rest:(?:v1|monitor)/[\s\S]*}", forward)
    return app


@web.middleware
async def _middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    return await _as_problems(_read_and_handle(request, handler))


async def _read_and_handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Finishes a change even if its caller disconnects, but cancels a GET.

    A GET's long poll would otherwise tell the service that a waiter is still there.
    """
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            await request.read()
    except (web.RequestPayloadError, TimeoutError) as error:
        raise Malformed(f"the body cannot be read: {str(error) or 'it is too slow'}") from None
    if request.method == "GET":
        return await _handle_fairly(request, handler)
    change = asyncio.create_task(_as_problems(_handle_fairly(request, handler)))
    connection_of(request).count_until_done(change)
    return await asyncio.shield(change)


async def _handle_fairly(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Starts one request of each login for each turn of the event loop, so none can hog it."""
    async with connection_of(request).share.lock:
        await asyncio.sleep(0)
    return await handler(request)


async def _as_problems(answering: Awaitable[web.StreamResponse]) -> web.StreamResponse:
    try:
        return await answering
    except Refusal as error:
        problem = Problem.of_refusal(error)
    except Refused as error:
        problem = error.problem
    except Unreachable as error:
        problem = Problem.of(503, "unavailable", str(error))
    except web.HTTPException as error:
        problem = Problem.of(error.status, "bad-request", error.text or error.reason)
    except ConnectionResetError:
        problem = Problem.of(400, "bad-request", "the caller has gone")
    except OSError as error:
        logger.error("a local request failed", extra={"reason": error})
        problem = Problem.of(500, "internal", f"the agent failed: {error}")
    return web.Response(
        status=problem.status,
        body=msgspec.json.encode(problem),
        content_type=PROBLEM_MEDIA_TYPE,
        headers={"Retry-After": "1"} if problem.status in (429, 503) else None,
    )


async def _peer(request: web.Request) -> Peer:
    sock = request.get_extra_info("socket")
    if sock is None:
        raise Forbidden("the caller has gone")
    pid, uid = limits.credentials(sock)
    process = Process.find(pid)  # a PID of 0 means a namespace that we cannot see into
    if process is None or not process.runs_as(uid):
        raise Forbidden("the agent cannot see the calling process")
    return Peer(process, uid, await login_of(uid))


def _uid(request: web.Request) -> int:
    return cast(int, connection_of(request).share.key)


async def _body(request: web.Request, type_: type[T]) -> T:
    body = await request.read()
    check_nesting(body)
    try:
        return msgspec.json.decode(body, type=type_)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Invalid(explain(error)) from None


def _json(reply: msgspec.Struct) -> web.Response:
    return web.Response(body=msgspec.json.encode(reply), content_type="application/json")
