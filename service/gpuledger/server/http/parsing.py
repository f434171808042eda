"""Turns a request's path, query and body into a handler's typed arguments."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from aiohttp import web

from gpuledger.api.errors import Invalid, Malformed
from gpuledger.api.nesting import check_nesting
from gpuledger.core.model.fields import explain

Salvage = Callable[[dict[str, Any]], Any]

_encode = msgspec.json.Encoder().encode


def validate(value: object, type_: Any, what: str) -> Any:
    """Validate text from a path, a query or a header."""
    try:
        return _lax_decoder(type_).decode(_encode(value))  # refuses bytes that were not UTF-8
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"bad {what}: {explain(error)}") from None


@cache
def _lax_decoder(type_: Any) -> "msgspec.json.Decoder[Any]":
    """`msgspec.convert` would work through the type's constraints anew for each request."""
    return msgspec.json.Decoder(type_, strict=False)


def parser_for(
    name: str, type_: Any, salvage: Salvage | None
) -> Callable[[web.Request, bytes], Any]:
    """The function that reads the handler's argument `name` from a request and its body."""
    if name == "query":
        return lambda request, _: validate(_query(request), type_, "query")
    if name != "body":
        return lambda request, _: validate(request.match_info[name], type_, name)
    decode = msgspec.json.Decoder(type_).decode

    def decoded(body: bytes) -> Any:
        try:
            return decode(body)
        except msgspec.ValidationError as fault:
            if salvage is None:
                raise
            with suppress(msgspec.ValidationError):
                return salvage(msgspec.json.decode(body, type=dict[str, Any]))
            raise fault

    def parse_body(request: web.Request, body: bytes) -> Any:
        check_nesting(body)
        try:
            return decoded(body or b"{}")
        except msgspec.ValidationError as error:
            raise Invalid(explain(error)) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            what = "the body is not JSON, or is not Unicode text (a lone surrogate is not)"
            raise Malformed(f"{what}: {error}") from None

    return parse_body


def _query(request: web.Request) -> dict[str, str]:
    query = request.query
    joined = {name: ",".join(query.getall(name)) for name in set(query)}
    return {name: value for name, value in joined.items() if value}
