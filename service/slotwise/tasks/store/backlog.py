"""Counting unfinished tasks. This reads every one of them, so callers keep the answer a while."""

from collections import Counter

from sqlalchemy import text

from slotwise.common.suspension import SUSPENDED
from slotwise.db.database import Database
from slotwise.tasks.store.rows import UNMADE

_COUNT = text(f"""
    SELECT user_name, state, count(*) AS tasks, sum(suspended) AS suspended FROM task_to_run
    WHERE array_counts IS NULL GROUP BY 1, 2
    UNION ALL
    SELECT user_name, CASE WHEN held OR blocked THEN 'WAITING' ELSE 'PENDING' END,
        (array_counts ->> '{UNMADE}')::bigint, 0
    FROM task_to_run WHERE array_counts ->> '{UNMADE}' IS NOT NULL""")


async def count_unfinished(database: Database) -> tuple[Counter[str], Counter[str]]:
    """The counts by user, and the counts by state. Each element of an array counts as one.

    The running tasks that are suspended are also counted under `SUSPENDED`.
    """
    by_user: Counter[str] = Counter()
    by_state: Counter[str] = Counter()
    for row in await database.report(_COUNT):
        by_user[row.user_name] += row.tasks
        by_state[row.state] += row.tasks
        by_state[SUSPENDED] += row.suspended
    return by_user, by_state
