"""Bytes kept in PostgreSQL: output in its own rows, and a file in rows of one chunk each.

Each chunk is a statement of its own, so a slow caller never holds a transaction or a connection.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import count

import psycopg

from slotwise.blobs.interface import CHUNK_BYTES, FileWriter, NewOutput
from slotwise.db.bulk import Writes, integers
from slotwise.db.database import OUTAGE_ERRORS, Database, SqlConnection
from slotwise.db.statements import Query, Statement
from slotwise.server.errors import unavailable
from slotwise.v1.task_pb2 import OutputChunk

# With one more chunk, a page still fits the 4 MiB that gRPC clients accept by default.
_PAGE_BYTES = 2 * 2**20
_ABANDONED_AFTER = "1 hour"


def _chunk(
    rank: int, sequence: int, stream: OutputChunk.Stream.ValueType, data: bytes
) -> OutputChunk:
    return OutputChunk(rank=rank, sequence=sequence, stream=stream, data=data)


_PUT_OUTPUT = Statement("""
    INSERT INTO output (key, attempt, rank, sequence, stream, data)
    SELECT * FROM unnest(%(key)s::bigint[], %(attempt)s::int[], %(rank)s::int[],
        %(sequence)s::bigint[], %(stream)s::smallint[], %(data)b::bytea[])
    ON CONFLICT DO NOTHING""")
_READ_OUTPUT = Query(
    _chunk,
    f"""
    SELECT rank, sequence, stream, data FROM (
        SELECT chunk.*, sum(octet_length(data)) OVER (ORDER BY sequence, chunk.rank)
            - octet_length(data) AS bytes_before
        FROM unnest(%(next)s::bigint[]) WITH ORDINALITY AS cursor(next, position),
        LATERAL (
            SELECT rank, sequence, stream, data FROM output
            WHERE key = %(key)s::bigint AND attempt = %(attempt)s::int AND rank = position::int - 1
                AND sequence >= next
            ORDER BY sequence LIMIT 500) AS chunk) AS page
    WHERE bytes_before < {_PAGE_BYTES} ORDER BY sequence, rank""",
)
_TAIL = Query(
    int,
    """
    SELECT coalesce(first, 0) FROM generate_series(0, %(ranks)s::int - 1) AS member, LATERAL (
        SELECT min(sequence) AS first FROM (
            SELECT sequence, sum(size) OVER (ORDER BY sequence DESC) - size AS bytes_after FROM (
                SELECT sequence, octet_length(data) AS size FROM output
                WHERE key = %(key)s::bigint AND attempt = %(attempt)s::int AND rank = member
                ORDER BY sequence DESC LIMIT 5000) AS chunk) AS tail
        WHERE bytes_after < %(bytes)s::int) AS start
    ORDER BY member""",
)

_BEGIN_UPLOAD = Query(int, "INSERT INTO upload DEFAULT VALUES RETURNING id")
_APPEND = Statement("""
    WITH open AS (UPDATE upload SET written_at = now() WHERE id = %(id)s RETURNING id)
    INSERT INTO file_chunk (upload_id, position, data)
    SELECT id, %(position)s, %(data)s FROM open""")
_PUBLISH = Statement("UPDATE upload SET sha256 = %(sha256)s WHERE id = %(id)s")
_DROP_UPLOAD = Statement("DELETE FROM upload WHERE id = %(id)s AND sha256 IS NULL")
_DROP_ONE_ABANDONED = Statement(f"""
    DELETE FROM upload WHERE id = (
        SELECT id FROM upload
        WHERE sha256 IS NULL AND written_at < now() - interval '{_ABANDONED_AFTER}'
        LIMIT 1 FOR UPDATE SKIP LOCKED)""")
_READ_CHUNK = Query(
    bytes,
    """
    SELECT data FROM file_chunk
    WHERE upload_id = (SELECT id FROM upload WHERE sha256 = %(sha256)s)
        AND position = %(position)s""",
)


class PostgresBlobStore:
    """The default `BlobStore`. Deleting an `output` or `file` row deletes its bytes at once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put_output(self, chunks: Sequence[NewOutput], writes: Writes) -> None:
        columns = dict(zip(NewOutput._fields, zip(*chunks, strict=True), strict=True))
        data = list(columns.pop("data"))
        writes.add(_PUT_OUTPUT, data=data, **{name: integers(of) for name, of in columns.items()})

    async def read_output(
        self, key: int, attempt: int, sequences: Sequence[int]
    ) -> list[OutputChunk]:
        return await self._database.fetch(
            _READ_OUTPUT, next=integers(sequences), key=key, attempt=attempt
        )

    async def find_tail(self, key: int, attempt: int, ranks: int, size_bytes: int) -> list[int]:
        return await self._database.fetch(
            _TAIL, ranks=ranks, key=key, attempt=attempt, bytes=size_bytes
        )

    async def begin_file(self) -> FileWriter:
        (upload_id,) = await self._database.fetch(_BEGIN_UPLOAD)
        return _ChunkWriter(self._database, upload_id)

    async def read_file(self, sha256: str, size_bytes: int) -> AsyncIterator[bytes]:
        for position in range(-(-size_bytes // CHUNK_BYTES)):
            found = await self._database.fetch(_READ_CHUNK, sha256=sha256, position=position)
            if not found:
                return
            yield found[0]

    async def sweep(self) -> None:
        while await self._database.execute(_DROP_ONE_ABANDONED):
            pass


class _ChunkWriter:
    def __init__(self, database: Database, upload_id: int) -> None:
        self._database = database
        self._id = upload_id
        self._positions = count()

    async def append(self, data: bytearray) -> None:
        await self._change(self._database, _APPEND, position=next(self._positions), data=data)

    async def publish(self, connection: SqlConnection, sha256: str) -> None:
        await self._change(connection, _PUBLISH, sha256=sha256)

    async def close(self) -> None:
        with suppress(psycopg.Error, *OUTAGE_ERRORS):
            await self._database.execute(_DROP_UPLOAD, id=self._id)

    async def _change(self, on: Database | SqlConnection, sql: Statement, **values: object) -> None:
        if not await on.execute(sql, id=self._id, **values):
            raise unavailable(f"the upload stood still for over {_ABANDONED_AFTER}; send it again")
