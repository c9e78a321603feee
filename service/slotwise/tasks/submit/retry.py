"""Running ended tasks again, as new tasks that are linked to the old."""

from slotwise.common.arrays import format_indices
from slotwise.common.ids import (
    INDEX_BITS,
    INDEX_MASK,
    array_index,
    format_task_id,
    head_key,
    last_key,
    parse_task_id,
    task_key,
)
from slotwise.db.bulk import integers
from slotwise.server.errors import failed_precondition
from slotwise.tasks.queries.views import View, read_views
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Task

MAX_DEPENDANTS = 10_000

_QUEUE_ALIAS = "SELECT (SELECT queue_alias FROM task_result WHERE key = %s::bigint)"

_DEPENDANTS = """
    SELECT DISTINCT task_key FROM unnest(%s::bigint[], %s::bigint[]) AS span(first, last),
        LATERAL (SELECT task_key, met FROM dependency WHERE on_key BETWEEN first AND last
                 OFFSET 0) AS edge"""
_SKIPPED_DEPENDANTS = f"""{_DEPENDANTS}
    WHERE NOT met AND (SELECT state FROM task_result WHERE key = task_key) = 'SKIPPED'
        AND (SELECT id FROM task WHERE retry_of = task_key LIMIT 1) IS NULL"""
_DEPENDENT_RETRIES = f"""{_DEPENDANTS}
    WHERE (SELECT retry_of FROM task WHERE id = task_key >> {INDEX_BITS}) IS NOT NULL"""


async def skipped_dependants(store: TaskStore, key: int) -> list[int]:
    """The tasks that were skipped because of this one, however far down, and not yet retried."""
    return await _follow(store, _SKIPPED_DEPENDANTS, key)


async def dependent_retries(store: TaskStore, key: int) -> list[int]:
    """The retries that wait, or waited, for this task, however far down."""
    return await _follow(store, _DEPENDENT_RETRIES, key)


async def _follow(store: TaskStore, dependants_sql: str, key: int) -> list[int]:
    found: set[int] = set()
    newest = {key}
    while newest:
        lasts = [one if one & INDEX_MASK else last_key(one) for one in newest]
        rows = await store.database.rows(dependants_sql, integers(newest), integers(lasts))
        newest = {row[0] for row in rows} - found
        found |= newest
        if len(found) >= MAX_DEPENDANTS:
            break
    return sorted(found)[: MAX_DEPENDANTS - 1]


async def task_to_repeat(store: TaskStore, view: View) -> Task:
    """What to submit. A dependency that was not met moves to that task's latest retry."""
    task_id = format_task_id(view.key)
    if view.live:
        raise failed_precondition(f"task {task_id} has not ended; cancel it or wait")
    task = Task()
    task.CopyFrom(view.spec.task)
    ((alias,),) = await store.database.rows(_QUEUE_ALIAS, view.key)
    task.queue, task.priority = alias or view.row.queue, view.row.priority
    task.hold = False
    if view.is_array and view.spec.array:
        throttle = f"%{view.spec.array.throttle}" if view.spec.array.throttle else ""
        task.array = await _failed_indices(store, view.key) + throttle
    elif (index := array_index(view.key)) is not None:
        task.array = str(index)

    rows = await store.database.rows(
        "SELECT on_key FROM dependency WHERE task_key = %s::bigint AND met IS NOT true",
        head_key(view.key),
    )
    unmet = {row[0] for row in rows}
    del task.after[:]
    for dependency in view.spec.task.after:
        if (on_key := parse_task_id(dependency.id)) in unmet:
            latest = await _latest_retry(store, on_key)
            task.after.add(id=format_task_id(latest), condition=dependency.condition)
    return task


async def _failed_indices(store: TaskStore, key: int) -> str:
    rows = await store.database.rows(
        "SELECT key FROM task_result "
        "WHERE key > %s::bigint AND key <= %s::bigint AND state || '' <> 'SUCCEEDED'",
        key,
        last_key(key),
    )
    if not rows:
        raise failed_precondition(f"every element of array {format_task_id(key)} succeeded")
    return format_indices(row[0] - key - 1 for row in rows)


async def _latest_retry(store: TaskStore, key: int) -> int:
    while True:
        rows = await store.database.rows(
            "SELECT id FROM task WHERE retry_of = ANY(%s::bigint[])", integers({key, head_key(key)})
        )
        candidates = [task_key(row[0], array_index(key)) for row in rows]
        # A retried array has only the elements that failed.
        existing = (await read_views(store, candidates)).keys() & candidates if rows else ()
        if not existing:
            return key
        key = max(existing)
