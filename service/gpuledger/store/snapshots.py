"""Saving and finding snapshots. All are kept, since time travel starts from them too."""

import asyncio
import logging
import zlib

import msgspec
from sqlalchemy import delete, func, select

from gpuledger.core import snapshot
from gpuledger.core.chain import Head
from gpuledger.core.snapshot import Snapshot
from gpuledger.store.database import Database
from gpuledger.store.schema import events, snapshots

logger = logging.getLogger(__name__)


async def save(database: Database, head: Head, taken: Snapshot) -> None:
    body = await asyncio.to_thread(zlib.compress, msgspec.msgpack.encode(taken), 1)
    async with database.transaction() as connection:
        await connection.execute(delete(snapshots).where(snapshots.c.position == head.position))
        await database.insert(connection, snapshots, [(*head, snapshot.VERSION, body)])


async def newest(database: Database, upto: int) -> tuple[Head, Snapshot] | None:
    """The newest snapshot at or before `upto` that is whole and belongs to this log."""
    logged_hash = select(events.c.hash).where(events.c.position == snapshots.c.position)
    query = (
        select(snapshots.c.position, snapshots.c.hash, snapshots.c.body)
        .add_columns(logged_hash.scalar_subquery())
        .where(snapshots.c.version == snapshot.VERSION)
        .order_by(snapshots.c.position.desc())
        .limit(1)
    )
    while rows := await database.fetch(query.where(snapshots.c.position <= upto)):
        position, hash_, body, logged = rows[0]
        try:
            if hash_ != logged:
                raise ValueError("it is of another log")
            # zlib's own checksum catches damage that would still parse.
            taken = msgspec.msgpack.decode(zlib.decompress(body), type=Snapshot)
            if taken.position != position:
                raise ValueError(f"it holds position {taken.position}")
        except (zlib.error, msgspec.DecodeError, ValueError, TypeError) as error:
            details = {"position": position, "reason": str(error)}
            logger.warning("skipping a damaged snapshot", extra=details)
            upto = position - 1
        else:
            return Head(position, hash_), taken
    return None


async def last_position(database: Database, upto: int) -> int:
    usable = (snapshots.c.position <= upto, snapshots.c.version == snapshot.VERSION)
    rows = await database.fetch(select(func.max(snapshots.c.position)).where(*usable))
    return rows[0][0] or 0
