"""Tasks that wait for others.

When a watched task ends, a RESOLVE item marks each dependency on it as met or not. A WAKE item then
has each dependant look at all of its own. A task that is skipped takes the tasks below it along,
a page at a time, so a deep chain costs no more than a wide one.

A task whose start is watched gets a RESOLVE item when it starts, too. An element of a paired array
has dependencies of its own, and waits for those of its array as well.
"""

from collections.abc import Collection

from slotwise.common.ids import format_task_id, head_key
from slotwise.db.bulk import Writes
from slotwise.pushqueue.items import Kind, align_item, dependency_item, push
from slotwise.tasks.store import dependencies as stored
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.dependencies import Edge
from slotwise.tasks.store.rows import UNMADE, ArrayRow, LiveRow, TaskState, ToRun
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.hold import let_go
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.v1.task_pb2 import Dependency


def add_dependencies(change: Change, edges: Collection[Edge]) -> None:
    """Stores new dependencies. The change must hold the locks of the tasks that they are on."""
    stored.insert(change, edges)
    starts = {edge.on_key for edge in edges if edge.condition == Dependency.STARTED}
    for on_key, key in {edge.on_key: edge.key for edge in edges}.items():
        if row := change.rows.get(on_key):
            change.watch(row)
            row.start_watched |= on_key in starts
        if not row or on_key in starts:
            change.items.append(dependency_item(Kind.RESOLVE, change.rows[key].pool, on_key))


async def resolve(store: TaskStore, keys: Collection[int]) -> None:
    """Marks the dependencies on these ended tasks as met or not, and wakes their dependants."""
    async with store.database.transaction() as connection:
        marked = await stored.mark(connection, keys)
        waiting = {one.key: one.pool for one in marked if one.pool}
        items = [dependency_item(Kind.WAKE, pool, key) for key, pool in waiting.items()]
        if len(marked) == PAGE_SIZE:
            pool = next(iter(waiting.values()), "default")
            items += [dependency_item(Kind.RESOLVE, pool, key) for key in keys]
        writes = Writes()
        push(writes, items)
        await writes.run(connection)


async def wake(store: TaskStore, keys: Collection[int]) -> list[int]:
    """Queues each task whose dependencies are all met, and skips each that has a failed one.

    A task with `reuse` may need no queueing, so it stays blocked, and its key is returned.
    """
    reusing = []
    doomed = await stored.doomed_by(store.database, keys)
    async with change_tasks(store, {*keys, *(key for key, _ in doomed)}) as change:
        undecided = {key: row for key, row in change.rows.items() if _is_undecided(row)}
        woken = undecided.keys() & keys
        met_by_all, skipped = set(woken), set()

        def skip(key: int, cause: int, state: str) -> None:
            if _skip(change, undecided.pop(key), cause, state):
                skipped.add(key)

        for unmet in await stored.first_unmet(change, woken):
            met_by_all.remove(unmet.key)
            if unmet.has_failed:
                skip(unmet.key, unmet.on_key, unmet.state)
        for key, cause in doomed:
            if cause in skipped and key in undecided:
                skip(key, cause, TaskState.SKIPPED)
        for key in sorted(met_by_all):
            # An array comes before its elements.
            if key == head_key(key) or not change.head(undecided[key]).blocked:
                if isinstance(row := undecided[key], ToRun) and change.spec(row).task.reuse:
                    reusing.append(key)
                else:
                    _unblock(change, row)
    return reusing


def _is_undecided(row: LiveRow) -> bool:
    return row.blocked and not (row.skip_reason or row.cancel_requested)


def _skip(change: Change, row: LiveRow, cause: int, state: str) -> bool:
    """Skips a task. Gives False for an array with a cancelled element, which ends otherwise."""
    row.skip_reason = f"task {format_task_id(cause)}, which it depends on, ended {state}"
    if isinstance(row, ToRun):
        change.finish(row, TaskState.SKIPPED, row.skip_reason)
        return True
    change.items.append(align_item(row.key))
    return row.array_counts.keys() <= {UNMADE, TaskState.WAITING}


def _unblock(change: Change, row: LiveRow) -> None:
    row.blocked = False
    let_go(change, row)
    if isinstance(row, ArrayRow):
        change.items.append(align_item(row.key))
