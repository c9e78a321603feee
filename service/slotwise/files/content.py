"""Moving a file's bytes in and out of PostgreSQL, a chunk at a time.

Each chunk is a statement of its own, so a slow caller never holds a transaction or a connection.
"""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

import psycopg

from slotwise.db.database import OUTAGE_ERRORS, Database, SqlConnection
from slotwise.server.errors import invalid, not_found, unavailable
from slotwise.server.turns import turn

CHUNK_BYTES = 2**20

_ABANDONED_AFTER = "1 hour"

_APPEND = """
    WITH open AS (UPDATE upload SET written_at = now() WHERE id = %s RETURNING id)
    INSERT INTO file_chunk (upload_id, position, data) SELECT id, %s, %s FROM open RETURNING 1
"""
# The second of two racing uploads waits here for the first, and then inserts nothing.
_PUBLISH = """
    WITH new AS (
        INSERT INTO file (sha256, size_bytes) VALUES (%s, %s) ON CONFLICT DO NOTHING
        RETURNING sha256
    )
    UPDATE upload SET sha256 = new.sha256 FROM new WHERE id = %s RETURNING 1
"""
_TOUCH = "UPDATE file SET touched_at = now() WHERE sha256 = %s RETURNING 1"


class Upload:
    """One file on its way in: `receive`, `publish` in the caller's transaction, always `close`."""

    def __init__(self, database: Database, sha256: str, size_bytes: int) -> None:
        self.sha256 = sha256
        self.size_bytes = size_bytes
        self._database = database
        self._id: int | None = None
        self._chunks = 0

    async def receive(self, pieces: AsyncIterator[bytes]) -> None:
        """Content that is already stored is still read, as proof that the caller holds it."""
        if not await self._database.rows(_TOUCH, self.sha256):
            ((self._id,),) = await self._database.rows(
                "INSERT INTO upload DEFAULT VALUES RETURNING id"
            )
        digest, received_bytes, buffer = hashlib.sha256(), 0, bytearray()
        async for piece in pieces:
            received_bytes += len(piece)
            if received_bytes > self.size_bytes:
                raise invalid("size_bytes", f"more than the stated {self.size_bytes} bytes came")
            digest.update(piece)
            buffer += piece
            while len(buffer) >= CHUNK_BYTES:
                await self._append(buffer[:CHUNK_BYTES])
                del buffer[:CHUNK_BYTES]
        if received_bytes < self.size_bytes:
            raise invalid("size_bytes", f"only {received_bytes} of {self.size_bytes} bytes came")
        if digest.hexdigest() != self.sha256:
            raise invalid("sha256", "the content has another hash; did the file change meanwhile?")
        if buffer:
            await self._append(buffer)

    async def publish(self, session: SqlConnection) -> None:
        """Leaves the `file` row in place and locked, for the rows that will refer to it."""
        if self._id is not None:
            await self._lock_upload(session)
            if await session.rows(_PUBLISH, self.sha256, self.size_bytes, self._id):
                return
        if not await session.rows(_TOUCH, self.sha256):
            raise unavailable("the stored copy was deleted during the upload; send it again")

    async def close(self) -> None:
        """Drops what was not published. If that fails, `forget_leftovers` does it later."""
        if self._id is not None:
            with suppress(psycopg.Error, *OUTAGE_ERRORS):
                await self._database.run(
                    "DELETE FROM upload WHERE id = %s AND sha256 IS NULL", self._id
                )

    async def _append(self, data: bytearray) -> None:
        if self._id is not None:
            if not await self._database.rows(_APPEND, self._id, self._chunks, data):
                raise _given_up()
            self._chunks += 1

    async def _lock_upload(self, session: SqlConnection) -> None:
        if not await session.rows("SELECT FROM upload WHERE id = %s FOR UPDATE", self._id):
            raise _given_up()


def _given_up() -> Exception:
    return unavailable(f"the upload stood still for over {_ABANDONED_AFTER}; send it again")


async def read(database: Database, sha256: str, user: str) -> AsyncIterator[bytes]:
    """The chunks of a large file are read in that user's turns."""
    found = await database.rows(
        "SELECT id, size_bytes FROM upload JOIN file USING (sha256) WHERE sha256 = %s", sha256
    )
    if not found:
        raise _deleted()
    ((upload_id, size_bytes),) = found
    for position in range(-(-size_bytes // CHUNK_BYTES)):
        async with turn(user, heavy=size_bytes > CHUNK_BYTES):
            rows = await database.rows(
                "SELECT data FROM file_chunk WHERE upload_id = %s AND position = %s",
                upload_id,
                position,
            )
        if not rows:
            raise _deleted()
        yield rows[0][0]


def _deleted() -> Exception:
    return not_found("sha256", "the file has been deleted, along with its task")


async def forget_leftovers(database: Database) -> None:
    """Deletes the uploads of servers that died, and the totals of tasks that have ended."""
    while await database.rows(
        "DELETE FROM upload WHERE id = ("
        f"SELECT id FROM upload WHERE sha256 IS NULL AND written_at < now() - '{_ABANDONED_AFTER}'"
        "::interval LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING 1"
    ):
        pass
    await database.run(
        "DELETE FROM collected_total AS total "
        "WHERE NOT EXISTS (SELECT FROM task_to_run WHERE key = total.key)"
    )
