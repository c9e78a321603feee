"""The SQL that deletes old tasks and unused files, a bounded number of rows at a time."""

from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS, INDEX_MASK
from slotwise.db.statements import Query, Statement

PAGE_SIZE = 500
PURGE_ROWS = 2000


class StoredFile(NamedTuple):
    sha256: str
    size_bytes: int
    is_unused: bool


_CUTOFF = "now() - make_interval(secs => %(seconds)s)"
_KEYS = f"BETWEEN id << {INDEX_BITS} AND (id << {INDEX_BITS}) + {INDEX_MASK}"

# Ids rise with time, so a pass is over at the first page that has no old task.
DELETE_TASKS = Query(
    int,
    f"""
WITH cutoff AS (SELECT {_CUTOFF} AS time),
old AS (
    SELECT id FROM (
        SELECT id, created_at FROM task WHERE id > %(after)s::bigint ORDER BY id LIMIT {PAGE_SIZE}
    ) AS page WHERE created_at < (SELECT time FROM cutoff)
),
doomed AS (
    SELECT id FROM old
    WHERE (SELECT ended_at FROM task_result WHERE key = id << {INDEX_BITS})
            < (SELECT time FROM cutoff)
        AND (
            SELECT true FROM dependency
            WHERE on_key {_KEYS} AND (SELECT true FROM task_to_run WHERE key = task_key) LIMIT 1
        ) IS NULL
),
tasks AS (DELETE FROM task WHERE id = ANY(ARRAY(SELECT id FROM doomed)) RETURNING id),
results AS (DELETE FROM task_result WHERE key = ANY(ARRAY(SELECT id << {INDEX_BITS} FROM tasks))),
listed AS (INSERT INTO purge SELECT id FROM tasks)
SELECT coalesce(max(id), 0) FROM old
""",
)

_LEFTOVERS = {
    "output": f"key {_KEYS}",
    "attempt": f"key {_KEYS}",
    "task_result": f"key {_KEYS}",
    "dependency": f"task_key = id << {INDEX_BITS}",
    "task_file": "task_id = id",
}

# The inner LIMIT keeps the search to one task's range of the index at a time.
PURGE = {
    table: Query(
        int,
        f"""
        WITH found AS (
            SELECT leftover.ctid AS place FROM unnest(%(ids)s::bigint[]) AS id,
            LATERAL (SELECT ctid FROM {table} WHERE {belongs} LIMIT {PURGE_ROWS}) AS leftover
            LIMIT {PURGE_ROWS}
        ),
        deleted AS (DELETE FROM {table} WHERE ctid = ANY(ARRAY(SELECT place FROM found)))
        SELECT count(*) FROM found
        """,
    )
    for table, belongs in _LEFTOVERS.items()
}

TO_PURGE = Query(int, f"SELECT task_id FROM purge ORDER BY task_id LIMIT {PAGE_SIZE}")
END_PURGE = Statement("DELETE FROM purge WHERE task_id = ANY(%(ids)s::bigint[])")

_UNUSED = """touched_at < now() - interval '1 day'
    AND (SELECT true FROM task_file WHERE sha256 = file.sha256 LIMIT 1) IS NULL"""
FILES = Query(
    StoredFile,
    f"""
    SELECT sha256, size_bytes, {_UNUSED} AS is_unused FROM file
    WHERE sha256 >= %(start)s ORDER BY sha256 LIMIT {PAGE_SIZE}""",
)
DELETE_FILES = Statement(f"DELETE FROM file WHERE sha256 = ANY(%(hashes)s::text[]) AND {_UNUSED}")
DELETE_ENDED_TOTALS = Statement("""
    DELETE FROM collected_total AS total
    WHERE NOT EXISTS (SELECT FROM task_to_run WHERE key = total.key)""")
