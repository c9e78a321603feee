"""Files on their way in: a large one in pieces, or many small ones at once."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from slotwise.blobs.content import FileWriter, StagedChunk
from slotwise.common.files import BATCH_BYTES, BATCH_FILES, MAX_TASK_FILES, SMALL_FILE_BYTES
from slotwise.common.ids import task_number
from slotwise.db.bulk import integers
from slotwise.db.database import SqlConnection
from slotwise.server.errors import invalid, unavailable
from slotwise.tasks.files.access import collecting_member
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.files_pb2 import FileContent

_WRONG_HASH = "the content has another hash; did the file change meanwhile?"


async def find_missing(store: TaskStore, hashes: Sequence[str], user: str) -> list[str]:
    """Those that the user has not uploaded, or that are lost. The rest are kept another day."""
    owned = set(await store.database.fetch(files.TOUCH_OWNED, hashes=list(hashes), user=user))
    return [sha256 for sha256 in hashes if sha256 not in owned]


class Upload(ABC):
    """Content for a user or an attempt. What is already stored is still read, as proof."""

    def __init__(self, store: TaskStore, sizes: dict[str, int]) -> None:
        self._store = store
        self._sizes = sizes
        self._lacking: set[str] = set()
        """Those that were new or lost when the upload began."""

    async def give_to_user(self, user: str) -> None:
        await self._receive()
        async with self._store.database.transaction() as connection:
            await self._add(connection)
            await connection.execute(files.ADD_OWNER, hashes=list(self._sizes), user=user)

    async def give_to_attempt(self, key: int, ref: AttemptRef) -> None:
        """A file that the task already has takes no more room, so a repeat is not counted."""
        attempt, _ = await collecting_member(self._store, key, ref)
        await self._check_room(key, attempt)
        await self._receive()
        # A long upload can outlast its attempt.
        attempt, _ = await collecting_member(self._store, key, ref)
        async with self._store.database.transaction() as connection:
            await self._add(connection)
            link = {"task_id": task_number(key), "hashes": list(self._sizes)}
            if new := await connection.fetch(files.LINK, **link):
                more = {"files": len(new), "size_bytes": sum(self._sizes[one] for one in new)}
                totals = await connection.fetch(
                    files.ADD_TO_TOTAL, key=key, attempt=attempt, **more
                )
                self._check_totals(totals)

    @abstractmethod
    async def _check_room(self, key: int, attempt: int) -> None:
        """Refuses what would take the attempt over its limits, if that saves receiving it."""

    @abstractmethod
    async def _receive(self) -> None:
        """Checks the content, and stages what is not stored yet."""

    @abstractmethod
    async def _publish(self, connection: SqlConnection, hashes: list[str]) -> bool:
        """Gives these new files their bytes. Returns False if any was not staged."""

    async def _add(self, connection: SqlConnection) -> None:
        """Leaves the `file` rows in place and locked, for the rows that will refer to them."""
        sizes = integers(self._sizes.values())
        new = await connection.fetch(files.ADD, hashes=list(self._sizes), sizes=sizes)
        if others := self._lacking.difference(new):
            new += await self._store.blobs.drop_lost(connection, others)
        if new and not await self._publish(connection, new):
            raise unavailable("the stored copy was deleted during the upload; send it again")

    async def _find_lacking(self) -> set[str]:
        stored = await self._store.database.fetch(files.TOUCH, hashes=list(self._sizes))
        self._lacking = set(self._sizes).difference(stored)
        return self._lacking

    def _check_totals(self, totals: list[files.Collected]) -> None:
        most_bytes = self._store.blobs.limits.task_bytes
        if any(one.files > MAX_TASK_FILES or one.size_bytes > most_bytes for one in totals):
            limits = f"{MAX_TASK_FILES:,} files and {most_bytes >> 30} GiB"
            raise invalid("size_bytes", f"an attempt may collect up to {limits}")


class StreamedUpload(Upload):
    """One file, of which no more than a chunk is in memory. Always `close` it."""

    def __init__(
        self, store: TaskStore, sha256: str, size_bytes: int, pieces: AsyncIterator[bytes]
    ) -> None:
        most_bytes = store.blobs.limits.file_bytes
        if not 0 <= size_bytes <= most_bytes:
            raise invalid("size_bytes", f"a file may have up to {most_bytes >> 30} GiB")
        super().__init__(store, {sha256: size_bytes})
        self._sha256 = sha256
        self._size_bytes = size_bytes
        self._pieces = pieces
        self._writer: FileWriter | None = None

    async def close(self) -> None:
        if self._writer:
            await self._writer.close()

    async def _check_room(self, key: int, attempt: int) -> None:
        total = {"key": key, "attempt": attempt, "size_bytes": self._size_bytes}
        link = {"task_id": task_number(key), "sha256": self._sha256}
        self._check_totals(await self._store.database.fetch(files.TOTAL_WITH, **total, **link))

    async def _receive(self) -> None:
        if await self._find_lacking():
            self._writer = await self._store.blobs.begin_file()
        stated_bytes, chunk_bytes = self._size_bytes, self._store.blobs.chunk_bytes
        digest, received_bytes, buffer = hashlib.sha256(), 0, bytearray()
        async for piece in self._pieces:
            received_bytes += len(piece)
            if received_bytes > stated_bytes:
                raise invalid("size_bytes", f"more than the stated {stated_bytes} bytes came")
            digest.update(piece)
            buffer += piece
            while len(buffer) >= chunk_bytes:
                await self._append(buffer[:chunk_bytes])
                del buffer[:chunk_bytes]
        if received_bytes < stated_bytes:
            raise invalid("size_bytes", f"only {received_bytes} of {stated_bytes} bytes came")
        if digest.hexdigest() != self._sha256:
            raise invalid("sha256", _WRONG_HASH)
        if buffer:
            await self._append(buffer)

    async def _append(self, data: bytearray) -> None:
        if self._writer:
            await self._writer.append(bytes(data))

    async def _publish(self, connection: SqlConnection, hashes: list[str]) -> bool:
        if self._writer:
            await self._writer.publish(connection, self._sha256)
        return self._writer is not None


class BatchUpload(Upload):
    """Small files that came in one message, and that share a transaction."""

    def __init__(self, store: TaskStore, contents: Sequence[FileContent]) -> None:
        if len(contents) > BATCH_FILES:
            raise invalid("files", f"at most {BATCH_FILES:,} are allowed in one call")
        self._contents = {one.sha256: one.data for one in contents}
        super().__init__(store, {sha256: len(data) for sha256, data in self._contents.items()})
        check_batch_sizes("files", list(self._sizes.values()))
        self._staged: dict[str, StagedChunk] = {}

    async def _check_room(self, key: int, attempt: int) -> None:
        """The content has come already."""

    async def _receive(self) -> None:
        for sha256, data in self._contents.items():
            if hashlib.sha256(data).hexdigest() != sha256:
                raise invalid("files", _WRONG_HASH)
        new = {sha256: self._contents[sha256] for sha256 in await self._find_lacking()}
        self._staged = await self._store.blobs.stage_small_files(new)

    async def _publish(self, connection: SqlConnection, hashes: list[str]) -> bool:
        staged = {sha256: self._staged[sha256] for sha256 in hashes if sha256 in self._staged}
        if is_whole := len(staged) == len(hashes):
            await self._store.blobs.publish_small_files(connection, staged)
        return is_whole


def check_batch_sizes(field: str, sizes: Sequence[int]) -> None:
    if max(sizes, default=0) > SMALL_FILE_BYTES or sum(sizes) > BATCH_BYTES:
        limits = f"{BATCH_BYTES >> 20} MiB, in files of up to {SMALL_FILE_BYTES >> 10} KiB"
        raise invalid(field, f"one call may carry {limits}")
