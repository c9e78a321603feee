"""Writing and reading the bytes of output and files.

Every chunk has a row in PostgreSQL, which says where its bytes are, so a farm can gain an object
store at any time. Bytes are *staged* in the object store before the transaction that adds their
row, which therefore never waits for that store.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count
from types import MappingProxyType
from typing import NamedTuple

import psycopg

from slotwise.blobs import postgres as sql
from slotwise.blobs.objects import ObjectStore, in_parallel
from slotwise.common.files import CHUNK_BYTES, DATABASE_LIMITS, OBJECT_STORE_LIMITS
from slotwise.db.bulk import Writes, integers
from slotwise.db.database import OUTAGE_ERRORS, Database, SqlConnection
from slotwise.db.statements import Statement
from slotwise.server.errors import RefusedError, failed_precondition, unavailable
from slotwise.v1.task_pb2 import OutputChunk

_OBJECT_BYTES = 8 * 2**20


class Place(NamedTuple):
    """Where a chunk of output starts in the object store."""

    object: str
    start: int


StagedOutput = Mapping[int, Place]
"""The places of one member's chunks, by sequence. A chunk that has none goes in its row."""
NOT_STAGED: StagedOutput = MappingProxyType({})


class NewOutput(NamedTuple):
    """A chunk of output, and whose it is."""

    key: int
    attempt: int
    rank: int
    sequence: int
    stream: int
    data: bytes
    place: Place | None = None


class StagedChunk(NamedTuple):
    """A chunk of a file that is ready for its row: its bytes, or the name of their object."""

    data: bytes = b""
    object: str = ""


class BlobStore:
    def __init__(self, database: Database, store_url: str | None = None) -> None:
        self.database = database
        self.objects = ObjectStore(store_url, database) if store_url else None
        self.limits = OBJECT_STORE_LIMITS if store_url else DATABASE_LIMITS
        self.chunk_bytes = _OBJECT_BYTES if store_url else CHUNK_BYTES
        """The size of each chunk of a new file but the last."""

    def require_objects(self) -> ObjectStore:
        if not self.objects:
            raise failed_precondition("this needs the object store; set SLOTWISE_STORE_URL")
        return self.objects

    async def stage_output(
        self, writes: Sequence[Sequence[OutputChunk]]
    ) -> list[StagedOutput | RefusedError]:
        """Makes one object of each member's chunks, unless they are small. Each fails alone."""
        staged: list[StagedOutput | RefusedError] = [NOT_STAGED] * len(writes)

        async def stage(position: int) -> None:
            pieces = {chunk.sequence: chunk.data for chunk in writes[position]}
            try:
                name = await self.require_objects().put(b"".join(pieces.values()))
            except RefusedError as refusal:
                staged[position] = refusal
                return
            places, start = {}, 0
            for sequence, data in pieces.items():
                places[sequence] = Place(name, start)
                start += len(data)
            staged[position] = places

        if self.objects:
            sizes = (sum(len(chunk.data) for chunk in chunks) for chunks in writes)
            if large := [at for at, size in enumerate(sizes) if size > sql.SMALL_OUTPUT_BYTES]:
                await in_parallel(stage, large)
        return staged

    def put_output(self, chunks: Sequence[NewOutput], writes: Writes) -> None:
        """Adds the chunks' rows to `writes`. A chunk that is already stored is left as it is."""
        if plain := [chunk for chunk in chunks if not (chunk.place and chunk.data)]:
            writes.add(sql.PUT_OUTPUT, **_key_columns(plain), data=[one.data for one in plain])
        if staged := [(chunk, chunk.place) for chunk in chunks if chunk.place and chunk.data]:
            writes.add(
                sql.PUT_STAGED_OUTPUT,
                **_key_columns([chunk for chunk, _ in staged]),
                objects=[place.object for _, place in staged],
                starts=integers(place.start for _, place in staged),
                sizes=integers(len(chunk.data) for chunk, _ in staged),
            )

    async def read_output(
        self, key: int, attempt: int, sequences: Sequence[int]
    ) -> list[OutputChunk]:
        """A page of output, which starts for each rank at its entry in `sequences`."""
        rows = await self.database.fetch(
            sql.READ_OUTPUT, next=integers(sequences), key=key, attempt=attempt
        )
        chunks = []
        parts: dict[str, list[tuple[OutputChunk, int, int]]] = {}
        for row in rows:
            chunk = OutputChunk(
                rank=row.rank, sequence=row.sequence, stream=row.stream, data=row.data
            )
            chunks.append(chunk)
            if row.object:
                end = row.object_start + row.size_bytes
                parts.setdefault(row.object, []).append((chunk, row.object_start, end))

        async def fill(name: str) -> None:
            _, starts, ends = zip(*parts[name], strict=True)
            first = min(starts)
            data = await self.require_objects().get(name, first, max(ends))
            for chunk, start, end in parts[name]:
                chunk.data = data[start - first : end - first]

        if parts:
            await in_parallel(fill, parts)
        return chunks

    async def find_tail(self, key: int, attempt: int, ranks: int, size_bytes: int) -> list[int]:
        """For each rank, the sequence at which its last `size_bytes` of output start."""
        return await self.database.fetch(
            sql.TAIL, ranks=ranks, key=key, attempt=attempt, bytes=size_bytes
        )

    async def begin_file(self) -> "FileWriter":
        (upload_id,) = await self.database.fetch(sql.BEGIN_UPLOAD)
        return FileWriter(self, upload_id)

    async def stage_chunk(self, data: bytes) -> StagedChunk:
        if self.objects and data:
            return StagedChunk(object=await self.objects.put(data))
        return StagedChunk(data)

    async def stage_small_files(self, contents: Mapping[str, bytes]) -> dict[str, StagedChunk]:
        """Takes and gives files by their hashes. Each is one chunk."""
        if not self.objects:
            return {sha256: StagedChunk(data) for sha256, data in contents.items()}
        staged = await in_parallel(self.stage_chunk, contents.values())
        return dict(zip(contents, staged, strict=True))

    async def publish_small_files(
        self, connection: SqlConnection, staged: Mapping[str, StagedChunk]
    ) -> None:
        """Files the bytes under their hashes, in the transaction that adds the `file` rows."""
        await connection.execute(
            sql.PUBLISH_SMALL,
            hashes=list(staged),
            data=[chunk.data for chunk in staged.values()],
            objects=[chunk.object for chunk in staged.values()],
        )

    async def drop_lost(self, connection: SqlConnection, hashes: Collection[str]) -> list[str]:
        """Drops what is left of those files that have lost an object, and returns their hashes."""
        return await connection.fetch(sql.DROP_LOST, hashes=list(hashes))

    async def read_small_files(self, hashes: Collection[str]) -> dict[str, bytes]:
        """The content of each file of one chunk. One that is empty or deleted may be left out."""
        return await self._read_chunks(hashes, 0)

    async def read_file(self, sha256: str) -> AsyncIterator[bytes]:
        """The file, in pieces of up to `CHUNK_BYTES`. They end early if it is deleted meanwhile."""
        for position in count():
            if not (data := (await self._read_chunks([sha256], position)).get(sha256)):
                return
            for start in range(0, len(data), CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES]

    async def _read_chunks(self, hashes: Collection[str], position: int) -> dict[str, bytes]:
        rows = await self.database.fetch(sql.READ_CHUNKS, hashes=list(hashes), position=position)
        found = {row.sha256: row.data for row in rows}
        if names := {row.sha256: row.object for row in rows if row.object}:
            contents = await in_parallel(self.require_objects().get, names.values())
            found.update(zip(names, contents, strict=True))
        return found


def _key_columns(chunks: Sequence[NewOutput]) -> dict[str, str]:
    columns = zip(NewOutput._fields[:5], zip(*chunks, strict=True), strict=False)
    return {name: integers(values) for name, values in columns}


class FileWriter:
    """A file's bytes on their way in. No reader sees them before `publish`."""

    def __init__(self, blobs: BlobStore, upload_id: int) -> None:
        self._blobs = blobs
        self._id = upload_id
        self._positions = count()

    async def append(self, data: bytes) -> None:
        chunk = await self._blobs.stage_chunk(data)
        position = next(self._positions)
        await self._change(self._blobs.database, sql.APPEND, position=position, **chunk._asdict())

    async def publish(self, connection: SqlConnection, sha256: str) -> None:
        """Files the bytes under their hash, in the transaction that adds the `file` row."""
        await self._change(connection, sql.PUBLISH, sha256=sha256)

    async def close(self) -> None:
        """Drops what was not published. If that fails, retention does it later."""
        with suppress(psycopg.Error, *OUTAGE_ERRORS):
            await asyncio.shield(self._blobs.database.execute(sql.DROP_UPLOAD, id=self._id))

    async def _change(
        self, on: Database | SqlConnection, statement: Statement, **values: object
    ) -> None:
        if not await on.execute(statement, id=self._id, **values):
            still = f"the upload stood still for over {sql.ABANDONED_AFTER}"
            raise unavailable(f"{still}; send it again")
