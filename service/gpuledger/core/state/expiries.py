"""Indexes claims by the minute in which they expire, so that the timers scan no others."""

from datetime import datetime

from gpuledger.core.model.claim import Claim
from gpuledger.core.state.sparse import drop_member


class Expiries:
    def __init__(self) -> None:
        self._by_minute: dict[int, dict[str, None]] = {}

    def add(self, claim: Claim) -> None:
        if end := _end_of(claim):
            self._by_minute.setdefault(_minute(end), {})[claim.id] = None

    def remove(self, claim: Claim) -> None:
        if end := _end_of(claim):
            drop_member(self._by_minute, _minute(end), claim.id)

    def near(self, now: datetime) -> list[str]:
        """The ids of the claims that have expired, or will within this minute."""
        this = _minute(now)
        found: list[str] = []
        for minute in sorted(minute for minute in self._by_minute if minute <= this):
            found += self._by_minute[minute]
        return found


def _end_of(claim: Claim) -> datetime | None:
    """None if the claim has no time limit, or its agent is already ending it."""
    return None if claim.state == "releasing" and claim.supervisor else claim.expires_at


def _minute(time: datetime) -> int:
    return int(time.timestamp() // 60)
