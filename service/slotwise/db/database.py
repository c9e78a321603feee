"""Running SQL on pools of connections to PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

import psycopg
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from slotwise.db.connections import Connections, DriverConnection
from slotwise.db.statements import Query, RowT, Statement
from slotwise.db.storage import StorageProbe

OUTAGE_ERRORS = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
    sqlalchemy.exc.OperationalError,
    sqlalchemy.exc.InterfaceError,
    sqlalchemy.exc.TimeoutError,
)
"""Failures that say nothing about the statement, which may work later. It may have committed."""


def is_statement_fault(error: Exception) -> bool:
    """Whether the work itself failed, and not the database."""
    return not isinstance(error, OUTAGE_ERRORS)


_BEGIN, _COMMIT, _ROLLBACK = map(Statement, ("BEGIN", "COMMIT", "ROLLBACK"))

_COMMON_SETTINGS = {
    # Bounds how long a frozen process can keep its row locks.
    "idle_in_transaction_session_timeout": "5s",
    "jit": "off",
}

# A queue's tables go from empty to huge between two runs of ANALYZE, and a plan that was cached
# while they were empty would scan them whole. So these statements are made to use their indexes.
_KEYED_SETTINGS = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "plan_cache_mode": "force_generic_plan",
}

_REPORT_SETTINGS = {"statement_timeout": "120s", "idle_in_transaction_session_timeout": "60s"}


def _engine(
    connections: Connections, settings: dict[str, str], prepare: bool, **options: Any
) -> AsyncEngine:
    async def open_connection() -> DriverConnection:
        connection = await connections.open()
        wanted = _COMMON_SETTINGS | settings
        await connection.execute("; ".join(f"SET {name} = '{to}'" for name, to in wanted.items()))
        connection.prepare_threshold = 0 if prepare else None
        await connection.set_autocommit(prepare)
        return connection

    return create_async_engine("postgresql+psycopg://", async_creator=open_connection, **options)


class SqlConnection:
    """A connection that runs SQL on the driver itself, as SQLAlchemy is slow for hot paths."""

    def __init__(self, connection: DriverConnection) -> None:
        self._cursor = connection.cursor(binary=True)

    async def execute(self, statement: Statement, /, **parameters: object) -> int:
        """Returns how many rows the statement changed or found."""
        await self._cursor.execute(statement.sql, statement.bind(parameters))
        return self._cursor.rowcount

    async def execute_bound(self, sql: str, values: Sequence[object]) -> None:
        """Runs statements that `Writes` has already bound and joined."""
        await self._cursor.execute(sql, values)

    async def fetch(self, query: Query[RowT], /, **parameters: object) -> list[RowT]:
        cursor = await self._cursor.execute(query.sql, query.bind(parameters))
        decode = query.decode or query.match_columns([c.name for c in cursor.description or ()])
        return list(decode(await cursor.fetchall()))


class Database:
    """Two pools of connections, so that no listing or report can hold up the flow of tasks.

    `fetch`, `execute` and `transaction` are for statements that find their rows by an index, such
    as `key = ANY(...)`. `report` is for SQLAlchemy queries that the planner should think about.
    """

    def __init__(self, url: str, connections: int = 6) -> None:
        self.url = url
        self.connections = Connections(url)
        self.storage = StorageProbe(self.connections)
        self._keyed = _engine(
            self.connections,
            _KEYED_SETTINGS,
            prepare=True,
            pool_size=connections,
            max_overflow=0,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            isolation_level="AUTOCOMMIT",
        )
        self._reports = _engine(
            self.connections,
            _REPORT_SETTINGS,
            prepare=False,
            pool_size=2,
            max_overflow=2,
            pool_pre_ping=True,
        )

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[SqlConnection]:
        pooled = await self._keyed.raw_connection()
        connection = cast(DriverConnection, pooled.driver_connection)
        read_only = False
        try:
            yield SqlConnection(connection)
        except psycopg.errors.DiskFull:
            self.storage.note_full_disk()
            raise
        except psycopg.errors.ReadOnlySqlTransaction:
            # A connection can stay read-only after its database has stopped being so.
            read_only = True
            raise
        finally:
            if (
                read_only
                or connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE
            ):
                others_too = read_only or connection.broken
                await connection.close()
                await sqlalchemy.util.greenlet_spawn(pooled.invalidate)
                if others_too:
                    # The idle connections have most likely met the same fate.
                    await self._keyed.dispose()
            else:
                pooled.close()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[SqlConnection]:
        async with self._borrow() as connection:
            await connection.execute(_BEGIN)
            try:
                yield connection
            except OUTAGE_ERRORS:
                raise
            except Exception:
                await connection.execute(_ROLLBACK)
                raise
            await connection.execute(_COMMIT)

    async def execute(self, statement: Statement, /, **parameters: object) -> int:
        """Runs one statement, which commits by itself, and counts the rows it changed or found."""
        async with self._borrow() as connection:
            return await connection.execute(statement, **parameters)

    async def execute_bound(self, sql: str, values: Sequence[object]) -> None:
        async with self._borrow() as connection:
            await connection.execute_bound(sql, values)

    async def fetch(self, query: Query[RowT], /, **parameters: object) -> list[RowT]:
        async with self._borrow() as connection:
            return await connection.fetch(query, **parameters)

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[AsyncConnection]:
        """A SQLAlchemy connection in a transaction."""
        async with self._reports.begin() as connection:
            yield connection

    async def report(self, query: sqlalchemy.Executable) -> Sequence[Any]:
        async with self.reporting() as connection:
            return (await connection.execute(query)).all()

    async def close(self) -> None:
        self.storage.close()
        await self._keyed.dispose()
        await self._reports.dispose()


@asynccontextmanager
async def watched_database(url: str) -> AsyncIterator[Database]:
    """A database for a long-running role, which notices a silent server and follows a new one."""
    database = Database(url)
    watching = asyncio.create_task(database.connections.watch())
    try:
        yield database
    finally:
        watching.cancel()
        await asyncio.wait([watching])
        await database.close()
