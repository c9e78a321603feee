"""Tasks that wait for others.

When a watched task ends, a RESOLVE item marks each dependency on it as met or not. A WAKE item then
has each dependant look at all of its own. A task that is skipped takes the tasks below it along,
a page at a time, so a deep chain costs no more than a wide one.
"""

from collections.abc import Collection

from slotwise.common.ids import INDEX_BITS, format_task_id
from slotwise.db.bulk import Writes, insert_sql, integers
from slotwise.db.schema import tasks as tables
from slotwise.pushqueue.items import Kind, align_item, dependency_item, push
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import UNMADE, TaskState, ToRun
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.hold import let_go
from slotwise.v1.task_pb2 import Dependency

Edge = tuple[int, int, int]
"""A dependant's key, the key that it waits for, and the `Dependency.Condition`."""

_INSERT = insert_sql(tables.dependency, ["task_key", "on_key", "condition"])

# Retention may delete an old task in the instant between a dependant's admission and its commit.
_STATE = f"""coalesce(
    (SELECT state FROM task_result WHERE key = on_key),
    (SELECT 'DELETED' WHERE (SELECT true FROM task WHERE id = on_key >> {INDEX_BITS}) IS NULL))"""
# Locking in a fixed order keeps two workers from deadlocking on one task's dependants.
_MARK = f"""
    UPDATE dependency SET met = CASE condition
        WHEN 'ANY' THEN true
        WHEN 'SUCCESS' THEN {_STATE} = 'SUCCEEDED'
        ELSE {_STATE} NOT IN ('SUCCEEDED', 'DELETED') END
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM dependency
        WHERE on_key = ANY(%s::bigint[]) AND met IS NULL AND {_STATE} IS NOT NULL
        ORDER BY on_key, task_key, condition LIMIT {PAGE_SIZE} FOR UPDATE))
    RETURNING task_key, on_key, (SELECT pool FROM task_to_run WHERE key = task_key)"""

# The first dependency that failed, or else one that is still open, or else none.
_VERDICTS = f"""
    SELECT k, met, on_key, {_STATE} FROM unnest(%s::bigint[]) AS k, LATERAL (
        SELECT met, on_key FROM dependency
        WHERE task_key = k AND met IS NOT true ORDER BY met NULLS LAST LIMIT 1) AS first"""

# The tasks that need the success of one with a failed dependency, and so on down, nearest first.
_DOOMED = f"""
    WITH RECURSIVE doomed(key, cause) AS (
        SELECT k, 0::bigint FROM unnest(%s::bigint[]) AS k
        WHERE (SELECT true FROM dependency WHERE task_key = k AND NOT met LIMIT 1)
        UNION
        SELECT task_key, key FROM doomed, LATERAL (
            SELECT task_key FROM dependency
            WHERE on_key = key AND condition = 'SUCCESS' AND met IS NULL OFFSET 0) AS edge)
    SELECT key, cause FROM doomed WHERE cause > 0 LIMIT {PAGE_SIZE}"""


def add_dependencies(change: Change, edges: Collection[Edge]) -> None:
    """The change must hold the locks of the tasks that are waited for."""
    rows = [
        {"task_key": key, "on_key": on_key, "condition": Dependency.Condition.Name(condition)}  # type: ignore[arg-type]
        for key, on_key, condition in edges
    ]
    change.writes.add_rows(_INSERT, rows)
    for on_key, key in {on_key: key for key, on_key, _ in edges}.items():
        if row := change.rows.get(on_key):
            change.watch(row)
        else:
            change.items.append(dependency_item(Kind.RESOLVE, change.rows[key].pool, on_key))


async def resolve(store: TaskStore, keys: Collection[int]) -> None:
    async with store.database.transaction() as session:
        marked = await session.rows(_MARK, integers(keys))
        waiting = {key: pool for key, _, pool in marked if pool}
        items = [dependency_item(Kind.WAKE, pool, key) for key, pool in waiting.items()]
        if len(marked) == PAGE_SIZE:
            pool = next(iter(waiting.values()), "default")
            items += [dependency_item(Kind.RESOLVE, pool, key) for key in keys]
        writes = Writes()
        push(writes, items)
        await writes.run(session)


async def wake(store: TaskStore, keys: Collection[int]) -> None:
    """Lets go or skips those of the tasks whose dependencies now decide that."""
    doomed = await store.database.rows(_DOOMED, integers(keys))
    async with store.change({*keys, *(key for key, _ in doomed)}) as change:
        undecided = {key: row for key, row in change.rows.items() if _is_undecided(row)}
        woken = undecided.keys() & keys
        met_by_all, skipped = set(woken), set()

        def skip(key: int, cause: int, state: str) -> None:
            if _skip(change, undecided.pop(key), cause, state):
                skipped.add(key)

        for key, met, on_key, state in await change.session.rows(_VERDICTS, integers(woken)):
            met_by_all.remove(key)
            if met is not None:
                skip(key, on_key, state)
        for key, cause in doomed:
            if cause in skipped and key in undecided:
                skip(key, cause, TaskState.SKIPPED)
        for key in sorted(met_by_all):
            _unblock(change, undecided[key])


def _is_undecided(row: ToRun) -> bool:
    return row.blocked and not (row.skip_reason or row.cancel_requested)


def _skip(change: Change, row: ToRun, cause: int, state: str) -> bool:
    """Says whether it will end SKIPPED, which an array with a cancelled element will not."""
    row.skip_reason = f"task {format_task_id(cause)}, which it depends on, ended {state}"
    if row.array_counts is None:
        change.finish(row, TaskState.SKIPPED, row.skip_reason)
        return True
    change.save(row)
    change.items.append(align_item(row.key))
    return row.array_counts.keys() <= {UNMADE, TaskState.WAITING}


def _unblock(change: Change, row: ToRun) -> None:
    row.blocked = False
    let_go(change, row)
    if row.array_counts is not None:
        change.items.append(align_item(row.key))


async def open_dependencies(store: TaskStore, keys: Collection[int]) -> dict[int, list[int]]:
    """For each task, the keys that it still waits for."""
    rows = await store.database.rows(
        "SELECT task_key, array_agg(on_key) FROM dependency "
        "WHERE task_key = ANY(%s::bigint[]) AND met IS NULL GROUP BY task_key",
        integers(keys),
    )
    return {row[0]: row[1] for row in rows}
