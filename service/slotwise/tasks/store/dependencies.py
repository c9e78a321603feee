"""The `dependency` table, which has a row for each task that another waits for."""

from collections.abc import Iterable
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS
from slotwise.db.bulk import insert_sql, integers
from slotwise.db.database import Database, SqlConnection
from slotwise.db.schema.tasks import dependency
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.deltas import counts_sql
from slotwise.tasks.store.rows import UNMADE
from slotwise.tasks.store.tasks import PAGE_SIZE, KeyInPool
from slotwise.v1.task_pb2 import Dependency


class Edge(NamedTuple):
    """The task `key` waits for the task `on_key`. The rest is as in `Dependency`."""

    key: int
    on_key: int
    condition: Dependency.Condition.ValueType
    group: int = 0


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

_HAS_STARTED = f"""(
    SELECT CASE WHEN array_counts IS NULL THEN attempts > 0
        ELSE NOT {counts_sql("task_to_run")} ?| ARRAY['{UNMADE}', 'WAITING', 'PENDING'] END
    FROM task_to_run WHERE key = on_key)"""


def unmet_of(key: str) -> str:
    """SQL for what a task still lacks, as `met` and `on_key`. Alternatives make one row."""
    return f"""(
        SELECT met, on_key FROM dependency
        WHERE task_key = {key} AND group_number = 0 AND met IS NOT true
        UNION ALL
        SELECT CASE WHEN count(met) = count(*) THEN false END, min(on_key) FROM dependency
        WHERE task_key = {key} AND group_number > 0
        GROUP BY group_number HAVING bool_or(met) IS NOT true)"""


_INSERT = Statement(insert_sql(dependency, ["task_key", "on_key", "condition", "group_number"]))
# Locking in a fixed order keeps two workers from deadlocking on one task's dependants.
_MARK = Query(
    KeyInPool,
    f"""UPDATE dependency SET met = CASE condition
        WHEN 'ANY' THEN true
        WHEN 'STARTED' THEN true
        WHEN 'SUCCESS' THEN {_STATE} = 'SUCCEEDED'
        ELSE {_STATE} NOT IN ('SUCCEEDED', 'DELETED') END
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM dependency
        WHERE on_key = ANY({_KEYS}) AND met IS NULL
            AND ({_STATE} IS NOT NULL OR condition = 'STARTED' AND {_HAS_STARTED})
        ORDER BY on_key, task_key, condition, group_number LIMIT {PAGE_SIZE} FOR UPDATE))
    RETURNING task_key AS key,
        coalesce((SELECT pool FROM task_to_run WHERE key = task_key), '') AS pool""",
)
_FIRST_UNMET = Query(
    Unmet,
    f"""SELECT k AS key, on_key, met IS NOT NULL AS has_failed, {_STATE} AS state
    FROM unnest({_KEYS}) AS k, LATERAL (
        SELECT * FROM {unmet_of("k")} AS unmet ORDER BY met NULLS LAST LIMIT 1) AS first""",
)
_DOOMED = Query(
    Doomed,
    f"""WITH RECURSIVE doomed(key, cause) AS (
        SELECT k, 0::bigint FROM unnest({_KEYS}) AS k
        WHERE (SELECT true FROM {unmet_of("k")} AS unmet WHERE NOT met LIMIT 1)
        UNION
        SELECT task_key, key FROM doomed, LATERAL (
            SELECT task_key FROM dependency
            WHERE on_key = key AND condition = 'SUCCESS' AND met IS NULL AND group_number = 0
            OFFSET 0) AS edge)
    SELECT key, cause FROM doomed WHERE cause > 0 LIMIT {PAGE_SIZE}""",
)
_OPEN = Query(
    _Open,
    f"""SELECT task_key AS key, array_agg(on_key) AS on_keys FROM dependency
    WHERE task_key = ANY({_KEYS}) AND met IS NULL GROUP BY task_key""",
)
# The lock makes namesakes that are submitted together see each other.
_LOCK_NAMES = Query(
    int,
    """SELECT count(pg_advisory_xact_lock(hash)) FROM (
        SELECT DISTINCT hashtextextended(name, 0) AS hash FROM unnest(%(names)s::text[]) AS name
        ORDER BY hash) AS ordered""",
)
_UNFINISHED_NAMED = Query(
    int,
    f"""SELECT key FROM task_to_run JOIN task ON key = id << {INDEX_BITS}
    WHERE name = %(name)s::text AND task.user_name = %(user)s::text""",
)
_DEPENDED_ON = Query(int, f"SELECT DISTINCT on_key FROM dependency WHERE on_key = ANY({_KEYS})")


def insert(change: Change, edges: Iterable[Edge]) -> None:
    rows = [
        {
            "task_key": edge.key,
            "on_key": edge.on_key,
            "condition": Dependency.Condition.Name(edge.condition),
            "group_number": edge.group,
        }
        for edge in edges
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


async def lock_names(change: Change, names: Iterable[str]) -> None:
    """Until the commit, keeps anyone else from adding a singleton with one of these names."""
    await change.connection.fetch(_LOCK_NAMES, names=list(names))


async def unfinished_named(connection: SqlConnection | Database, user: str, name: str) -> list[int]:
    return await connection.fetch(_UNFINISHED_NAMED, user=user, name=name)
