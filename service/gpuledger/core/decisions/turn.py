"""One claim's try at a grant, with regard for its quotas and for those who wait ahead of it."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from hashlib import sha256
from typing import NamedTuple

from gpuledger.core.decisions import borrowing, keeping
from gpuledger.core.decisions.fitting import Fitting, Seat
from gpuledger.core.demand import Demand
from gpuledger.core.events import ClaimReserved, Fact
from gpuledger.core.scheduling.queue import Rank, Waiter
from gpuledger.core.state import State

UNASSIGNED_LIFE = timedelta(seconds=60)


class Asker(NamedTuple):
    claim: str
    task: str
    worker: str | None
    owner: str
    key: str | None = None
    fingerprint: str | None = None


class Turn:
    """One that `borrows` goes beyond its quotas, and so comes after all who wait."""

    def __init__(
        self, state: State, asker: Asker, demand: Demand, now: datetime, borrows: bool = False
    ) -> None:
        self.state, self.asker, self.demand, self.now = state, asker, demand, now
        self.borrows = borrows
        quotas, owner = state.quotas, asker.owner
        limited = bool(quotas.given)
        ceilings = quotas.ceilings(owner, demand.project, demand.preemptible) if limited else []
        if ceilings and not demand.preemptible:
            ceilings = state.plan.quota_waits.seen_by(asker.claim, demand.priority, ceilings)
        self.fitting = Fitting(state, owner, demand, [] if borrows else ceilings)
        self.longest = quotas.shortest("duration", owner, demand.project) if limited else None
        self.rank: Rank | None = None
        if state.queue.waiting and not borrows:
            waiter = state.queue.waiting.get(asker.claim)
            self.rank = (
                state.queue.rank(waiter)
                if waiter
                else state.queue.rank_for(owner, demand.priority, state.position + 1, asker.claim)
            )

    @classmethod
    def of(cls, state: State, waiter: Waiter, now: datetime, borrows: bool = False) -> "Turn":
        claim = waiter.claim
        asker = Asker(claim.id, claim.task, claim.worker, claim.owner)
        return cls(state, asker, waiter.demand, now, borrows)

    @property
    def may_borrow(self) -> bool:
        return self.demand.preemptible and bool(self.fitting.ceilings)

    def grant(self) -> list[Fact]:
        seats = self.fitting.find(lambda seat: not self.held_off_by(seat)) or ()
        grants = [self._reserved(number, seat) for number, seat in enumerate(seats)]
        if grants and self.fitting.ceilings and not self.demand.preemptible:
            return [*borrowing.displaced(self.state, self.fitting.ceilings, grants), *grants]
        return [*grants]

    def held_off_by(self, seat: Seat) -> Waiter | None:
        for keeper in self.in_the_way_of(seat):
            life = self.demand.duration or self.longest
            if not keeping.may_go_first(
                self.state, keeper, seat, self.now, life, self._yields(keeper)
            ):
                return keeper
        return None

    def in_the_way_of(self, seat: Seat) -> Iterator[Waiter]:
        """Those ahead who keep this node, and need something that the seat would take."""
        for keeper in self.state.plan.keepers(seat.node, self.rank):
            if not keeping.can_spare(self.state, keeper, seat):
                yield keeper

    def _yields(self, keeper: Waiter) -> bool:
        demand = self.demand
        return demand.preemptible and keeping.beats(keeper.demand, demand.priority, self.borrows)

    def _reserved(self, number: int, seat: Seat) -> ClaimReserved:
        asker, demand, now = self.asker, self.demand, self.now
        deadline = now + timedelta(seconds=demand.duration) if demand.duration else None
        expires_at = deadline or now + UNASSIGNED_LIFE
        if demand.transient:
            # If the agent dies before it assigns, nobody is left to release this claim.
            expires_at = min(expires_at, now + UNASSIGNED_LIFE)
        if self.longest:
            expires_at = min(expires_at, now + timedelta(seconds=self.longest))
        passed = self.in_the_way_of(seat) if self.state.queue.waiting and deadline else ()
        is_gang = demand.nodes > 1
        return ClaimReserved(
            claim=_worker_id(asker.claim, number) if number else asker.claim,
            task=asker.task,
            owner=asker.owner,
            node=seat.node,
            gpus=seat.gpus,
            expires_at=expires_at,
            deadline=deadline,
            worker=str(number) if is_gang else asker.worker,
            project=demand.project,
            share_milli=seat.share_milli,
            transient=demand.transient,
            resources=seat.resources,
            key=None if number else asker.key,
            fingerprint=None if number else asker.fingerprint,
            models=demand.models,
            priority=demand.priority,
            preemptible=demand.preemptible,
            borrowed=self.borrows,
            gang=asker.claim if is_gang else None,
            gpu_memory_mib=demand.gpu_memory_mib,
            waited=not number and asker.claim in self.state.queue.waiting,
            went_before=tuple(k.claim.id for k in passed if not self._yields(k)),
        )


def _worker_id(first: str, number: int) -> str:
    """As random as the first worker's, with no need for the core to make up an id."""
    return sha256(f"{first}:{number}".encode()).hexdigest()[:16]
