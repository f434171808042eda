"""The scheduler's working memory: work to do, the nodes that lines keep, and cached results.

All of it follows from the state, so a new leader works it out again. ServiceState calls a `note_`
method for each change. `version` lets work that has paused find the nodes that changed meanwhile.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from heapq import heappop, heappush
from itertools import takewhile
from typing import NamedTuple

from gpuledger.core.log.events import Fact
from gpuledger.core.model.demand import Demand
from gpuledger.core.model.fields import EPOCH
from gpuledger.core.model.quota import Account
from gpuledger.core.scheduler.notes.queue_order import OrderedQueue, Rank
from gpuledger.core.scheduler.notes.quota_waits import QuotaWaits
from gpuledger.core.state.queue import Line, Waiter
from gpuledger.core.state.sparse import drop_member
from gpuledger.core.steps import Steps, chunks

LINES_PER_NODE = 16  # that can keep one node, each with a different `need_of`

# Work on the queue. It yields None after a step, or facts, which are applied before it resumes.
Work = Iterator[list[Fact] | None]


class Offer:
    """Room or quota that has come free, on its way down the queue."""

    def __init__(self) -> None:
        self.nodes: dict[str, None] = {}
        self.accounts: dict[Account, None] = {}
        self.is_everything = False  # every line may fit now, on any node
        self.unkept: set[str] = set()  # the nodes on offer that a line has stopped keeping
        self.reached: Rank | None = None  # every line up to this rank has had the offer
        self.late_lines: list[Line] = []  # lines that joined after the offer began
        self.work: Work | None = None

    def restart(self) -> None:
        self.reached, self.work, self.late_lines = None, None, []

    def covers(self, node: str, accounts: Iterable[Account]) -> bool:
        return (
            self.is_everything
            or node in self.nodes
            or any(map(self.accounts.__contains__, accounts))
        )


class EarliestStart(NamedTuple):
    """When a waiter can start on a node that it keeps. None is never, as far as anyone can tell."""

    known: datetime | None  # once the claims that have a time limit have reached it
    at_best: datetime | None  # if the claims with no limit ended right now


class FailedSearch(NamedTuple):
    """A search found no victims. Only a changed node, or a `blocked` one, can alter that."""

    version: int
    blocked: tuple[str, ...]


class SchedulerNotes:
    def __init__(self, queue: OrderedQueue) -> None:
        self._queue = queue
        self.now = EPOCH  # the time of the current step, for work that has paused
        self.version = 0  # counts the changes to nodes
        self._changed_at: dict[str, int] = {}  # node -> version, the newest last
        self.quota_waits = QuotaWaits()
        # Tasks being released, by owner and name: their waiters must not start.
        self.ending_tasks = Counter[tuple[str, str]]()
        # The jobs to move on, in order, each with the indexes of its attempts that have changed.
        self.changed_jobs = OrderedDict[str, dict[int, None]]()
        self.deciding: str | None = None  # the waiter that the last step was for
        self.errors: list[Exception] = []  # that set waiters aside, and are yet to be logged
        self.reset()

    def reset(self) -> None:
        """Forget the notes. The first offer and the first sweep make them again."""
        self._clear()
        self.note_anything_may_fit()

    def _clear(self) -> None:
        self.offers: list[Offer] = []  # at most two: the older finishes, the newer collects
        self._queue.is_order_frozen = False
        # There is urgent work that has not had its first few steps.
        self.has_new_work = bool(self.changed_jobs)
        self.to_examine: dict[Line, Work | None] = {}  # with the examination, once it has begun
        self._unranked: dict[Line, None] = {}  # lines to examine that are not yet in the heap
        self._examination_order: list[tuple[Rank, int, Line]] = []
        self.deferred: dict[Line, None] = {}  # to examine again once an offer has ended
        self.sweep: Work | None = None
        self.line_in_sweep: Line | None = None  # cleared if `examine_soon` takes it over
        self.sweep_is_due = True
        self.swept_at: datetime | None = None  # when a sweep last ended, or the first began
        self.kept: dict[Line, tuple[str, ...]] = {}  # the nodes that each line waits to empty
        self._lines_keeping: dict[str, list[Line]] = {}  # by node: see `_start_keeping`
        self._kept_in_force: dict[Line, dict[str, None]] = {}  # `_lines_keeping`, by line
        self.starts: dict[str, dict[str, EarliestStart]] = {}  # by node and waiter
        self.wholly_kept: dict[str, tuple[Waiter, EarliestStart]] = {}  # no free GPU to spare
        self.nodes_short: dict[Line, int] = {}  # how many nodes a gang's last search lacked
        self.failed_searches: dict[object, FailedSearch] = {}

    @property
    def has_urgent_work(self) -> bool:
        """Whether there is urgent work: a job that has changed, an offer or an examination."""
        return bool(self.changed_jobs or self.offers or self.to_examine)

    def note_job_change(self, job: str, indexes: Iterable[int]) -> None:
        self.changed_jobs.setdefault(job, {}).update(dict.fromkeys(indexes))
        self.has_new_work = True

    def note_change(self, nodes: Iterable[str]) -> None:
        """Drop what was cached about these nodes."""
        self.version += 1
        for node in nodes:
            self._changed_at.pop(node, None)
            self._changed_at[node] = self.version
            if self.starts.pop(node, None):
                self.wholly_kept.pop(node, None)
        self.sweep_is_due = True

    def note_room(self, nodes: Collection[str]) -> None:
        """A waiter that did not fit these nodes may fit now."""
        self.note_change(nodes)
        if nodes and self._queue.waiting:
            self._open_offer().nodes.update(dict.fromkeys(nodes))

    def note_quota_freed(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            if account in self._queue.firsts_by_account:
                self._open_offer().accounts[account] = None

    def note_anything_may_fit(self) -> None:
        self.sweep_is_due = True
        if self._queue.waiting:
            self._open_offer().is_everything = True

    def note_arrival(self, waiter: Waiter) -> None:
        if self._queue.first(waiter.line) is waiter:
            self.examine_soon(waiter.line)
            for offer in self.offers:
                if waiter.inherits_age:  # it may rank ahead of the lines that have had the offer
                    offer.restart()
                offer.late_lines += [waiter.line] if offer.work else []
        self.sweep_is_due = True

    def note_promotion(self, waiter: Waiter) -> None:
        """The waiter keeps more nodes now, and may outrank those that kept its nodes from it."""
        self.note_room(self.kept.get(waiter.line, ()))
        self.examine_soon(waiter.line)

    def note_departure(self, waiter: Waiter) -> None:
        line = waiter.line
        self.note_quota_freed(self.quota_waits.note_departure(waiter))
        if not self._queue.waiting:
            self._clear()
            return
        kept = self._kept_in_force.get(line, {})
        self._offer_unkept(kept)
        if line in self._queue.lines:
            if waiter.position < self._queue.first(line).position:
                self.examine_soon(line)
            return
        for node in list(kept):
            self._stop_keeping(line, node)
        for by_line in self.kept, self.to_examine, self._unranked, self.deferred, self.nodes_short:
            by_line.pop(line, None)

    def has_changed(self, node: str, version: int) -> bool:
        return self._changed_at.get(node, 0) > version

    def changed_since(self, version: int) -> list[str]:
        changed_at = self._changed_at
        return list(takewhile(lambda node: changed_at[node] > version, reversed(changed_at)))

    def is_owed_to_line_ahead(
        self, node: str, accounts: Iterable[Account], rank: Rank | None, own: Offer | None
    ) -> bool:
        """Whether a line ahead of this rank has yet to be offered the node's room, or the quota."""
        if not self._queue.firsts:
            return False
        front, offers = self._queue.firsts[0], self.offers
        if own and own.covers(node, accounts):  # only a newer offer can bring more of its room
            offers = offers[offers.index(own) + 1 :]
        return any(
            offer.covers(node, accounts) and (rank is None or (offer.reached or front) < rank)
            for offer in offers
        )

    def examine_soon(self, line: Line) -> None:
        """Have the line examined. An examination that is under way starts again."""
        self.to_examine[line], self.has_new_work = None, True
        self._unranked[line] = None
        if line == self.line_in_sweep:  # two searches at once would each take their own victims
            self.line_in_sweep = None

    def next_to_examine(self) -> Line | None:
        """The line that ranks highest. None if this step was spent on ordering the lines."""
        queue, order = self._queue, self._examination_order
        for _ in range(min(32, len(self._unranked))):
            if (line := self._unranked.popitem()[0]) in self.to_examine:
                heappush(order, (queue.rank(queue.first(line)), id(line), line))
        if not order:
            return None
        rank, _, line = order[0]
        if line in self.to_examine and rank.claim in queue.lines[line]:
            return line
        heappop(order)
        return None

    def waiters_keeping(self, node: str, ahead_of: Rank | None) -> Iterator[Waiter]:
        """The first waiter of each line that keeps the node. With `ahead_of`, only those ahead."""
        for line in self._lines_keeping.get(node, ()):
            waiter = self._queue.first(line)
            if ahead_of is None or self._queue.rank(waiter) < ahead_of:
                yield waiter

    def keep(self, line: Line, nodes: tuple[str, ...]) -> Steps[None]:
        """Make these the nodes that the line keeps, and offer those that it gives up."""
        if nodes:
            self.kept[line] = nodes
        else:
            self.kept.pop(line, None)
        wanted = set(nodes)
        for some in chunks([n for n in self._kept_in_force.get(line, ()) if n not in wanted], 32):
            for node in some:
                self._stop_keeping(line, node)
            self._offer_unkept(some)
            yield
        for some in chunks([n for n in nodes if n not in self._kept_in_force.get(line, ())], 4):
            for node in some:
                self._start_keeping(line, node)
            yield

    def keep_again(self, line: Line, nodes: set[str]) -> Steps[None]:
        """Let the line keep nodes that a line ahead of it, with the same need, has given up."""
        for some in chunks([node for node in self.kept.get(line, ()) if node in nodes], 4):
            for node in some:
                self._start_keeping(line, node)
            yield

    def _offer_unkept(self, nodes: Collection[str]) -> None:
        self.note_room(nodes)
        if nodes:
            self.offers[-1].unkept.update(nodes)

    def _start_keeping(self, line: Line, node: str) -> None:
        queue, before = self._queue, self._lines_keeping.get(node, [])
        if line in before:
            return
        ranked = sorted([*before, line], key=lambda each: queue.rank(queue.first(each)))
        # Of lines with the same need only the first is listed: it blocks all that the others would.
        firsts = {need_of(each[1]): each for each in reversed(ranked)}
        keeping = [each for each in ranked if firsts[need_of(each[1])] is each][:LINES_PER_NODE]
        if line in keeping:
            for displaced in [each for each in before if each not in keeping]:
                self._stop_keeping(displaced, node)
            self._lines_keeping[node] = keeping
            self._kept_in_force.setdefault(line, {})[node] = None
            self.note_change([node])

    def _stop_keeping(self, line: Line, node: str) -> None:
        if node in self._kept_in_force.get(line, ()):
            drop_member(self._kept_in_force, line, node)
            self._lines_keeping[node].remove(line)

    def _open_offer(self) -> Offer:
        """The offer that collects new room. It restarts, so the queue's front is asked first."""
        if not self.offers or (len(self.offers) == 1 and self.offers[0].work):
            self.offers.append(Offer())
        offer, self.has_new_work = self.offers[-1], True
        offer.restart()
        return offer


def need_of(demand: Demand) -> tuple[object, ...]:
    """What a demand needs of one node, leaving out its owner, priority and duration."""
    size = demand.count, demand.share_milli, demand.card_terms
    return size, demand.mixed_models, demand.uuids, demand.resources, demand.project
