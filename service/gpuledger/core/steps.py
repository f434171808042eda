"""Work that can pause, so that no large job holds the service's one thread for long.

A function whose work grows with the fleet or the queue is a generator. It yields None after each
step of bounded work, such as one node, and its caller may let other requests in before it resumes.
So the state can change at any yield: iterate over copies, and check a result before acting on it.
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[None, None, T]


class Unfinished(Exception):
    """The work needs more steps than it was given. Nothing has changed."""


def finish(steps: Steps[T], most: int | None = None) -> T:
    """Run the steps with no pause, and return their result. Raises Unfinished after `most`."""
    taken = 0
    try:
        while most is None or taken < most:
            next(steps)
            taken += 1
    except StopIteration as end:
        result: T = end.value
        return result
    raise Unfinished


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Group items, for work in which one item is too little to be a step."""
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk
