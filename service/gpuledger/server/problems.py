"""Errors as RFC 9457 problems. Clients branch on `type`; `detail` is for people."""

import msgspec
from aiohttp import web

from gpuledger.core.errors import BadLog, Refusal
from gpuledger.core.protocol import PROBLEM_MEDIA_TYPE, Problem
from gpuledger.store.database import Unavailable

EXPECTED = (Refusal, Unavailable, BadLog)

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "5"},
    503: {"Retry-After": "1"},
}


def of(error: Exception) -> web.Response:
    return response(describe(error))


def describe(error: Exception) -> Problem:
    match error:
        case Refusal():
            return Problem.of_refusal(error)
        case Unavailable():
            return Problem.of(503, "unavailable", str(error))
        case BadLog():
            return Problem.of(500, "bad-log", f"the log is damaged at {error}")
    return Problem.of(500, "internal", "internal error; the service's log has the details")


def response(problem: Problem) -> web.Response:
    return web.Response(
        status=problem.status,
        body=msgspec.json.encode(problem),
        content_type=PROBLEM_MEDIA_TYPE,
        headers=_HEADERS.get(problem.status),
    )
