"""The Unix socket that all local users may call. The kernel says who each one is."""

import asyncio
import logging
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from gpuledger.agent import protocol
from gpuledger.agent.link import Link
from gpuledger.agent.processes import Process, login_of
from gpuledger.agent.service import Service, acting_as
from gpuledger.agent.supervisor import Peer, Supervisor
from gpuledger.agent.task import Task
from gpuledger.client.errors import Refused, Unreachable
from gpuledger.core import addresses
from gpuledger.core.errors import Forbidden, Invalid, NotFound, Refusal
from gpuledger.core.fields import explain
from gpuledger.core.protocol import (
    KEY_HEADER,
    MAX_BODY_BYTES,
    MAX_WAIT_SECONDS,
    PROBLEM_MEDIA_TYPE,
    Problem,
)
from gpuledger.core.requests import ClaimRequest

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

logger = logging.getLogger(__name__)


def application(service: Service, supervisor: Supervisor, link: Link) -> web.Application:
    async def introduce(request: web.Request) -> web.Response:
        report = supervisor.report(None)
        return _json(
            protocol.Introduction(
                service.node, report.enforcement, report.inventory, link.trouble, report.scheduler
            )
        )

    async def reserve(request: web.Request) -> web.Response:
        peer, body = await _peer(request), await _body(request, ClaimRequest)
        await link.require_in_step()
        return _json(await supervisor.reserve(peer, body))

    async def start(request: web.Request) -> web.Response:
        peer, body = await _peer(request), await _body(request, protocol.Start)
        await link.require_in_step()
        return _json(await supervisor.start(peer, body))

    async def exit_(request: web.Request) -> web.Response:
        body = await _body(request, protocol.Exit)
        return _json(await (await own_task(request)).command_ended(body))

    async def warning(request: web.Request) -> web.Response:
        after = request.query.get("after", "")[:9]
        if request.match_info["id"] not in supervisor.tasks:
            return _json(protocol.Warned(0, None, is_last=True))
        task = await own_task(request)
        return _json(await task.next_warning(int(after) if after.isdecimal() else None))

    async def own_task(request: web.Request) -> Task:
        login = await login_of(_credentials(request)[1])
        task = supervisor.tasks.get(request.match_info["id"])
        if task is None or task.record.claim.owner != login:
            raise NotFound("no such claim of yours runs here")
        return task

    async def relay(request: web.Request) -> web.Response:
        """Pass a REST call on to the service, as that user on this node."""
        headers = acting_as(await login_of(_credentials(request)[1]))
        if KEY_HEADER in request.headers:
            headers[KEY_HEADER] = request.headers[KEY_HEADER]
        body, seconds = await request.read(), MAX_WAIT_SECONDS + 10
        path = request.rel_url.raw_path_qs
        async with service.client.response(request.method, path, body, headers, seconds) as answer:
            kept = {k: v for k, v in answer.headers.items() if k in ("Content-Type", "Retry-After")}
            return web.Response(status=answer.status, body=await answer.read(), headers=kept)

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_seen_through, _as_problems])
    app.router.add_get(addresses.NODE, introduce)
    app.router.add_post(addresses.RESERVE, reserve)
    app.router.add_post(addresses.START, start)
    app.router.add_post(addresses.EXIT.format("{id}"), exit_)
    app.router.add_get(addresses.WARNING.format("{id}"), warning)
    app.router.add_route("*", r"/{rest:(?:v1|monitor)/[\s\S]*}", relay)
    return app


@web.middleware
async def _seen_through(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A change is finished even if its caller goes.

    A question is dropped: its long poll would tell the service that a waiter is still there.
    """
    return await (handler(request) if request.method == "GET" else asyncio.shield(handler(request)))


@web.middleware
async def _as_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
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
        headers={"Retry-After": "1"} if problem.status == 503 else None,
    )


async def _peer(request: web.Request) -> Peer:
    pid, uid = _credentials(request)
    process = Process.find(pid)  # a PID of 0 means a namespace that we cannot see into
    if process is None or not process.runs_as(uid):
        raise Forbidden("the agent cannot see the calling process")
    return Peer(process, uid, await login_of(uid))


def _credentials(request: web.Request) -> tuple[int, int]:
    connection = request.get_extra_info("socket")
    if connection is None:
        raise Forbidden("the caller has gone")
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", raw)
    return pid, uid


async def _body(request: web.Request, type_: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=type_)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Invalid(explain(error)) from None


def _json(reply: msgspec.Struct) -> web.Response:
    return web.Response(body=msgspec.json.encode(reply), content_type="application/json")
