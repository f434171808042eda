"""Reaching into a database of either kind, as its administrator could."""

import sqlite3
from contextlib import asynccontextmanager, closing

import asyncpg

from gpuledger.store import restore
from gpuledger.store.connect import database_at


@asynccontextmanager
async def opened(url):
    database = database_at(url, None)
    try:
        yield database
    finally:
        await database.close()


async def load(url, entries):
    async with opened(url) as database:
        await restore.load(database, [entries])
        await restore.rebuild(database)


async def sql(url, statement):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection, connection:
            return connection.execute(statement).fetchall()
    connection = await asyncpg.connect(url)
    try:
        return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()


async def drop_guards(url):
    if url.startswith("sqlite"):
        for trigger in ("events_no_update", "events_no_delete"):
            await sql(url, f"DROP TRIGGER {trigger}")
    else:
        await sql(url, "DROP TRIGGER events_append_only ON events")
