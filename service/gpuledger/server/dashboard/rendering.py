"""Renders a Page into a response, and serves the static files."""

from collections.abc import Mapping
from datetime import timedelta
from hashlib import sha256
from pathlib import Path

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuledger import __version__
from gpuledger.api.errors import NotFound
from gpuledger.server.dashboard import filters, urls
from gpuledger.server.dashboard.page_call import Page, PageCall
from gpuledger.server.http.coalescing import MadeOnce
from gpuledger.server.http.pacing import PACE

PIECES_AT_ONCE = 100
COMPRESSED_IN_PLACE_BYTES = 2**14

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {
    path.name: (path.read_bytes(), f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8")
    for path in sorted(Path(__file__).with_name("static").iterdir())
    if path.suffix in _MEDIA_TYPES
}
# Part of each static file's URL, so that browsers cache the files until an upgrade changes any.
_ASSET_VERSION = sha256(b"".join(body for body, _ in _ASSETS.values())).hexdigest()[:12]

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= filters.FILTERS
_templates.globals |= {
    "version": __version__,
    "asset_version": _ASSET_VERSION,
    "urls": urls,
    "hour": timedelta(hours=1),
}
_compiled = MadeOnce(lambda: {n: _templates.get_template(n) for n in _templates.list_templates()})


async def page(
    request: web.Request, shown: Page, call: PageCall | None = None, status: int = 200
) -> web.Response:
    templates = await _compiled.get()
    theme, moment = request.cookies.get("gpuledger-theme"), shown.moment
    at = moment.at if moment else None
    pieces = templates[shown.template].stream(
        **shown.values,
        viewer=call,
        url=request.rel_url,
        moment=moment,
        now=moment.time if moment else call and call.now,
        is_past=at is not None,
        link=urls.Links(request.rel_url, at),
        refresh_seconds=shown.refresh_seconds,
        theme=theme if theme in ("light", "dark") else None,
    )
    pieces.enable_buffering(PIECES_AT_ONCE)
    body = b"".join([text.encode(errors="replace") async for text in request.app[PACE](pieces)])
    return compressed(body, HEADERS | {"Content-Type": "text/html; charset=utf-8"}, status)


async def asset(request: web.Request) -> web.Response:
    if request.match_info["name"] not in _ASSETS:
        raise NotFound("there is no such file")
    body, media_type = _ASSETS[request.match_info["name"]]
    cached = {"Content-Type": media_type, "Cache-Control": "max-age=31536000, immutable"}
    return compressed(body, HEADERS | cached)


def compressed(body: bytes, headers: Mapping[str, str], status: int = 200) -> web.Response:
    """Compress if the caller accepts it. A large body is compressed in a thread."""
    response = web.Response(
        body=body, headers=headers, status=status, zlib_executor_size=COMPRESSED_IN_PLACE_BYTES
    )
    response.enable_compression()
    return response
