"""The SQL for files that go from one task or attempt to another."""

from collections.abc import Iterable

from slotwise.common.ids import task_number
from slotwise.db.bulk import integers
from slotwise.db.database import Database, SqlConnection
from slotwise.db.statements import Query, Statement
from slotwise.v1.task_pb2 import FileList

# A bot can report any hash as collected, so only what the giver really has is shared. The order
# keeps the elements of an array from deadlocking.
_SHARE = Statement("""
    INSERT INTO task_file SELECT DISTINCT taker, hash
    FROM unnest(%(takers)s::bigint[], %(givers)s::bigint[], %(hashes)b::text[])
        AS link(taker, giver, hash)
    WHERE (SELECT true FROM task_file WHERE task_id = giver AND sha256 = hash)
        AND (SELECT true FROM task WHERE id = taker FOR KEY SHARE)
    ORDER BY 1, 2 ON CONFLICT DO NOTHING""")
_CHECKPOINT = Query(
    bytes, "SELECT files FROM checkpoint WHERE key = %(key)s::bigint AND rank = %(rank)s::integer"
)
# An attempt that the farm gave up on may save late, and must not undo what a newer one saved.
_SAVE_CHECKPOINT = Statement("""
    INSERT INTO checkpoint AS saved (key, rank, attempt, files)
    SELECT %(key)s::bigint, %(rank)s::integer, %(attempt)s::integer, %(files)s::bytea
    WHERE (SELECT true FROM task WHERE id = %(task_id)s::bigint FOR KEY SHARE)
    ON CONFLICT (key, rank) DO UPDATE SET attempt = excluded.attempt, files = excluded.files
    WHERE saved.attempt <= excluded.attempt""")


async def share(on: SqlConnection | Database, links: Iterable[tuple[int, int, str]]) -> None:
    """Gives tasks files of others. A link is the ids of a taker and a giver, and a hash."""
    if rows := list(links):
        takers, givers, hashes = zip(*rows, strict=True)
        await on.execute(
            _SHARE, takers=integers(takers), givers=integers(givers), hashes=list(hashes)
        )


async def read_checkpoint(database: Database, key: int, rank: int) -> FileList | None:
    found = await database.fetch(_CHECKPOINT, key=key, rank=rank)
    return FileList.FromString(found[0]) if found else None


async def write_checkpoint(
    database: Database, key: int, rank: int, attempt: int, files: FileList
) -> None:
    await database.execute(
        _SAVE_CHECKPOINT,
        key=key,
        task_id=task_number(key),
        rank=rank,
        attempt=attempt,
        files=files.SerializeToString(),
    )
