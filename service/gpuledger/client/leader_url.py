"""Failover: which of a service's URLs to call, and when a request may be sent to another."""

import random
from collections.abc import Generator
from http import HTTPStatus
from time import monotonic
from urllib.parse import urlsplit

from gpuledger.client import cleartext
from gpuledger.client.errors import Unreachable

PROBE_SECONDS = 1.5  # short, because a frozen service accepts a connection and never answers
TAKEOVER_SECONDS = 12  # how long a call waits for one of several services to lead
PAUSE_SECONDS = 0.1
MAX_HOPS = 5

ProbeReply = tuple[int, str | None]  # the status and the Location header of GET /readyz


class LeaderUrl:
    """Tracks which URL leads. `current` is None while the leader is unknown.

    A request that must not be made twice cannot be used to find the leader. So with several URLs,
    none is sent a request until its /readyz has answered.
    """

    def __init__(self, urls: list[str]) -> None:
        self._urls = urls
        self._only = urls[0] if len(urls) == 1 else None
        self._hint: str | None = None  # from a follower, so it may predate a takeover
        self.current = self._only

    @property
    def has_several(self) -> bool:
        return not self._only

    def candidates(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self._hint, *self._urls])))

    def search(self, timeout: float, jitter: float = 1) -> Generator[str | float, ProbeReply, str]:
        """A flow that finds the leader. It yields a URL to probe, or seconds to sleep."""
        deadline, failure = monotonic() + min(timeout, TAKEOVER_SECONDS), None
        while monotonic() < deadline:
            for url in self.candidates():
                try:
                    status, location = yield url
                except Unreachable as error:
                    failure = f"{url}: {str(error) or 'no answer in time'}"
                    continue
                if status == HTTPStatus.OK:
                    self.current = url
                    return url
                self.note_hint(url, location)
            yield PAUSE_SECONDS * random.uniform(1, jitter)
        raise self.no_leader(failure)

    def no_leader(self, failure: str | None = None) -> Unreachable:
        urls = ",".join(self._urls)
        return Unreachable(f"no service at {urls} is leading ({failure or 'see their logs'})")

    def should_resend(self, url: str, status: int, location: str | None, path: str) -> bool:
        """Take note of a reply. True if a follower redirected the request without acting on it."""
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            self.mark_failed(url)
        if status != HTTPStatus.TEMPORARY_REDIRECT:
            return False
        self.mark_failed(url)
        if self.note_hint(url, location, path):
            self.current = None
        return self.current != url

    def mark_failed(self, url: str) -> bool:
        """Probe this URL last from now on. True if there is another URL to try."""
        if self.current == url:
            self.current, self._hint = self._only, None
        self._urls.sort(key=lambda each: each == url)
        return self._only != url

    def note_hint(self, url: str, location: str | None, path: str = "/readyz") -> bool:
        """Remember where the follower at `url` points, unless the token would be less safe."""
        leader, found, _ = (location or "").partition("?")[0].rpartition(path.partition("?")[0])
        if not found or urlsplit(leader).scheme != urlsplit(url).scheme:
            return False
        # A leader behind a proxy may advertise its loopback address, which here is another program.
        if _is_loopback(leader) and not _is_loopback(url):
            return False
        self._hint = leader
        return True


def _is_loopback(url: str) -> bool:
    return cleartext.is_loopback(urlsplit(url).hostname or "")
