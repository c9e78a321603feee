"""Arrays are accepted at once, and their elements made and changed a page at a time."""

from collections.abc import Awaitable, Callable

from slotwise.common.ids import INDEX_MASK, head_key
from slotwise.pushqueue.items import Kind, align_item, dependency_item, expand_item, wind_up_item
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.dependencies import depended_on
from slotwise.tasks.store.rows import UNMADE, ArrayRow, LiveRow, TaskState, ToRun, unmade
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.cancel import cancel
from slotwise.tasks.transitions.hold import let_go
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.tries import join_queue

Transition = Callable[[Change, LiveRow], None]
Check = Callable[[Change, LiveRow], Awaitable[None]]
"""A look at the locked row before a transition, which may read more and may refuse."""


def make_elements(change: Change, head: ArrayRow, most: int) -> list[ToRun]:
    array = change.spec(head).array
    assert array
    made = array.size - unmade(head)
    elements = []
    for index in array.indices(made, made + most):
        row = head.element(head.key + index + 1, UNMADE)
        row.blocked |= _wakes_each(change, head)
        elements.append(row)
        change.add(row)
        if head.cancel_requested or head.skip_reason:
            follow_array(change, row)
        else:
            join_queue(change, row, head.queued_at)
    return elements


def _wakes_each(change: Change, head: LiveRow) -> bool:
    """Whether its elements are let go one by one: for `reuse`, or for dependencies of their own."""
    task = change.spec(head).task
    # A paired dependency is always listed first.
    return task.reuse or (bool(task.after) and task.after[0].paired)


def make_rest_later(change: Change, head: ArrayRow) -> None:
    if unmade(head) and (head.cancel_requested or head.skip_reason):
        change.items.append(wind_up_item(head.key))
    elif unmade(head):
        change.items.append(expand_item(head.pool, head.key, head.priority))


def follow_array(change: Change, row: ToRun) -> None:
    """Brings an element into line with its array's being cancelled, skipped or unblocked."""
    head = change.head(row)
    if head.cancel_requested:
        cancel(change, row)
    elif head.skip_reason:
        change.finish(row, TaskState.SKIPPED, head.skip_reason)
    elif row.blocked and not head.blocked and _wakes_each(change, head):
        change.items.append(dependency_item(Kind.WAKE, row.pool, row.key))
    elif row.blocked and not head.blocked:
        row.blocked = False
        let_go(change, row, head.queued_at)


async def expand(store: TaskStore, key: int, follow_up: bool = True) -> bool:
    """Makes the next page of elements, and says whether more are left."""
    async with change_tasks(store, [key]) as change:
        head = change.rows.get(key)
        if not isinstance(head, ArrayRow) or not unmade(head):
            return False
        elements = make_elements(change, head, PAGE_SIZE)
        await _notice_dependants(change, elements)
        if follow_up:
            make_rest_later(change, head)
    return unmade(head) > 0


async def _notice_dependants(change: Change, elements: list[ToRun]) -> None:
    """Marks the new elements that a task began to depend on before they had rows."""
    by_key = {row.key: row for row in elements}
    for key in await depended_on(change, by_key):
        change.watch(by_key[key])
        by_key[key].start_watched = True


async def align(store: TaskStore, key: int, follow_up: bool = True) -> int | None:
    """Brings the page of elements after `key` into line with their array.

    Returns the key to go on from, if more may be left.
    """
    keys = await store.elements_after(key)
    cursor = keys[-1] if len(keys) == PAGE_SIZE else None
    async with change_tasks(store, [head_key(key), *keys]) as change:
        for row in filter(None, map(change.to_run, keys)):
            follow_array(change, row)
        # Only at the first page is `key` the array's own.
        head = None if key & INDEX_MASK else change.rows.get(key)
        if follow_up and isinstance(head, ArrayRow) and (head.cancel_requested or head.skip_reason):
            make_rest_later(change, head)
        if follow_up and cursor:
            change.items.append(align_item(cursor))
    return cursor


async def apply_to_task(
    store: TaskStore, key: int, transition: Transition, check: Check | None = None
) -> LiveRow | None:
    """Changes a task, an element or an array, in one commit. Gives None if it had ended."""
    while True:
        async with change_tasks(store, [key]) as change:
            row, head = change.rows.get(key), change.rows.get(head_key(key))
            if row:
                if check:
                    await check(change, row)
                transition(change, row)
        if row or not (key & INDEX_MASK and unmade(head)) or await store.ended_among([key]):
            return row
        await expand(store, head_key(key), follow_up=False)
