"""Arrays are accepted at once, and their elements made and changed a page at a time."""

from collections.abc import Callable

from slotwise.common.ids import INDEX_MASK, head_key
from slotwise.db.bulk import integers
from slotwise.pushqueue.items import align_item, expand_item, wind_up_item
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import UNMADE, TaskState, ToRun
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.cancel import cancel
from slotwise.tasks.transitions.hold import let_go
from slotwise.tasks.transitions.tries import join_queue

Transition = Callable[[Change, ToRun], None]


def unmade(head: ToRun | None) -> int:
    return (head.array_counts or {}).get(UNMADE, 0) if head else 0


def make_elements(change: Change, head: ToRun, most: int) -> list[ToRun]:
    array = change.spec(head).array
    assert array and head.array_counts is not None
    made = array.size - unmade(head)
    elements = []
    for index in array.indices(made, made + most):
        key = head.key + index + 1
        row = ToRun(key, UNMADE, head.user_name, head.pool, head.queue, head.priority)
        row.held, row.blocked = head.held, head.blocked
        row.queue_alias = head.queue_alias
        elements.append(row)
        change.add(row)
        if head.cancel_requested or head.skip_reason:
            follow_array(change, row)
        else:
            join_queue(change, row, head.queued_at)
    return elements


def make_rest_later(change: Change, head: ToRun) -> None:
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
    elif row.blocked and not head.blocked:
        row.blocked = False
        let_go(change, row, head.queued_at)


async def expand(store: TaskStore, key: int, follow_up: bool = True) -> bool:
    """Makes the next page of elements, and says whether more are left."""
    async with store.change([key]) as change:
        head = change.rows.get(key)
        if head is None or not unmade(head):
            return False
        elements = make_elements(change, head, PAGE_SIZE)
        await _notice_dependants(change, elements)
        if follow_up:
            make_rest_later(change, head)
    return unmade(head) > 0


async def _notice_dependants(change: Change, elements: list[ToRun]) -> None:
    """A task may depend on an element that had no row to mark."""
    by_key = {row.key: row for row in elements}
    for (key,) in await change.session.rows(
        "SELECT DISTINCT on_key FROM dependency WHERE on_key = ANY(%s::bigint[])", integers(by_key)
    ):
        change.watch(by_key[key])


async def align(store: TaskStore, key: int, follow_up: bool = True) -> int | None:
    """Brings the page of elements after `key` into line with their array.

    Returns the key to go on from, if more may be left.
    """
    keys = await store.elements_after(key)
    cursor = keys[-1] if len(keys) == PAGE_SIZE else None
    async with store.change([head_key(key), *keys]) as change:
        for row in filter(None, map(change.rows.get, keys)):
            follow_array(change, row)
        # Only at the first page is `key` the array's own.
        head = None if key & INDEX_MASK else change.rows.get(key)
        if follow_up and head and (head.cancel_requested or head.skip_reason):
            make_rest_later(change, head)
        if follow_up and cursor:
            change.items.append(align_item(cursor))
    return cursor


async def apply_to_task(store: TaskStore, key: int, transition: Transition) -> ToRun | None:
    """Changes a task, an element or an array, in one commit. None if it had ended."""
    while True:
        async with store.change([key]) as change:
            row, head = change.rows.get(key), change.rows.get(head_key(key))
            if row:
                transition(change, row)
        if row or not (key & INDEX_MASK and unmade(head)) or await _has_ended(store, key):
            return row
        await expand(store, head_key(key), follow_up=False)


async def _has_ended(store: TaskStore, key: int) -> bool:
    return bool(await store.database.rows("SELECT FROM task_result WHERE key = %s::bigint", key))
