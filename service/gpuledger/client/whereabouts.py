"""Which of a service's URLs to call."""

from urllib.parse import urlsplit

PROBE_SECONDS = 1.5  # a frozen service accepts a connection, and then says nothing
TAKEOVER_SECONDS = 12  # how long a call waits for one of several to lead
PAUSE_SECONDS = 0.1
MAX_HOPS = 5


class Whereabouts:
    """With several URLs, none is sent a request until its /readyz has answered.

    So a request that must not be made twice is never spent on finding the leader.
    """

    def __init__(self, urls: list[str]) -> None:
        self._urls = urls
        self._only = urls[0] if len(urls) == 1 else None
        self.leader = self._only

    def to_probe(self) -> list[str]:
        return list(self._urls)

    def lose(self, url: str) -> bool:
        """It has failed. True if there is another to try."""
        if self.leader == url:
            self.leader = self._only
        self._urls.sort(key=lambda each: each == url)
        return self._only != url

    def follow(self, url: str, location: str | None, path: str) -> bool:
        """Go where a follower sends us, with our token, unless that means giving up TLS."""
        leader, found, _ = (location or "").partition("?")[0].rpartition(path.partition("?")[0])
        if not found:
            return False
        if urlsplit(leader).scheme != urlsplit(url).scheme:
            return False
        # Among several, a follower's word may be older than the last takeover.
        self.lose(url)
        self._urls += [] if leader in self._urls or self._only else [leader]
        self.leader = self._only and leader
        return True
