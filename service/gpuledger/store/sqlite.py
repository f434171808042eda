"""SQLite: one file for one machine, with a file lock for the leader."""

import asyncio
import fcntl
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiosqlite
from sqlalchemy import URL, Table
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from gpuledger.core.chain import GENESIS, Entry, Head
from gpuledger.store.database import (
    READ_LOG,
    Appender,
    Database,
    Fenced,
    Misconfigured,
    NotLeader,
    Unavailable,
)

BUSY_SECONDS = 5


class Sqlite(Database):
    driver_errors = (sqlite3.Error,)

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = str(self.path)
        # SQLite makes a second writer sleep and poll, so ours take turns here instead.
        self.turn = asyncio.Lock()
        url = URL.create("sqlite+aiosqlite", database=self.name)
        super().__init__(create_async_engine(url, connect_args={"timeout": BUSY_SECONDS}))

    @asynccontextmanager
    async def lead(self) -> AsyncIterator[Appender]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = self.path.with_name(self.path.name + ".lock")
            lock.touch(0o600)
            if not self.path.exists():  # closing any descriptor would drop SQLite's own locks
                self.path.touch(0o600)
        except OSError as error:
            raise Misconfigured(f"cannot use {self.name}: {error.strerror}") from None
        with lock.open() as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NotLeader(f"another gpuledger leads on {self.name}") from None
            await self._engine.dispose()  # pooled connections may be to a file since replaced
            with self.translated():
                connection = await aiosqlite.connect(
                    self.path, isolation_level=None, timeout=BUSY_SECONDS
                )
            try:
                await self._make_durable(connection)
                yield _Appender(self, connection)
            finally:
                await connection.close()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection]:
        with self.translated():
            async with self.turn, self._engine.begin() as connection:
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
            rows = await driver.execute_fetchall(READ_LOG.format(*"???"), (after, upto, limit))
        return list(map(Entry._make, rows))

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
        self._inode = database.path.stat().st_ino

    async def append(self, after: Head, entries: Sequence[Entry]) -> None:
        with self._database.translated():
            async with self._database.turn:
                await self._connection.execute("BEGIN IMMEDIATE")
                try:
                    await self.confirm(after)
                    await self._connection.executemany(
                        "INSERT INTO events (position, hash, body) VALUES (?, ?, ?)", entries
                    )
                    await self._connection.commit()
                except Exception:
                    await self._connection.rollback()
                    raise

    async def confirm(self, head: Head) -> None:
        with self._database.translated():
            if self._database.path.stat().st_ino != self._inode:
                # Our connection would go on writing to a file that nobody can open.
                raise Unavailable(f"{self._database.name} was replaced")
            rows = await self._connection.execute_fetchall(
                "SELECT position, hash FROM events ORDER BY position DESC LIMIT 1"
            )
        if tuple(next(iter(rows), GENESIS)) != head:
            raise Fenced(head)
