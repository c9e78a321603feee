"""Working out the new task that runs an ended one again."""

from collections.abc import Collection, Container

from slotwise.common.arrays import format_indices
from slotwise.common.errors import quoted
from slotwise.common.ids import (
    array_index,
    format_first_ids,
    format_task_id,
    parse_task_id,
    task_key,
)
from slotwise.server.errors import failed_precondition
from slotwise.tasks.queries.views import View, read_views
from slotwise.tasks.store import retries
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Dependency, Task

_MOVED_NAMED = 5
_RETRIED_ONE_BY_ONE = 1000
"""An array with more failed elements than this has to be retried as a whole."""


async def task_to_repeat(store: TaskStore, view: View) -> Task:
    """The task to submit. A dependency that was not met moves to that task's latest retry."""
    task_id = format_task_id(view.key)
    if view.live:
        raise failed_precondition(f"task {task_id} has not ended; cancel it or wait")
    task = Task()
    task.CopyFrom(view.spec.task)
    task.queue = await retries.given_queue(store.database, view.key) or view.row.queue
    task.priority = view.row.priority
    if view.row.time_limit_ms:
        task.time_limit.FromMilliseconds(view.row.time_limit_ms)
    task.hold = False
    if view.is_array and view.spec.array:
        throttle = f"%{view.spec.array.throttle}" if view.spec.array.throttle else ""
        task.array = await _failed_indices(store, view.key) + throttle
    elif (index := array_index(view.key)) is not None:
        task.array = str(index)

    unmet = await retries.unmet_dependencies(store.database, view.key)
    latest = await latest_retries(store, unmet)
    is_paired = any(one.paired for one in task.after)
    pairings = await retries.pairings(store.database, view.key) if is_paired else {}
    are_pairs_met = all(pairings.values())
    del task.after[:]
    for dependency in view.spec.task.after:
        if dependency.paired:
            if not are_pairs_met:
                task.after.append(dependency)
        elif (on_key := parse_task_id(dependency.id)) in unmet:
            if not await _is_met_by_retried_elements(store, dependency, latest[on_key]):
                task.after.append(dependency)
                task.after[-1].id = format_task_id(latest[on_key])
        elif dependency.passes_files:
            task.after.append(dependency)
    for dependency in task.after:
        # A stored dependency by name has gained its id, and the name held only within its batch.
        dependency.name = ""
    return task


async def _is_met_by_retried_elements(store: TaskStore, dependency: Dependency, key: int) -> bool:
    """Whether it needs an array's success, and each failed element's own retry has succeeded."""
    is_plain = not (dependency.group or dependency.passes_files)
    if dependency.condition != Dependency.SUCCESS or not is_plain or array_index(key) is not None:
        return False
    array = (await read_views(store, [key])).get(key)
    counts = array.array_counts if array and not array.live else {}
    if not 0 < sum(counts.values()) - counts.get(TaskState.SUCCEEDED, 0) <= _RETRIED_ONE_BY_ONE:
        return False
    latest = await latest_retries(store, await retries.failed_elements(store.database, key))
    if any(failed == again for failed, again in latest.items()):
        return False
    views = await read_views(store, latest.values())
    return all(
        one in views and views[one].row.state == TaskState.SUCCEEDED for one in latest.values()
    )


async def notes_on_retry(store: TaskStore, retry: Task) -> list[str]:
    """Says so if elements that had been moved go back to their array's queue and priority."""
    key = parse_task_id(retry.retry_of)
    if not retry.array or array_index(key) is not None:
        return []
    moved = await retries.moved_elements(store.database, key, _MOVED_NAMED + 1)
    if not moved:
        return []
    names = format_first_ids(moved, _MOVED_NAMED)
    return [
        f"every element of task {retry.id} has the queue {quoted(retry.queue)} and the priority "
        f"{retry.priority}, unlike {names}; an element retried by its own id keeps its own"
    ]


async def _failed_indices(store: TaskStore, key: int) -> str:
    failed = await retries.failed_elements(store.database, key)
    if not failed:
        raise failed_precondition(f"every element of array {format_task_id(key)} succeeded")
    return format_indices(element - key - 1 for element in failed)


async def latest_retries(
    store: TaskStore, keys: Collection[int], met: Container[int] = ()
) -> dict[int, int]:
    """For each task, the key of its latest retry or else its own. One in `met` is not passed."""
    latest = {key: key for key in keys}
    moving = set(keys)
    while moving := {key for key in moving if latest[key] not in met}:
        numbers = await retries.retries_of(store.database, [latest[key] for key in moving])
        candidates = {
            key: {task_key(number, array_index(key)) for number in numbers[latest[key]]}
            for key in moving
        }
        # A retried array has only the elements that failed.
        existing = (await read_views(store, set().union(*candidates.values()))).keys()
        newer = {key: max(some) for key in moving if (some := candidates[key] & existing)}
        latest |= newer
        moving = set(newer)
    return latest
