"""The leader's notes on the queue. They follow from the state, so a new leader makes them anew."""

from collections import deque
from collections.abc import Iterable, Iterator

from gpuledger.core.demand import Demand
from gpuledger.core.scheduling.queue import Line, Queue, Rank, Waiter
from gpuledger.core.scheduling.quota_waits import QuotaWaits

KEEPERS_PER_NODE = 16  # each with a need of its own


class Plan:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.changed: dict[str, None] = {}  # nodes that the queue has yet to be offered
        self.newcomer: str | None = None  # a waiter that has yet to be examined
        self.unseen_from: Rank | None = None  # from here on, lines have not had the last offer
        self.sweep: deque[tuple[Line, bool]] = deque()  # lines still to examine, and if to borrow
        self.sweep_is_due = True
        self.kept: dict[Line, tuple[str, ...]] = {}  # the nodes that each line waits to empty
        self.quota_waits = QuotaWaits()
        self._keepers: dict[str, list[Line]] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._queue.waiting and (self.changed or self.newcomer))

    def note_change(self, nodes: Iterable[str]) -> None:
        if self._queue.waiting:
            self.changed.update(dict.fromkeys(nodes))
        self.sweep_is_due = True

    def keepers(self, node: str, ahead_of: Rank | None) -> Iterator[Waiter]:
        """Without a rank, all of them."""
        for line in self._keepers.get(node, ()):
            waiter = self._queue.first(line)
            if ahead_of is None or self._queue.rank(waiter) < ahead_of:
                yield waiter

    def keep(self, line: Line, nodes: tuple[str, ...]) -> None:
        let_go = [node for node in self.kept.pop(line, ()) if node not in nodes]
        for node in let_go:
            if line in (keepers := self._keepers.get(node, [])):
                keepers.remove(line)
                self.note_change([node])
        if nodes:
            self.kept[line] = nodes
        for node in nodes:
            keepers = self._keepers.setdefault(node, [])
            if line not in keepers:
                keepers.append(line)
                keepers.sort(key=lambda each: self._queue.rank(self._queue.first(each)))
                # Whoever is behind a keeper is behind the first that needs the same.
                firsts = {_need(each[1]): each for each in reversed(keepers)}.values()
                keepers[:] = [each for each in keepers if each in firsts][:KEEPERS_PER_NODE]

    def note_departure(self, waiter: Waiter) -> None:
        self.quota_waits.note_departure(waiter)
        self.note_change(self.kept.get(waiter.line, ()))
        if waiter.line not in self._queue.lines:
            self.keep(waiter.line, ())
        if not self._queue.waiting:
            self.changed, self.newcomer, self.unseen_from = {}, None, None
            self.sweep.clear()


def _need(demand: Demand) -> tuple[object, ...]:
    """What it wants of a node, whenever and for whomever."""
    size = demand.count, demand.share_milli, demand.gpu_memory_mib
    return size, demand.models, demand.mixed_models, demand.uuids, demand.resources, demand.project
