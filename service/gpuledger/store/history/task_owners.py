"""Counts a task name's claims by owner, since two people's `train` are two tasks."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select

from gpuledger.core.state.packed import from_us
from gpuledger.store.database import Database
from gpuledger.store.schema import claims


class TaskOwner(NamedTuple):
    name: str
    claims: int
    live: int
    last_asked_at: datetime


async def owners(database: Database, task: str) -> list[TaskOwner]:
    """Who has used this task name: owners with a live claim first, then the most recent."""
    ended, last_us = func.count(claims.c.released_us), func.max(claims.c.reserved_us)
    query = select(claims.c.owner, func.count(), ended, last_us).where(claims.c.task == task)
    found = [
        TaskOwner(owner, count, count - ended, from_us(last_us))
        for owner, count, ended, last_us in await database.fetch(query.group_by(claims.c.owner))
    ]
    return sorted(found, key=lambda each: (each.live > 0, each.last_asked_at), reverse=True)
