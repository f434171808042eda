"""Idempotency keys: kept while their claim lives, and for a bounded time after."""

from collections import OrderedDict
from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

KEPT_FOR = timedelta(hours=1)
KEPT_PER_OWNER = 10_000  # counted per owner, so that nobody can push out another's keys


class Key(Struct, frozen=True, array_like=True, gc=False):
    owner: str
    key: str
    fingerprint: str | None  # of the request, to catch a key reused for something else
    claim: str
    forget_at: datetime | None = None

    def forgotten(self, now: datetime) -> bool:
        return self.forget_at is not None and self.forget_at <= now


class Keys:
    def __init__(self) -> None:
        self._live: dict[tuple[str, str], Key] = {}
        self._by_claim: dict[str, Key] = {}
        self._finished: dict[str, OrderedDict[str, Key]] = {}
        self._sweep_at = 64  # owners

    def find(self, owner: str, key: str, now: datetime) -> Key | None:
        found = self._live.get((owner, key))
        if found is None and owner in self._finished:
            found = self._finished[owner].get(key)
        return None if found is None or found.forgotten(now) else found

    def add(self, key: Key) -> None:
        if key.forget_at is None:
            self._live[key.owner, key.key] = self._by_claim[key.claim] = key
            return
        if len(self._finished) > self._sweep_at:
            self._sweep(key.forget_at - KEPT_FOR)
        finished = self._finished.setdefault(key.owner, OrderedDict())
        finished[key.key] = key
        finished.move_to_end(key.key)
        if len(finished) > KEPT_PER_OWNER:
            finished.popitem(last=False)

    def claim_ended(self, claim: str, now: datetime) -> None:
        if key := self._by_claim.pop(claim, None):
            self._live.pop((key.owner, key.key), None)
            self.add(replace(key, forget_at=now + KEPT_FOR))

    def remembered(self, now: datetime) -> Iterator[Key]:
        yield from self._by_claim.values()
        for owner in sorted(self._finished):
            yield from (key for key in self._finished[owner].values() if not key.forgotten(now))

    def _sweep(self, now: datetime) -> None:
        """Owners come and go, and what they leave must not pile up."""
        for owner, keys in list(self._finished.items()):
            if next(reversed(keys.values())).forgotten(now):
                del self._finished[owner]
        self._sweep_at = 64 + 2 * len(self._finished)
