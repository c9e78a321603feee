"""Running SQL on pools of connections to PostgreSQL."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import psycopg
import sqlalchemy
from psycopg.pq.abc import PGresult
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from slotwise.db.connections import Connections, DriverConnection
from slotwise.db.pipeline import Bound, Pipeline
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

# It would print a traceback each time that it can't tidy up on a broken connection.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


def is_statement_fault(error: Exception) -> bool:
    """Whether the work itself failed, and not the database."""
    return not isinstance(error, OUTAGE_ERRORS)


_BEGIN: Bound = ("BEGIN", ())
_COMMIT: Bound = ("COMMIT", ())
_ROLLBACK: Bound = ("ROLLBACK", ())

_POOL_WAIT_SECONDS = 30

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


async def _open(connections: Connections, settings: dict[str, str]) -> DriverConnection:
    connection = await connections.open()
    wanted = _COMMON_SETTINGS | settings
    try:
        await connection.execute("; ".join(f"SET {name} = '{to}'" for name, to in wanted.items()))
    except BaseException:
        await connection.close()
        raise
    return connection


class SqlConnection:
    """A connection that runs raw SQL, as SQLAlchemy is slow for hot paths."""

    def __init__(self, pipeline: Pipeline, in_transaction: bool = False) -> None:
        self._pipeline = pipeline
        self._in_transaction = in_transaction
        self._commits_next = False

    async def _run(self, sql: str, values: Sequence[object]) -> PGresult:
        """BEGIN travels with a transaction's first statement, and COMMIT may with its last."""
        before = [_BEGIN] if self._in_transaction and self._pipeline.is_idle else []
        after = [_COMMIT] if self._commits_next else []
        return (await self._pipeline.round_trip([*before, (sql, values), *after]))[len(before)]

    def commit_with_next(self) -> None:
        """Saves a round trip, when the next statement is known to be the transaction's last."""
        self._commits_next = self._in_transaction

    async def execute(self, statement: Statement, /, **parameters: object) -> int:
        """Returns how many rows the statement changed or found."""
        return (await self._run(statement.sql, statement.bind(parameters))).command_tuples or 0

    async def fetch(self, query: Query[RowT], /, **parameters: object) -> list[RowT]:
        return await self.fetch_bound(query, query.sql, query.bind(parameters))

    async def fetch_bound(
        self, query: Query[RowT], sql: str, values: Sequence[object]
    ) -> list[RowT]:
        """Runs SQL that `Writes` has joined and bound, and that gives the rows of `query`."""
        result = await self._run(sql, values)
        decode = query.decode or query.match_columns(
            [(result.fname(column) or b"").decode() for column in range(result.nfields)]
        )
        return list(decode(self._pipeline.rows_of(result)))


class Database:
    """Two pools of connections, so that no listing or report can hold up the flow of tasks.

    `fetch`, `execute` and `transaction` are for statements that find their rows by an index, such
    as `key = ANY(...)`. `report` is for SQLAlchemy queries that the planner should think about.
    """

    def __init__(self, url: str, connections: int = 6) -> None:
        self.url = url
        self.connections = Connections(url)
        self.storage = StorageProbe(self.connections)
        self._idle: list[Pipeline] = []
        self._unborrowed = asyncio.Semaphore(connections)
        self._closings = 0
        self._reports = create_async_engine(
            "postgresql+psycopg://",
            async_creator=self._open_for_reports,
            pool_size=2,
            max_overflow=2,
            pool_pre_ping=True,
        )

    async def _open_for_reports(self) -> DriverConnection:
        connection = await _open(self.connections, _REPORT_SETTINGS)
        connection.prepare_threshold = None
        await connection.set_autocommit(False)
        return connection

    async def _wait_for_turn(self) -> None:
        try:
            async with asyncio.timeout(_POOL_WAIT_SECONDS):
                await self._unborrowed.acquire()
        except TimeoutError:
            raise psycopg.OperationalError("every connection has stayed busy") from None

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[Pipeline]:
        await (self._wait_for_turn() if self._unborrowed.locked() else self._unborrowed.acquire())
        pipeline, closings, read_only = None, self._closings, False
        try:
            if self._idle:
                pipeline = self._idle.pop()
            else:
                pipeline = Pipeline(await _open(self.connections, _KEYED_SETTINGS))
            yield pipeline
        except psycopg.errors.DiskFull:
            self.storage.note_full_disk()
            raise
        except psycopg.errors.ReadOnlySqlTransaction:
            # A connection can stay read-only after its database has stopped being so.
            read_only = True
            raise
        finally:
            self._unborrowed.release()
            if pipeline:
                if read_only or pipeline.connection.broken:
                    # The other connections have most likely met the same fate.
                    await self._close_keyed()
                if closings == self._closings and pipeline.is_idle and not pipeline.is_worn_out:
                    self._idle.append(pipeline)
                else:
                    await pipeline.connection.close()

    async def _close_keyed(self) -> None:
        """Closes the idle connections now, and the borrowed ones when they come back."""
        self._closings += 1
        while self._idle:
            await self._idle.pop().connection.close()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[SqlConnection]:
        async with self._borrow() as pipeline:
            try:
                yield SqlConnection(pipeline, in_transaction=True)
            except OUTAGE_ERRORS:
                raise
            except Exception:
                if not pipeline.is_idle:
                    await pipeline.round_trip([_ROLLBACK])
                raise
            if not pipeline.is_idle:
                await pipeline.round_trip([_COMMIT])

    async def execute(self, statement: Statement, /, **parameters: object) -> int:
        """Runs one statement, which commits by itself, and counts the rows it changed or found."""
        async with self._borrow() as pipeline:
            return await SqlConnection(pipeline).execute(statement, **parameters)

    async def fetch(self, query: Query[RowT], /, **parameters: object) -> list[RowT]:
        return await self.fetch_bound(query, query.sql, query.bind(parameters))

    async def fetch_bound(
        self, query: Query[RowT], sql: str, values: Sequence[object]
    ) -> list[RowT]:
        async with self._borrow() as pipeline:
            return await SqlConnection(pipeline).fetch_bound(query, sql, values)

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
        await self._close_keyed()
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
