"""Inputs and collected results on their way in and out. A file is stored once for each content."""

import hashlib
from collections.abc import AsyncIterator

from slotwise.blobs.interface import CHUNK_BYTES, FileWriter
from slotwise.common.files import MAX_TASK_BYTES, MAX_TASK_FILES
from slotwise.common.ids import task_number
from slotwise.db.database import SqlConnection
from slotwise.server.errors import invalid, not_found, unavailable
from slotwise.server.turns import turn
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore


class Upload:
    """One file on its way in: `receive` it, give it to a user or an attempt, and always `close`."""

    def __init__(self, store: TaskStore, sha256: str, size_bytes: int) -> None:
        self.sha256 = sha256
        self.size_bytes = size_bytes
        self._database = store.database
        self._blobs = store.blobs
        self._writer: FileWriter | None = None

    async def receive(self, pieces: AsyncIterator[bytes]) -> None:
        """Content that is already stored is still read, as proof that the caller holds it."""
        if not await self._database.execute(files.TOUCH, sha256=self.sha256):
            self._writer = await self._blobs.begin_file()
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

    async def give_to_user(self, user: str) -> None:
        async with self._database.transaction() as connection:
            await self._publish(connection)
            await connection.execute(files.ADD_OWNER, sha256=self.sha256, user=user)

    async def check_room(self, key: int, attempt: int) -> None:
        """Refuses a file that would take the attempt over its limits, before it is received."""
        total = {"key": key, "attempt": attempt, "size_bytes": self.size_bytes}
        link = {"task_id": task_number(key), "sha256": self.sha256}
        _check_totals(await self._database.fetch(files.TOTAL_WITH, **total, **link))

    async def give_to_attempt(self, key: int, attempt: int) -> None:
        """A file that the task already has takes no more room, so a repeat is not counted."""
        total = {"key": key, "attempt": attempt, "size_bytes": self.size_bytes}
        async with self._database.transaction() as connection:
            await self._publish(connection)
            if await connection.execute(files.LINK, task_id=task_number(key), sha256=self.sha256):
                _check_totals(await connection.fetch(files.ADD_TO_TOTAL, **total))

    async def close(self) -> None:
        if self._writer:
            await self._writer.close()

    async def _append(self, data: bytearray) -> None:
        if self._writer:
            await self._writer.append(data)

    async def _publish(self, connection: SqlConnection) -> None:
        """Leaves the `file` row in place and locked, for the rows that will refer to it."""
        sha256, writer = self.sha256, self._writer
        if writer and await connection.execute(files.ADD, sha256=sha256, size=self.size_bytes):
            await writer.publish(connection, sha256)
        elif not await connection.execute(files.TOUCH, sha256=sha256):
            raise unavailable("the stored copy was deleted during the upload; send it again")


def _check_totals(totals: list[files.Collected]) -> None:
    if any(one.files > MAX_TASK_FILES or one.size_bytes > MAX_TASK_BYTES for one in totals):
        limits = f"{MAX_TASK_FILES:,} files and {MAX_TASK_BYTES >> 30} GiB"
        raise invalid("size_bytes", f"an attempt may collect up to {limits}")


async def read_file(
    store: TaskStore, sha256: str, size_bytes: int, user: str
) -> AsyncIterator[bytes]:
    """Gives the file's chunks. Those of a large file are read in the user's turns."""
    chunks, bytes_left = store.blobs.read_file(sha256, size_bytes), size_bytes
    while bytes_left > 0:
        async with turn(user, heavy=size_bytes > CHUNK_BYTES):
            data = await anext(chunks, None)
        if data is None:
            raise not_found("sha256", "the file has been deleted, along with its task")
        bytes_left -= len(data)
        yield data
