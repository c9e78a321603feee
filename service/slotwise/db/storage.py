"""Finding out whether PostgreSQL can store work just now, and if not, why."""

import asyncio
import time
from contextlib import suppress

import psycopg
import sqlalchemy

from slotwise.common.units import format_duration
from slotwise.db.connections import Connections

NOT_ANSWERING = "the database is not answering"
_DISK_FULL = "the database's disk is full"
_READ_ONLY = "the database is read-only"
_ON_STANDBY = "the database's address leads to a standby, not to the primary"
_NO_CONNECTIONS = "the database has no free connections"
_NOT_COMMITTING = "the database does not commit; is its disk stuck, or a synchronous standby down?"

_REUSE_SECONDS = 1.0
_PATIENCE_SECONDS = 3.5
_LEAST_PATIENCE_SECONDS = 0.5
_DISK_FULL_SECONDS = 10.0

# Rewriting a row works on a full disk. This spills 1 MB to a temporary file, which needs new room.
_TAKE_ROOM = """
SET work_mem = '64kB';
SELECT count(*) FROM unnest(array_fill(repeat('x', 1000), ARRAY[1000]))
"""
_COMMIT = """
INSERT INTO chore (name, position, due_at) VALUES ('probe the storage', 0, now())
ON CONFLICT (name) DO UPDATE SET due_at = excluded.due_at
"""


def outage_cause(error: BaseException) -> str:
    """What to tell anyone of one of `OUTAGE_ERRORS`. It names no host, path or user."""
    cause = error.orig if isinstance(error, sqlalchemy.exc.DBAPIError) else error
    if isinstance(cause, psycopg.errors.DiskFull):
        return _DISK_FULL
    if isinstance(cause, psycopg.errors.ReadOnlySqlTransaction):
        return _READ_ONLY
    # A failure to connect has no code, only libpq's words.
    if "hot standby mode" in str(cause):
        return _ON_STANDBY
    if "too many clients" in str(cause) or "connection slots" in str(cause):
        return _NO_CONNECTIONS
    return NOT_ANSWERING


class StorageProbe:
    """Tries a real write when it is asked, on a connection of its own.

    Callers share one try, so neither a crowd nor a commit that hangs piles up connections.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._try: asyncio.Task[str | None] | None = None
        self._tried_at = 0.0
        self._disk_full_at: float | None = None

    def note_full_disk(self) -> None:
        """A real write has failed, which counts for more than the probe's small one."""
        self._disk_full_at = time.monotonic()

    async def trouble(self) -> str | None:
        """Why work can't be stored, or None if it can. It answers within a few seconds."""
        cause = await self._shared_try()
        if self._disk_full_at is not None:
            seconds = time.monotonic() - self._disk_full_at
            if seconds < _DISK_FULL_SECONDS:
                return _DISK_FULL
            if cause == NOT_ANSWERING:
                # PostgreSQL stops when it has no room for its log.
                return f"{cause}; its disk was full {format_duration(round(seconds))} ago"
            if cause is None:
                self._disk_full_at = None
        return cause

    async def _shared_try(self) -> str | None:
        now = time.monotonic()
        if self._try is None or (self._try.done() and now - self._tried_at > _REUSE_SECONDS):
            self._try, self._tried_at = asyncio.create_task(self._write()), now
        seconds_left = max(_LEAST_PATIENCE_SECONDS, self._tried_at + _PATIENCE_SECONDS - now)
        try:
            async with asyncio.timeout(seconds_left):
                return await self._connections.unless_silent(asyncio.shield(self._try))
        except TimeoutError:
            return _NOT_COMMITTING
        except psycopg.OperationalError:
            return NOT_ANSWERING

    async def _write(self) -> str | None:
        try:
            async with await self._connections.open() as connection:
                # A site's `temp_file_limit` says nothing about the disk.
                with suppress(psycopg.errors.ConfigurationLimitExceeded):
                    await connection.execute(_TAKE_ROOM)
                await connection.execute(_COMMIT)
        except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
            return outage_cause(error)
        except psycopg.Error as error:
            return f"the database refuses writes: {type(error).__name__}"
        return None

    def close(self) -> None:
        if self._try:
            self._try.cancel()
