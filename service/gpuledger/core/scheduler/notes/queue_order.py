"""Keeps the waiters sorted: by priority, then fair share, then age.

Only the first waiter of each line is ever examined, so the firsts have sorted lists of their own,
by what they need and by account. An offer uses those to visit only the lines that it could serve.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from heapq import heapify, heappop, heapreplace, merge
from typing import Any, NamedTuple, TypeVar

from gpuledger.core.model.claim import Claim
from gpuledger.core.model.demand import Demand
from gpuledger.core.model.fields import EPOCH
from gpuledger.core.model.quota import Account, accounts_of
from gpuledger.core.state.queue import Queue, Waiter

# Fair share changes with time, so the order goes stale: after 1 s, with 1,000 waiters. That
# keeps sorting to well under a hundredth of the writer's time.
STALE_PER_WAITER = timedelta(milliseconds=1)
SORTED_AT_ONCE = 256  # a longer queue is sorted again a few waiters at a time
RANKED_IN_A_STEP = 4
MIN_GPUS_OVERTAKEN = 16  # GPUs granted to others, before a waiter can count as overtaken

K = TypeVar("K")


class GpuNeed(NamedTuple):
    """Roughly what a line needs of a node's free GPUs, so that useless room is not offered."""

    whole: int  # GPUs, or 0 if a part of one will do
    any_gpu: bool  # False if any change to a node might serve the line
    models: tuple[str, ...]


class Rank(NamedTuple):
    """A waiter's sort key. The lowest goes first."""

    negated_priority: int
    gpu_hours: float  # its owner's recent use, or -1 once the waiter is promoted
    position: int
    claim: str


class OrderedQueue(Queue):
    def __init__(self) -> None:
        super().__init__()
        self._sorted_at: datetime | None = None  # None until asked for, so replay never sorts
        self._hours: dict[str, float] = {}
        self._ranks: dict[str, Rank] = {}
        self._to_rank_again: list[str] = []
        self.is_order_frozen = False  # during an offer, which would miss lines that moved
        # Sorted lists of ranks. A node key is the node that a claim named, or None.
        self._all_ranks: list[Rank] = []
        self._by_node: dict[str | None, list[Rank]] = {}
        self.firsts: list[Rank] = []  # of each line
        self.firsts_by_need: dict[str | None, dict[GpuNeed, list[Rank]]] = {}  # by node
        self.firsts_by_account: dict[Account, list[Rank]] = {}

    def add(self, waiter: Waiter) -> None:
        super().add(waiter)
        self._enter(waiter)

    def remove(self, claim: str) -> Waiter:
        was_first = self._leave(self.waiting[claim])
        waiter = super().remove(claim)
        if was_first and waiter.line in self.lines:
            self._index_first(self.first(waiter.line))
        if not self.waiting:
            self._sorted_at, self._to_rank_again = None, []
        return waiter

    def promote(self, claim: Claim) -> None:
        self._leave(self.waiting[claim.id])
        super().promote(claim)
        self._enter(self.waiting[claim.id])

    # What follows needs `sort` to have been called since the queue was last empty.

    def sort(self, now: datetime) -> None:
        """Sort, if the order is stale. A long queue's re-sort only begins here: see `sort_step`."""
        if not self.waiting:
            return
        is_fresh = self._sorted_at and abs(now - self._sorted_at) <= STALE_PER_WAITER * len(
            self.waiting
        )
        if is_fresh or self._to_rank_again or (self._sorted_at and self.is_order_frozen):
            return
        was_sorted, self._sorted_at, self._hours = self._sorted_at, now, {}
        if was_sorted and len(self.waiting) > SORTED_AT_ONCE:
            self._to_rank_again = list(self.waiting)
            return
        ranks = {claim: self._rank_of(waiter) for claim, waiter in self.waiting.items()}
        if was_sorted and ranks == self._ranks:
            return
        self._ranks, self._all_ranks, self.firsts = ranks, sorted(ranks.values()), []
        self._by_node, self.firsts_by_need, self.firsts_by_account = {}, {}, {}
        for rank in self._all_ranks:
            waiter = self.waiting[rank.claim]
            self._by_node.setdefault(waiter.demand.node, []).append(rank)
            for firsts in self._lists_of_first(waiter) if self.first(waiter.line) is waiter else ():
                firsts.append(rank)

    @property
    def is_being_sorted(self) -> bool:
        return bool(self._to_rank_again)

    def sort_step(self) -> bool:
        """One step of sorting a long queue again. False if there is none to take."""
        if self.is_order_frozen:
            return False
        some = self._to_rank_again[-RANKED_IN_A_STEP:]
        del self._to_rank_again[-RANKED_IN_A_STEP:]
        for waiter in filter(None, map(self.waiting.get, some)):
            if self._rank_of(waiter) != self.rank(waiter):
                self._leave(waiter)
                self._enter(waiter)
        return bool(some)

    def rank(self, waiter: Waiter) -> Rank:
        return self._ranks[waiter.claim.id]

    def rank_for(self, owner: str, priority: int, position: int, claim: str) -> Rank:
        if owner not in self._hours:
            self._hours[owner] = self.fair_share.gpu_hours(owner, self._sorted_at or EPOCH)
        return Rank(-priority, self._hours[owner], position, claim)

    def in_order(self, lists: Iterable[list[Rank]], after: Rank | None) -> Iterator[Rank]:
        """Merge the lists, from behind `after`, with no repeats. They may change between yields."""
        heap = [(rank, id(ranks), ranks) for ranks in lists if (rank := _next(ranks, after))]
        heapify(heap)
        while heap:
            rank, tie, ranks = heap[0]
            if rank != after and self._ranks.get(rank.claim) == rank:
                yield (after := rank)
            if following := _next(ranks, rank):
                heapreplace(heap, (following, tie, ranks))
            else:
                heappop(heap)

    def ids_in_order(self, node: str | None = None) -> Iterator[str]:
        """The waiters' ids, in order. With `node`, without those that named another node."""
        return (rank.claim for rank in merge(*map(list, self._rivals(node))))

    def place(self, waiter: Waiter, now: datetime) -> int:
        """The waiter's place, from 1, among the waiters that could want the same node."""
        self.sort(now)
        rank, node = self.rank(waiter), waiter.demand.node
        return 1 + sum(bisect_left(ranks, rank) for ranks in self._rivals(node))

    def _rivals(self, node: str | None) -> list[list[Rank]]:
        return [self._by_node.get(each, []) for each in (None, node)] if node else [self._all_ranks]

    def _rank_of(self, waiter: Waiter) -> Rank:
        claim = waiter.claim
        if waiter.promotions:
            return Rank(-claim.priority, -1, waiter.position, claim.id)
        return self.rank_for(claim.owner, claim.priority, waiter.position, claim.id)

    def _enter(self, waiter: Waiter) -> None:
        if self._sorted_at:
            rank = self._ranks[waiter.claim.id] = self._rank_of(waiter)
            insort(self._all_ranks, rank)
            insort(self._by_node.setdefault(waiter.demand.node, []), rank)
            if self.first(waiter.line) is waiter:
                self._index_first(waiter)

    def _index_first(self, waiter: Waiter) -> None:
        for ranks in self._lists_of_first(waiter):
            insort(ranks, self.rank(waiter))

    def _leave(self, waiter: Waiter) -> bool:
        """Remove the waiter from the sorted lists. True if it was the first of its line."""
        if not self._sorted_at:
            return False
        rank, node = self._ranks.pop(waiter.claim.id), waiter.demand.node
        is_first = self.first(waiter.line) is waiter
        firsts = self._lists_of_first(waiter) if is_first else []
        for ranks in (self._all_ranks, self._by_node[node], *firsts):
            del ranks[bisect_left(ranks, rank)]
        _drop_if_empty(self._by_node, node)
        if firsts:
            _drop_if_empty(self.firsts_by_need[node], _gpu_need(waiter.demand))
            _drop_if_empty(self.firsts_by_need, node)
            for account in accounts_of(waiter.claim.owner, waiter.demand.project):
                _drop_if_empty(self.firsts_by_account, account)
        return is_first

    def _lists_of_first(self, waiter: Waiter) -> list[list[Rank]]:
        if waiter.set_aside:
            return []
        demand = waiter.demand
        accounts = accounts_of(waiter.claim.owner, demand.project)
        return [
            self.firsts,
            self.firsts_by_need.setdefault(demand.node, {}).setdefault(_gpu_need(demand), []),
            *(self.firsts_by_account.setdefault(account, []) for account in accounts),
        ]


def _gpu_need(demand: Demand) -> GpuNeed:
    if demand.uuids or not demand.count:  # a named GPU may be one that others are not offered
        return GpuNeed(0, False, ())
    whole = 0 if demand.is_share else 1 if demand.mixed_models else demand.count
    return GpuNeed(whole, True, demand.models)


def _next(ranks: list[Rank], after: Rank | None) -> Rank | None:
    place = bisect_right(ranks, after) if after else 0
    return ranks[place] if place < len(ranks) else None


def _drop_if_empty(index: dict[K, Any], key: K) -> None:
    if not index[key]:
        del index[key]
