"""The SQL that deletes tasks and unused files, a bounded number of rows at a time."""

from typing import NamedTuple

from slotwise.blobs.postgres import drop_objects_sql
from slotwise.common.ids import INDEX_BITS, INDEX_MASK
from slotwise.db.schema.tasks import attempts_in_results_sql
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.files import SizedFile
from slotwise.tasks.store.usage import keep_use_sql

PAGE_SIZE = 500
PURGE_ROWS = 2000


class StoredFile(NamedTuple):
    sha256: str
    size_bytes: int
    is_unused: bool


class OldTasks(NamedTuple):
    last_id: int
    """The last old task on the page, or 0 if it has none."""
    locked: list[int]
    """Those that also ended long enough ago."""


def _keys_of(task_id: str) -> str:
    return f"BETWEEN {task_id} << {INDEX_BITS} AND ({task_id} << {INDEX_BITS}) + {INDEX_MASK}"


_CUTOFF = "now() - make_interval(secs => %(seconds)s)"
_KEYS = _keys_of("id")
# An unfinished task that needs the task `id`. A dependant does. So does a retry, however far down,
# which goes on from its checkpoint. And so does a dependant of an array's retry, which gets the
# files of the elements that were not run again.
_UNFINISHED_DEPENDANT = f"""
    WITH RECURSIVE line(first, number) AS (
        SELECT id, id
        UNION ALL
        SELECT first, retry.id FROM line, LATERAL (
            SELECT id FROM task WHERE retry_of {_keys_of("number")} OFFSET 0) AS retry)
    SELECT task_key FROM line, LATERAL (
        SELECT task_key FROM dependency
        WHERE on_key {_keys_of("number")} AND (number = first OR (
            SELECT true FROM task_result
            WHERE key {_keys_of("first")} AND key > first << {INDEX_BITS} LIMIT 1))
        UNION ALL
        SELECT number << {INDEX_BITS} WHERE number <> first
        OFFSET 0) AS needing
    WHERE (SELECT true FROM task_to_run WHERE key = task_key) LIMIT 1"""
_DELETE_DOOMED = f"""
tasks AS (DELETE FROM task WHERE id = ANY(ARRAY(SELECT id FROM doomed)) RETURNING id),
results AS (
    DELETE FROM task_result WHERE key = ANY(ARRAY(SELECT id << {INDEX_BITS} FROM tasks))
    RETURNING *
),
kept AS ({keep_use_sql(attempts_in_results_sql("results"))}),
listed AS (INSERT INTO purge (task_id, ended_at) SELECT key >> {INDEX_BITS}, ended_at FROM results)
"""

# It deletes an ended task, or else gives a task that still depends on it.
DELETE_TASK = Query(
    int,
    f"""
WITH asked AS (SELECT %(id)s::bigint AS id),
dependant AS (SELECT task_key FROM asked, LATERAL ({_UNFINISHED_DEPENDANT}) AS found),
doomed AS (SELECT id FROM asked WHERE NOT EXISTS (SELECT FROM dependant)),
{_DELETE_DOOMED},
letters AS (DELETE FROM dead_letter WHERE task_key >> {INDEX_BITS} = (SELECT id FROM tasks))
SELECT task_key FROM dependant
""",
)

# Ids rise with time, so a pass is over at the first page that has no old task. A task that is being
# reused just now is locked already, and waits for the next pass.
LOCK_OLD_TASKS = Query(
    OldTasks,
    f"""
WITH cutoff AS (SELECT {_CUTOFF} AS time),
old AS (
    SELECT id FROM (
        SELECT id, created_at FROM task WHERE id > %(after)s::bigint ORDER BY id LIMIT {PAGE_SIZE}
    ) AS page WHERE created_at < (SELECT time FROM cutoff)
),
due AS (
    SELECT id FROM old
    WHERE (SELECT ended_at FROM task_result WHERE key = id << {INDEX_BITS})
        < (SELECT time FROM cutoff)
)
SELECT coalesce(max(id), 0) AS last_id, ARRAY(
    SELECT id FROM task WHERE id = ANY(ARRAY(SELECT id FROM due)) FOR UPDATE SKIP LOCKED) AS locked
FROM old
""",
)
# A task stays for as long as those that reused its result, since it holds their output. This is a
# statement of its own so that it sees every reuse that was committed before the locks were taken.
DELETE_TASKS = Statement(f"""
WITH doomed AS (
    SELECT id FROM unnest(%(ids)s::bigint[]) AS id
    WHERE ({_UNFINISHED_DEPENDANT}) IS NULL
        AND (SELECT true FROM reuse WHERE source_key {_KEYS} LIMIT 1) IS NULL
),
{_DELETE_DOOMED}
SELECT id FROM tasks
""")

# Attempts go before output, as a late result may add output for as long as its attempt exists.
_LEFTOVERS = {
    "attempt": f"key {_KEYS}",
    "output": f"key {_KEYS}",
    "task_result": f"key {_KEYS}",
    "reuse": f"key {_KEYS}",
    "checkpoint": f"key {_KEYS}",
    "collected_total": f"key {_KEYS}",
    "dependency": f"task_key {_KEYS}",
}
# What else is done with a table's rows as they go.
_WITH_DELETED = {
    "attempt": f"RETURNING *), kept AS ({keep_use_sql('TABLE deleted')}",
    "task_result": f"RETURNING *), kept AS ({keep_use_sql(attempts_in_results_sql('deleted'))}",
    "output": """RETURNING object), dropped AS (
        INSERT INTO dropped_object SELECT DISTINCT object FROM deleted WHERE object IS NOT NULL
        ON CONFLICT DO NOTHING""",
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
        deleted AS (
            DELETE FROM {table} WHERE ctid = ANY(ARRAY(SELECT place FROM found))
            {_WITH_DELETED.get(table, "")})
        SELECT count(*) FROM found
        """,
    )
    for table, belongs in _LEFTOVERS.items()
}


def _release(table: str, found: str) -> Query[SizedFile]:
    """Deletes a page of links to files, which `found` gives with the time of their last use.

    An unused file waits a day for the task that is about to name it. These need not, unless a user
    has uploaded or asked about them since that time.
    """
    return Query(
        SizedFile,
        f"""
        WITH found AS ({found} LIMIT {PURGE_ROWS}),
        deleted AS (DELETE FROM {table} WHERE ctid = ANY(ARRAY(SELECT place FROM found))),
        unwanted AS (
            SELECT sha256 FROM found
            WHERE (SELECT touched_at FROM file WHERE sha256 = found.sha256) <= used_at
                OR (SELECT true FROM file_owner WHERE sha256 = found.sha256 LIMIT 1) IS NULL),
        expired AS (
            UPDATE file SET touched_at = 'epoch' WHERE sha256 = ANY(ARRAY(
                SELECT sha256 FROM file WHERE sha256 = ANY(ARRAY(SELECT sha256 FROM unwanted))
                ORDER BY sha256 FOR NO KEY UPDATE)))
        SELECT sha256, (SELECT size_bytes FROM file WHERE sha256 = found.sha256) AS size_bytes
        FROM found ORDER BY sha256
        """,
    )


RELEASE_TASK_FILES = _release(
    "task_file",
    f"""SELECT place, sha256, (SELECT ended_at FROM purge WHERE task_id = id) AS used_at
    FROM unnest(%(ids)s::bigint[]) AS id, LATERAL (
        SELECT ctid AS place, sha256 FROM task_file WHERE task_id = id LIMIT {PURGE_ROWS}) AS link
    """,
)
RELEASE_LISTED_FILES = _release(
    "listed_file",
    """SELECT ctid AS place, sha256, (SELECT created_at FROM file_list WHERE id = %(id)s) AS used_at
    FROM listed_file WHERE list_id = %(id)s""",
)
DELETED_LIST = Query(int, "SELECT id FROM file_list WHERE sha256 IS NULL LIMIT 1")
END_LIST = Statement("DELETE FROM file_list WHERE id = %(id)s")

TO_PURGE = Query(int, f"SELECT task_id FROM purge ORDER BY task_id LIMIT {PAGE_SIZE}")
END_PURGE = Statement("DELETE FROM purge WHERE task_id = ANY(%(ids)s::bigint[])")

_UNUSED = """touched_at < now() - interval '1 day'
    AND (SELECT true FROM task_file WHERE sha256 = file.sha256 LIMIT 1) IS NULL
    AND (SELECT true FROM listed_file WHERE sha256 = file.sha256 LIMIT 1) IS NULL"""
FILES = Query(
    StoredFile,
    f"""
    SELECT sha256, size_bytes, {_UNUSED} AS is_unused FROM file
    WHERE sha256 >= %(start)s ORDER BY sha256 LIMIT {PAGE_SIZE}""",
)
_THEIR_UPLOADS = "SELECT id FROM upload WHERE sha256 = ANY(ARRAY(SELECT sha256 FROM deleted))"
DELETE_FILES = Statement(f"""
    WITH deleted AS (
        DELETE FROM file WHERE sha256 = ANY(%(hashes)s::text[]) AND {_UNUSED} RETURNING sha256)
    {drop_objects_sql(_THEIR_UPLOADS)}
""")
DELETE_ENDED_TOTALS = Statement("""
    DELETE FROM collected_total AS total
    WHERE NOT EXISTS (SELECT FROM task_to_run WHERE key = total.key)""")
