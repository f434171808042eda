"""SQLite: one file for one machine, with a file lock for the leader."""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiosqlite
from sqlalchemy import URL, Table
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from gpuledger.core.log.chain import GENESIS, Entry, Head
from gpuledger.store.database import (
    Appender,
    Database,
    Fenced,
    Misconfigured,
    NotLeader,
    Unavailable,
)

BUSY_SECONDS = 5

_READ_LOG = """
    SELECT position, CAST(hash AS BLOB), CAST(body AS BLOB) FROM events
    WHERE position > ? AND position <= ? ORDER BY position LIMIT ?
"""


class Sqlite(Database):
    driver_errors = (sqlite3.Error,)
    code_point_order = "BINARY"

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = str(self.path)
        self._write_lock = asyncio.Lock()
        self._last_stat: os.stat_result | None = None
        url = URL.create("sqlite+aiosqlite", database=self.name)
        super().__init__(create_async_engine(url, connect_args={"timeout": BUSY_SECONDS}))

    @asynccontextmanager
    async def lead(self, *, serving: bool = False) -> AsyncIterator[Appender]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = self.path.with_name(self.path.name + ".lock")
            lock.touch(0o600)
            if not self.path.exists():  # touch closes a descriptor, which drops SQLite's locks
                self.path.touch(0o600)
        except OSError as error:
            raise Misconfigured(f"cannot use {self.name}: {error.strerror}") from None
        with lock.open() as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NotLeader(f"another gpuledger leads on {self.name}") from None
            await self._forget_replaced_file()
            with self.translated():
                connection = await aiosqlite.connect(
                    self.path, isolation_level=None, timeout=BUSY_SECONDS
                )
            try:
                await self._make_durable(connection)
                self._last_stat = self.path.stat()
                yield _Appender(self, connection)
            finally:
                await connection.close()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection]:
        with self.translated():
            async with self.writing(), self._engine.begin() as connection:
                await connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection

    async def insert(
        self, connection: AsyncConnection, table: Table, rows: Sequence[tuple[Any, ...]]
    ) -> None:
        if rows:
            names, marks = ", ".join(table.c.keys()), ", ".join("?" * len(table.c))
            statement = f"INSERT INTO {table.name} ({names}) VALUES ({marks})"
            await connection.exec_driver_sql(statement, list(rows))

    async def entries(self, after: int, upto: int, limit: int) -> list[Entry]:
        async with self.reading() as connection:
            driver = await self.driver(connection)
            rows = await driver.execute_fetchall(_READ_LOG, (after, upto, limit))
        # SQLite does not enforce column types. A body that is not UTF-8 must fail as a bad hash.
        return [Entry(at, hash_, body.decode(errors="replace")) for at, hash_, body in rows]

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Queue this process's writers on a lock, since SQLite would make them sleep and poll.

        This also detects a backup copied or moved over the file, which SQLite does not notice.
        """
        async with self._write_lock:
            before, now = self._last_stat, self.path.stat()
            if before and (before.st_ino, before.st_mtime_ns) != (now.st_ino, now.st_mtime_ns):
                raise Unavailable(f"{self.name} was replaced or overwritten")
            try:
                yield
            finally:
                if (after := self.path.stat()).st_ino == now.st_ino:
                    self._last_stat = after

    async def _forget_replaced_file(self) -> None:
        """Close pooled connections and, if the file was replaced, delete the old one's WAL."""
        await self._engine.dispose()
        if self._last_stat and self._last_stat.st_ino != self.path.stat().st_ino:
            for suffix in ("-wal", "-shm"):  # or the old file's pages are laid over the new one
                Path(self.name + suffix).unlink(missing_ok=True)
        self._last_stat = None

    async def _make_durable(self, connection: aiosqlite.Connection) -> None:
        with self.translated():
            try:
                await connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorname == "SQLITE_NOTADB":
                    raise Misconfigured(f"{self.name} is not an SQLite database") from None
                raise


class _Appender:
    def __init__(self, database: Sqlite, connection: aiosqlite.Connection) -> None:
        self._database = database
        self._connection = connection

    async def append(self, after: Head, entries: Sequence[Entry]) -> None:
        with self._database.translated():
            async with self._database.writing():
                await self._connection.execute("BEGIN IMMEDIATE")
                try:
                    await self._check_head(after)
                    await self._connection.executemany(
                        "INSERT INTO events (position, hash, body) VALUES (?, ?, ?)", entries
                    )
                    await self._connection.commit()
                except Exception:
                    await self._connection.rollback()
                    raise

    async def confirm(self, head: Head) -> None:
        with self._database.translated():
            async with self._database.writing():
                await self._check_head(head)

    async def keep_alive(self) -> None:
        pass  # a file lock cannot be taken from its holder

    async def tidy_up(self) -> None:
        with self._database.translated():
            async with self._database.writing():
                # Empty the WAL, so that the main file is the whole ledger. Do not wait for readers.
                await self._connection.executescript(
                    "PRAGMA busy_timeout=0; PRAGMA wal_checkpoint(TRUNCATE);"
                    f"PRAGMA busy_timeout={BUSY_SECONDS * 1000}"
                )

    async def _check_head(self, head: Head) -> None:
        # Read the file, not cached pages: `writing` misses a backup copied over it during a write.
        await self._connection.execute_fetchall("PRAGMA shrink_memory")
        rows = await self._connection.execute_fetchall(
            "SELECT position, hash FROM events ORDER BY position DESC LIMIT 1"
        )
        if tuple(next(iter(rows), GENESIS)) != head:
            raise Fenced(head)
