"""The SQL of chunks. A row of `output` or `file_chunk` holds its bytes, or names their object.

Each chunk of a large file is a statement of its own, so a slow caller never holds a transaction or
a connection.
"""

from typing import NamedTuple

from slotwise.db.bulk import IF_GUARD_HOLDS
from slotwise.db.statements import Query, Statement
from slotwise.v1.task_pb2 import OutputChunk

ABANDONED_AFTER = "1 hour"
SMALL_OUTPUT_BYTES = 4096
"""Output that arrives in no more than this stays in its rows, which cost less than an object."""

# With one more chunk, a page still fits the 4 MiB that gRPC clients accept by default.
_PAGE_BYTES = 2 * 2**20
_PAGE_SIZE = 1000
_SIZE = "coalesce(object_bytes, octet_length(data))"


class OutputRow(NamedTuple):
    rank: int
    sequence: int
    stream: OutputChunk.Stream.ValueType
    data: bytes
    object: str | None
    object_start: int
    size_bytes: int


class ChunkRow(NamedTuple):
    sha256: str
    data: bytes
    object: str | None


class ObjectUse(NamedTuple):
    """An object, and the task whose output it is or the file that it is a part of."""

    object: str
    key: int | None
    sha256: str | None


class OutputKey(NamedTuple):
    key: int
    attempt: int
    rank: int
    sequence: int


class ChunkKey(NamedTuple):
    upload_id: int
    position: int


_OUTPUT_KEYS = """%(key)s::bigint[], %(attempt)s::int[], %(rank)s::int[], %(sequence)s::bigint[],
    %(stream)s::smallint[]"""
PUT_OUTPUT = Statement(f"""
    INSERT INTO output (key, attempt, rank, sequence, stream, data)
    SELECT * FROM unnest({_OUTPUT_KEYS}, %(data)b::bytea[])
    WHERE {IF_GUARD_HOLDS} ON CONFLICT DO NOTHING""")
PUT_STAGED_OUTPUT = Statement(f"""
    INSERT INTO output (key, attempt, rank, sequence, stream, object, object_start, object_bytes)
    SELECT * FROM unnest({_OUTPUT_KEYS}, %(objects)s::uuid[], %(starts)s::int[], %(sizes)s::int[])
    WHERE {IF_GUARD_HOLDS} ON CONFLICT DO NOTHING""")
READ_OUTPUT = Query(
    OutputRow,
    f"""
    SELECT rank, sequence, stream, data, object::text, object_start, size_bytes FROM (
        SELECT chunk.*,
            sum(size_bytes) OVER (ORDER BY sequence, chunk.rank) - size_bytes AS bytes_before
        FROM unnest(%(next)s::bigint[]) WITH ORDINALITY AS cursor(next, position),
        LATERAL (
            SELECT rank, sequence, stream, data, object, object_start, {_SIZE} AS size_bytes
            FROM output
            WHERE key = %(key)s::bigint AND attempt = %(attempt)s::int AND rank = position::int - 1
                AND sequence >= next
            ORDER BY sequence LIMIT 500) AS chunk) AS page
    WHERE bytes_before < {_PAGE_BYTES} ORDER BY sequence, rank""",
)
TAIL = Query(
    int,
    f"""
    SELECT coalesce(first, 0) FROM generate_series(0, %(ranks)s::int - 1) AS member, LATERAL (
        SELECT min(sequence) AS first FROM (
            SELECT sequence, sum(size) OVER (ORDER BY sequence DESC) - size AS bytes_after FROM (
                SELECT sequence, {_SIZE} AS size FROM output
                WHERE key = %(key)s::bigint AND attempt = %(attempt)s::int AND rank = member
                ORDER BY sequence DESC LIMIT 5000) AS chunk) AS tail
        WHERE bytes_after < %(bytes)s::int) AS start
    ORDER BY member""",
)


def drop_objects_sql(upload_ids: str) -> str:
    """A step for a statement that deletes these uploads: it lists their objects for deletion."""
    return f"""INSERT INTO dropped_object SELECT object FROM file_chunk
        WHERE upload_id = ANY(ARRAY({upload_ids})) AND object IS NOT NULL ON CONFLICT DO NOTHING"""


def _drop_upload(which: str) -> Query[int]:
    return Query(
        int,
        f"""WITH deleted AS (DELETE FROM upload WHERE {which} AND sha256 IS NULL RETURNING id),
        objects AS ({drop_objects_sql("SELECT id FROM deleted")}) SELECT id FROM deleted""",
    )


# A chunk is sent as its `data` and an empty `object`, or the other way round.
_CONTENT = "CASE WHEN object = '' THEN data END, nullif(object, '')::uuid"
BEGIN_UPLOAD = Query(int, "INSERT INTO upload DEFAULT VALUES RETURNING id")
APPEND = Statement(f"""
    WITH open AS (UPDATE upload SET written_at = now() WHERE id = %(id)s RETURNING id)
    INSERT INTO file_chunk (upload_id, position, data, object)
    SELECT id, %(position)s, {_CONTENT}
    FROM open, (SELECT %(data)b::bytea AS data, %(object)s::text AS object) AS chunk""")
PUBLISH = Statement("UPDATE upload SET sha256 = %(sha256)s WHERE id = %(id)s")
PUBLISH_SMALL = Statement(f"""
    WITH new AS MATERIALIZED (
        SELECT nextval((SELECT pg_get_serial_sequence('upload', 'id')::regclass)) AS id, *
        FROM unnest(%(hashes)b::text[], %(data)b::bytea[], %(objects)b::text[])
            AS chunk(sha256, data, object)),
    uploads AS (INSERT INTO upload (id, sha256) SELECT id, sha256 FROM new)
    INSERT INTO file_chunk (upload_id, position, data, object) SELECT id, 0, {_CONTENT} FROM new""")
DROP_UPLOAD = _drop_upload("id = %(id)s")
DROP_ONE_ABANDONED = _drop_upload(f"""id = (
    SELECT id FROM upload WHERE sha256 IS NULL AND written_at < now() - interval '{ABANDONED_AFTER}'
    LIMIT 1 FOR UPDATE SKIP LOCKED)""")
# A file that has lost an object is marked by the time of its upload, which has no other use once
# it is published. Its rows stay, so putting the object back mends it too.
LOST = "written_at = 'epoch'"
MARK_LOST = Statement("""UPDATE upload SET written_at = 'epoch' WHERE sha256 IS NOT NULL
    AND id = ANY(ARRAY(SELECT upload_id FROM file_chunk WHERE object = %(name)s::uuid))""")
DROP_LOST = Query(
    str,
    f"""WITH deleted AS (
        DELETE FROM upload WHERE sha256 = ANY(%(hashes)b::text[]) AND {LOST} RETURNING id, sha256),
    objects AS ({drop_objects_sql("SELECT id FROM deleted")}) SELECT sha256 FROM deleted""",
)
READ_CHUNKS = Query(
    ChunkRow,
    """
    SELECT wanted AS sha256, data, object::text FROM unnest(%(hashes)b::text[]) AS wanted, LATERAL (
        SELECT data, object FROM file_chunk
        WHERE upload_id = (SELECT id FROM upload WHERE sha256 = wanted) AND position = %(position)s
        LIMIT 1) AS chunk""",
)

OBJECT_FOLDER = Query(
    str,
    """INSERT INTO object_folder VALUES (1, gen_random_uuid())
    ON CONFLICT (id) DO UPDATE SET id = 1 RETURNING name::text""",
)
DROPPED = Query(str, f"SELECT object::text FROM dropped_object LIMIT {_PAGE_SIZE}")
FORGET_DROPPED = Statement("DELETE FROM dropped_object WHERE object = ANY(%(names)s::uuid[])")
OBJECT_USES = Query(
    ObjectUse,
    """
    SELECT name::text AS object, key, sha256 FROM unnest(%(names)s::uuid[]) AS name, LATERAL (
        SELECT key, NULL AS sha256 FROM output WHERE object = name
        UNION ALL
        SELECT NULL, (SELECT sha256 FROM upload WHERE id = upload_id) FROM file_chunk
        WHERE object = name
        LIMIT 1) AS used
    WHERE NOT EXISTS (SELECT FROM dropped_object WHERE object = name)""",
)
NAMED_OBJECTS = Query(
    str,
    f"""
    SELECT object::text AS name FROM (
        (SELECT object FROM output WHERE object > %(after)s::uuid
            ORDER BY object LIMIT {_PAGE_SIZE})
        UNION ALL
        (SELECT object FROM file_chunk WHERE object > %(after)s::uuid
            ORDER BY object LIMIT {_PAGE_SIZE})) AS named
    ORDER BY object LIMIT {_PAGE_SIZE}""",
)

_OUTPUT_KEY = "(key, attempt, rank, sequence)"
_GIVEN_OUTPUT_KEY = "(%(key)s::bigint, %(attempt)s::int, %(rank)s::int, %(sequence)s::bigint)"
OUTPUT_TO_MOVE = Query(
    OutputKey,
    f"""SELECT key, attempt, rank, sequence FROM output
    WHERE {_OUTPUT_KEY} > {_GIVEN_OUTPUT_KEY} AND octet_length(data) > {SMALL_OUTPUT_BYTES}
    ORDER BY key, attempt, rank, sequence LIMIT 64""",
)
_THAT_OUTPUT = f"{_OUTPUT_KEY} = {_GIVEN_OUTPUT_KEY} AND data IS NOT NULL"
OUTPUT_DATA = Query(bytes, f"SELECT data FROM output WHERE {_THAT_OUTPUT}")
MOVE_OUTPUT = Statement(f"""UPDATE output
    SET object = %(object)s::uuid, object_start = 0, object_bytes = octet_length(data), data = NULL
    WHERE {_THAT_OUTPUT}""")

_GIVEN_CHUNK_KEY = "(%(upload_id)s::bigint, %(position)s::int)"
CHUNKS_TO_MOVE = Query(
    ChunkKey,
    f"""SELECT upload_id, position FROM file_chunk
    WHERE (upload_id, position) > {_GIVEN_CHUNK_KEY} AND data IS NOT NULL
    ORDER BY upload_id, position LIMIT 64""",
)
_THAT_CHUNK = f"(upload_id, position) = {_GIVEN_CHUNK_KEY} AND data IS NOT NULL"
CHUNK_DATA = Query(bytes, f"SELECT data FROM file_chunk WHERE {_THAT_CHUNK}")
MOVE_CHUNK = Statement(
    f"UPDATE file_chunk SET object = %(object)s::uuid, data = NULL WHERE {_THAT_CHUNK}"
)
