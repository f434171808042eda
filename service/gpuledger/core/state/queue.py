"""The claims that wait, as the log has them. The scheduler puts them in order.

A line is one owner's waiters that ask for the same thing. If the first of a line cannot be
granted, neither can the rest, so the scheduler examines only the first.
"""

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.core.model.claim import Claim
from gpuledger.core.model.demand import Demand
from gpuledger.core.state.fair_share import FairShare
from gpuledger.core.state.sparse import drop_member

Line = tuple[str, Demand]


class Waiter(Struct, frozen=True, gc=False):
    claim: Claim
    demand: Demand
    position: int  # in the log, of its claim.queued event
    granted_before: int  # Queue.granted, when it was queued or last promoted
    promotions: int = 0
    set_aside: str | None = None  # why the scheduler skips it
    inherits_age: bool = False  # `position` is that of its job's first claim

    @property
    def line(self) -> Line:
        """A waiter has a line to itself if it must not hold up others, or stand behind them."""
        is_alone = self.set_aside or self.inherits_age
        return self.claim.id if is_alone else self.claim.owner, self.demand


class SavedQueue(Struct, frozen=True):
    granted: int = 0
    newest_granted: int = 0
    last_served: dict[str, tuple[int, int]] = {}


class Queue:
    def __init__(self) -> None:
        self.waiting: dict[str, Waiter] = {}
        self.lines: dict[Line, dict[str, None]] = {}
        self.fair_share = FairShare()
        self.granted = 0  # GPUs granted so far, to measure how far a waiter is overtaken
        self._newest_granted = 0  # the position at which the newest granted claim arrived
        self._last_served: dict[str, tuple[int, int]] = {}  # by owner: (granted, came_at)

    def saved(self) -> SavedQueue:
        return SavedQueue(self.granted, self._newest_granted, dict(self._last_served))

    def restore(self, saved: SavedQueue) -> None:
        self.granted, self._newest_granted = saved.granted, saved.newest_granted
        self._last_served = dict(saved.last_served)

    def add(self, waiter: Waiter) -> None:
        self.waiting[waiter.claim.id] = waiter
        self.lines.setdefault(waiter.line, {})[waiter.claim.id] = None

    def remove(self, claim: str) -> Waiter:
        waiter = self.waiting.pop(claim)
        drop_member(self.lines, waiter.line, claim)
        if not self.waiting:
            self._last_served.clear()
        return waiter

    def promote(self, claim: Claim) -> None:
        old = self.waiting[claim.id]
        new = replace(old, claim=claim, granted_before=self.granted, promotions=old.promotions + 1)
        self.waiting[claim.id] = new

    def set_aside(self, claim: Claim, reason: str) -> None:
        self.add(replace(self.remove(claim.id), claim=claim, set_aside=reason))

    def note_grant(self, claim: Claim, came_at: int) -> None:
        """`came_at` is the position of the claim's first event, whether or not it waited."""
        self.granted += len(claim.gpus) or 1
        self._newest_granted = max(self._newest_granted, came_at)
        if self.waiting and came_at < claim.position:
            self._last_served[claim.owner] = self.granted, came_at

    def overtaken_by(self, waiter: Waiter) -> int:
        """GPUs granted since the waiter was queued or promoted, if any newer claim is among them.

        The count restarts when an older waiter of the same owner is granted: the owner is being
        served.
        """
        if self._newest_granted < waiter.position:
            return 0
        served, came_at = self._last_served.get(waiter.claim.owner, (0, 0))
        return self.granted - max(waiter.granted_before, served if came_at < waiter.position else 0)

    def first(self, line: Line) -> Waiter:
        return self.waiting[next(iter(self.lines[line]))]
