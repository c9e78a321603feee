"""The `dependency` table, which has a row for each task that another waits for."""

from collections.abc import Iterable
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS
from slotwise.db.bulk import insert_sql, integers
from slotwise.db.database import Database, SqlConnection
from slotwise.db.schema.tasks import dependency
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import PAGE_SIZE, KeyInPool
from slotwise.v1.task_pb2 import Dependency

Edge = tuple[int, int, int]
"""A dependant's key, the key that it waits for, and the `Dependency.Condition`."""


class Unmet(NamedTuple):
    """A dependency of the task `key` that has failed or is still open."""

    key: int
    on_key: int
    has_failed: bool
    state: str
    """How the task `on_key` ended, if it has."""


class Doomed(NamedTuple):
    """A task that can't run if the task `cause` is skipped."""

    key: int
    cause: int


class _Open(NamedTuple):
    key: int
    on_keys: list[int]


_KEYS = "%(keys)s::bigint[]"
# Retention may delete an old task in the instant between a dependant's admission and its commit.
_STATE = f"""coalesce(
    (SELECT state FROM task_result WHERE key = on_key),
    (SELECT 'DELETED' WHERE (SELECT true FROM task WHERE id = on_key >> {INDEX_BITS}) IS NULL))"""

_INSERT = Statement(insert_sql(dependency, ["task_key", "on_key", "condition"]))
# Locking in a fixed order keeps two workers from deadlocking on one task's dependants.
_MARK = Query(
    KeyInPool,
    f"""UPDATE dependency SET met = CASE condition
        WHEN 'ANY' THEN true
        WHEN 'SUCCESS' THEN {_STATE} = 'SUCCEEDED'
        ELSE {_STATE} NOT IN ('SUCCEEDED', 'DELETED') END
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM dependency
        WHERE on_key = ANY({_KEYS}) AND met IS NULL AND {_STATE} IS NOT NULL
        ORDER BY on_key, task_key, condition LIMIT {PAGE_SIZE} FOR UPDATE))
    RETURNING task_key AS key,
        coalesce((SELECT pool FROM task_to_run WHERE key = task_key), '') AS pool""",
)
_FIRST_UNMET = Query(
    Unmet,
    f"""SELECT k AS key, on_key, met IS NOT NULL AS has_failed, {_STATE} AS state
    FROM unnest({_KEYS}) AS k, LATERAL (
        SELECT met, on_key FROM dependency
        WHERE task_key = k AND met IS NOT true ORDER BY met NULLS LAST LIMIT 1) AS first""",
)
_DOOMED = Query(
    Doomed,
    f"""WITH RECURSIVE doomed(key, cause) AS (
        SELECT k, 0::bigint FROM unnest({_KEYS}) AS k
        WHERE (SELECT true FROM dependency WHERE task_key = k AND NOT met LIMIT 1)
        UNION
        SELECT task_key, key FROM doomed, LATERAL (
            SELECT task_key FROM dependency
            WHERE on_key = key AND condition = 'SUCCESS' AND met IS NULL OFFSET 0) AS edge)
    SELECT key, cause FROM doomed WHERE cause > 0 LIMIT {PAGE_SIZE}""",
)
_OPEN = Query(
    _Open,
    f"""SELECT task_key AS key, array_agg(on_key) AS on_keys FROM dependency
    WHERE task_key = ANY({_KEYS}) AND met IS NULL GROUP BY task_key""",
)
_DEPENDED_ON = Query(int, f"SELECT DISTINCT on_key FROM dependency WHERE on_key = ANY({_KEYS})")


def insert(change: Change, edges: Iterable[Edge]) -> None:
    rows = [
        {"task_key": key, "on_key": on_key, "condition": Dependency.Condition.Name(condition)}  # type: ignore[arg-type]
        for key, on_key, condition in edges
    ]
    change.writes.add_rows(_INSERT, rows)


async def mark(connection: SqlConnection, keys: Iterable[int]) -> list[KeyInPool]:
    """Decides a page of the dependencies on these tasks, and gives the dependant of each.

    The pool is empty for a dependant that has already ended.
    """
    return await connection.fetch(_MARK, keys=integers(keys))


async def first_unmet(change: Change, keys: Iterable[int]) -> list[Unmet]:
    """For each task, a dependency that failed, or else one that is still open, or else nothing."""
    return await change.connection.fetch(_FIRST_UNMET, keys=integers(keys))


async def doomed_by(database: Database, keys: Iterable[int]) -> list[Doomed]:
    """The tasks that need the success of one with a failed dependency, and so on, nearest first."""
    return await database.fetch(_DOOMED, keys=integers(keys))


async def open_dependencies(database: Database, keys: Iterable[int]) -> dict[int, list[int]]:
    """For each task, the keys that it still waits for."""
    return {one.key: one.on_keys for one in await database.fetch(_OPEN, keys=integers(keys))}


async def depended_on(change: Change, keys: Iterable[int]) -> list[int]:
    return await change.connection.fetch(_DEPENDED_ON, keys=integers(keys))
