"""The SQL that says which files exist, and whose they are. Their bytes are in `blobs`."""

from typing import NamedTuple

from slotwise.blobs.postgres import LOST
from slotwise.db.statements import Query, Statement


class Collected(NamedTuple):
    """How much one attempt has collected."""

    files: int
    size_bytes: int


class TaskOwner(NamedTuple):
    user_name: str
    namespace: str


class SizedFile(NamedTuple):
    sha256: str
    size_bytes: int


_HASHES = "%(hashes)b::text[]"


def _touch(hashes: str) -> Query[str]:
    """Touching files keeps them until the task that is about to name them has been stored.

    Every statement locks files in this order, so that two calls about the same ones can't deadlock.
    The query gives those that are not marked as lost.
    """
    return Query(
        str,
        f"""WITH touched AS (UPDATE file SET touched_at = now() WHERE sha256 = ANY(ARRAY(
            SELECT sha256 FROM file WHERE sha256 = ANY({hashes}) ORDER BY sha256 FOR NO KEY UPDATE))
            RETURNING sha256)
        SELECT sha256 FROM touched
        WHERE (SELECT {LOST} FROM upload WHERE sha256 = touched.sha256) IS NOT TRUE""",
    )


_OWNED = f"FROM file_owner AS owned WHERE sha256 = ANY({_HASHES}) AND user_name = %(user)s"
TOUCH = _touch(_HASHES)
TOUCH_OWNED = _touch(f"ARRAY(SELECT sha256 {_OWNED})")
OWNED = Query(
    SizedFile,
    f"""SELECT sha256, (SELECT size_bytes FROM file WHERE file.sha256 = owned.sha256) AS size_bytes
    {_OWNED}""",
)
# It locks all the files, and gives the new ones, which alone have no `xmax`. The second of two
# racing uploads waits here for the first.
ADD = Query(
    str,
    f"""WITH added AS (
        INSERT INTO file (sha256, size_bytes)
        SELECT * FROM unnest({_HASHES}, %(sizes)s::bigint[]) ORDER BY 1
        ON CONFLICT (sha256) DO UPDATE SET touched_at = now() RETURNING sha256, xmax = 0 AS is_new)
    SELECT sha256 FROM added WHERE is_new""",
)
ADD_OWNER = Statement(
    f"INSERT INTO file_owner SELECT unnest({_HASHES}), %(user)s ON CONFLICT DO NOTHING"
)
# The lock makes a deletion of the task wait, so that it finds these rows.
LINK = Query(
    str,
    f"""INSERT INTO task_file SELECT id, unnest({_HASHES})
    FROM (SELECT id FROM task WHERE id = %(task_id)s FOR KEY SHARE) AS kept
    ON CONFLICT DO NOTHING RETURNING sha256""",
)
OF_TASK = Query(
    SizedFile,
    f"""
    SELECT wanted AS sha256, (SELECT size_bytes FROM file WHERE sha256 = wanted) AS size_bytes
    FROM unnest({_HASHES}) AS wanted
    WHERE (SELECT true FROM task_file WHERE task_id = %(task_id)s AND sha256 = wanted)
        OR (SELECT true FROM listed_file WHERE sha256 = wanted AND list_id = (
            SELECT file_list.id FROM file_list
            WHERE file_list.sha256 = %(list)s
                AND user_name = (SELECT user_name FROM task WHERE id = %(task_id)s)
                AND (SELECT true FROM task_file WHERE task_id = %(task_id)s AND sha256 = %(list)s)
        ))""",
)
TASK_OWNER = Query(TaskOwner, "SELECT user_name, namespace FROM task WHERE id = %(task_id)s")
EXISTING_TASKS = Query(int, "SELECT id FROM task WHERE id = ANY(%(ids)s::bigint[])")
ADD_TO_TOTAL = Query(
    Collected,
    """
    INSERT INTO collected_total AS total (key, attempt, files, size_bytes)
    VALUES (%(key)s, %(attempt)s, %(files)s, %(size_bytes)s) ON CONFLICT (key, attempt) DO UPDATE
    SET files = total.files + excluded.files, size_bytes = total.size_bytes + excluded.size_bytes
    RETURNING files, size_bytes""",
)
TOTAL_WITH = Query(
    Collected,
    """
    SELECT files + 1 AS files, size_bytes + %(size_bytes)s AS size_bytes FROM collected_total
    WHERE key = %(key)s AND attempt = %(attempt)s AND NOT EXISTS (
        SELECT FROM task_file WHERE task_id = %(task_id)s AND sha256 = %(sha256)s)""",
)

LIST_ENTRIES = Query(
    int, "SELECT entries FROM file_list WHERE sha256 = %(sha256)s AND user_name = %(user)s"
)
ADD_LIST = Statement("""
    WITH list AS (
        INSERT INTO file_list (sha256, user_name, entries)
        VALUES (%(sha256)s, %(user)s, %(entries)s) ON CONFLICT DO NOTHING RETURNING id)
    INSERT INTO listed_file SELECT id, string_to_table(%(hashes)s::text, ' ') FROM list""")
