"""Changes to counters and indexes that leave no empty entry.

Otherwise they would grow with every owner, task or GPU that was ever seen.
"""

from collections import Counter
from typing import TypeVar

K = TypeVar("K")
M = TypeVar("M")
V = TypeVar("V")


def add_count(counter: Counter[K], key: K, amount: int) -> None:
    counter[key] += amount
    if not counter[key]:
        del counter[key]


def drop_member(index: dict[K, dict[M, V]], key: K, member: M) -> None:
    members = index[key]
    del members[member]
    if not members:
        del index[key]
