"""A service's address and credentials, and the encoding of paths, bodies and replies."""

import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from gpuledger.api.errors import Invalid
from gpuledger.client import cleartext
from gpuledger.client.errors import Refused, Unreachable
from gpuledger.client.leader_url import LeaderUrl

T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    """`url` is one URL, or several with commas. With `socket`, calls go to that Unix socket."""

    url: str = "http://localhost"
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    socket: str | None = None
    token_file: Path | None = None  # read for each call, as Kubernetes renews a pod's token
    leader: LeaderUrl = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        urls = [checked_url(url) for url in self.url.split(",") if url.strip()]
        if len({urlsplit(url).scheme for url in urls}) != 1:
            raise Invalid(f"{self.url!r} must be one or more URLs, all http or all https")
        object.__setattr__(self, "leader", LeaderUrl(urls))
        if self.token is not None and not _is_one_word(self.token):
            raise Invalid("the token has spaces or other invalid characters; copy it again")

    @property
    def headers(self) -> dict[str, str]:
        secret = self.token
        if self.token_file:
            with suppress(OSError, UnicodeError):  # the first one may still do
                renewed = self.token_file.read_text("utf-8-sig").strip()
                secret = renewed if renewed and _is_one_word(renewed) else secret
        token = {"Authorization": f"Bearer {secret}"} if secret else {}
        return {"Content-Type": "application/json", **token}

    def tls(self) -> ssl.SSLContext | None:
        if urlsplit(self.url.strip(" ,")).scheme != "https":
            return None
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise Invalid(f"cannot use the CA file {self.ca_file}: {error}") from None

    def unreachable(self, error: BaseException) -> Unreachable:
        """Turn a connection error into a message that says what to try."""
        where = f"the agent at {self.socket}" if self.socket else f"the service at {self.url}"
        reason = "no answer in time" if isinstance(error, TimeoutError) else str(error)
        tls = error.__cause__ or error  # aiohttp wraps the ssl module's errors
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            command = "agent" if self.socket else "serve"
            reason = f"it is not running; start `gpuledger {command}` or `gpuledger up`"
        elif isinstance(tls, ssl.SSLCertVerificationError):
            reason += ". Name its CA in GPULEDGER_CA_FILE."
        elif isinstance(tls, ssl.SSLError) and tls.reason == "WRONG_VERSION_NUMBER":
            reason += ". It may speak plain HTTP: try http:// in GPULEDGER_URL."
        return Unreachable(f"cannot reach {where}: {reason or type(error).__name__}")


def checked_url(text: str) -> str:
    url = text.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not _is_one_word(url):
        raise Invalid(f"{text!r} is not a URL like http://HOST:PORT or https://HOST:PORT")
    return url


def is_private_url(url: str) -> bool:
    """Whether nobody on the network can read what is sent there: it is https, or loopback."""
    return url.startswith(("https://", "http://")) and not cleartext.of_urls(url)


def route(template: str, *parts: str, **query: object) -> str:
    """Build a path and query, with every value percent-encoded and None values left out."""
    path = template.format(*(quote(part, safe="", errors="surrogateescape") for part in parts))
    given: Mapping[str, object] = {k.rstrip("_"): v for k, v in query.items() if v is not None}
    return f"{path}?{urlencode(given, errors='surrogateescape')}" if given else path


def encode(body: object) -> bytes | None:
    try:
        return None if body is None else msgspec.json.encode(body)
    except UnicodeError:
        raise Invalid("a name or note has bytes that are not valid UTF-8") from None


def decode(status: int, body: bytes, reply: type[T]) -> T:
    if status >= 300:
        raise Refused.parse(status, body)
    try:
        return msgspec.json.decode(body, type=reply)
    except (msgspec.DecodeError, UnicodeError):
        raise Refused.parse(status, b"") from None


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
