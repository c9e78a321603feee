"""The SQL that says which files exist, and whose they are. Their bytes are in `blobs`."""

from typing import NamedTuple

from slotwise.db.statements import Query, Statement


class Collected(NamedTuple):
    """How much one attempt has collected."""

    files: int
    size_bytes: int


class TaskOwner(NamedTuple):
    user_name: str
    namespace: str


# The second of two racing uploads waits here for the first, and then inserts nothing.
ADD = Statement(
    "INSERT INTO file (sha256, size_bytes) VALUES (%(sha256)s, %(size)s) ON CONFLICT DO NOTHING"
)
TOUCH = Statement("UPDATE file SET touched_at = now() WHERE sha256 = %(sha256)s")
# Touching them keeps them until the task that is about to name them has been stored. The locks are
# taken in order, so that two calls about the same files cannot deadlock.
TOUCH_OWNED = Query(
    str,
    """
    UPDATE file SET touched_at = now() WHERE sha256 = ANY(ARRAY(
        SELECT sha256 FROM file WHERE sha256 = ANY(ARRAY(
            SELECT sha256 FROM file_owner
            WHERE sha256 = ANY(%(hashes)s::text[]) AND user_name = %(user)s))
        ORDER BY sha256 FOR NO KEY UPDATE))
    RETURNING sha256""",
)
ADD_OWNER = Statement("INSERT INTO file_owner VALUES (%(sha256)s, %(user)s) ON CONFLICT DO NOTHING")
LINK = Statement("INSERT INTO task_file VALUES (%(task_id)s, %(sha256)s) ON CONFLICT DO NOTHING")
SIZE = Query(
    int,
    """
    SELECT size_bytes FROM task_file JOIN file USING (sha256)
    WHERE task_id = %(task_id)s AND sha256 = %(sha256)s""",
)
TASK_OWNER = Query(TaskOwner, "SELECT user_name, namespace FROM task WHERE id = %(task_id)s")
ADD_TO_TOTAL = Query(
    Collected,
    """
    INSERT INTO collected_total AS total (key, attempt, files, size_bytes)
    VALUES (%(key)s, %(attempt)s, 1, %(size_bytes)s) ON CONFLICT (key, attempt) DO UPDATE
    SET files = total.files + 1, size_bytes = total.size_bytes + excluded.size_bytes
    RETURNING files, size_bytes""",
)
TOTAL_WITH = Query(
    Collected,
    """
    SELECT files + 1 AS files, size_bytes + %(size_bytes)s AS size_bytes FROM collected_total
    WHERE key = %(key)s AND attempt = %(attempt)s AND NOT EXISTS (
        SELECT FROM task_file WHERE task_id = %(task_id)s AND sha256 = %(sha256)s)""",
)
