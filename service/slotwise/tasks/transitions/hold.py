"""Holding, releasing and moving a task. What runs is left running.

A change to an array is written on the array's row alone. Each element takes it from there the next
time that it is locked, and an ALIGN item sees to it that every element is.
"""

from slotwise.common.ids import INDEX_MASK
from slotwise.pushqueue.items import align_item
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import ArrayRow, ArraySetting, LiveRow, TaskState, ToRun, is_running
from slotwise.tasks.transitions.clock import set_running_limit
from slotwise.tasks.transitions.move import Move
from slotwise.tasks.transitions.tries import join_queue, start_try, withdraw


def hold(change: Change, row: LiveRow) -> None:
    if not is_running(row):
        before = row.settings
        row.held = True
        _record(change, row, ArraySetting.HELD)
        _requeue(change, row, before)


def hold_next_try(change: Change, row: ToRun) -> None:
    """Has a running task wait for a release, should it be queued again."""
    row.held = True
    _record(change, row, ArraySetting.HELD)


def release(change: Change, row: LiveRow) -> None:
    before = row.settings
    row.held = False
    _record(change, row, ArraySetting.HELD)
    _requeue(change, row, before)


def move(change: Change, row: LiveRow, to: Move) -> None:
    """Makes a move. A running task takes only its time limit.

    A pending task keeps its deadline and the time at which it joined the queue.
    """
    if to.time_limit_ms:
        _record(change, row, ArraySetting.TIME_LIMIT)
    if isinstance(row, ToRun) and is_running(row):
        if to.time_limit_ms:
            set_running_limit(change, row, to.time_limit_ms)
        return
    before = row.settings
    row.time_limit_ms = to.time_limit_ms or row.time_limit_ms
    if to.queue:
        row.set_queue(*to.queue)
        _record(change, row, ArraySetting.QUEUE)
    if to.priority is not None:
        row.priority = to.priority
        _record(change, row, ArraySetting.PRIORITY)
    _requeue(change, row, before)


def take_array_settings(change: Change, row: LiveRow) -> None:
    """Gives an element its array's settings. A running one takes only the time limit."""
    head = change.head(row)
    if not head.changes:
        return
    if isinstance(row, ToRun) and is_running(row):
        if head.time_limit_ms and ArraySetting.TIME_LIMIT in row.newer_settings(head):
            set_running_limit(change, row, head.time_limit_ms)
    else:
        before = row.settings
        row.inherit(head)
        _requeue(change, row, before, head.queued_at)


def let_go(change: Change, row: LiveRow, at: float | None = None) -> None:
    """Queues a waiting task unless it is still held back. `at` is when its array was queued."""
    if isinstance(row, ArrayRow):
        row.queued_at = change.now
    elif row.state == TaskState.WAITING:
        join_queue(change, row, at if (at or 0) > (row.queued_at or 0) else None)


def _record(change: Change, row: LiveRow, setting: ArraySetting) -> None:
    """Counts the change, so that the later of a change to an array and to its element wins."""
    is_array = isinstance(row, ArrayRow)
    if is_array or row.key & INDEX_MASK:
        count = (change.head(row).changes or {}).get(setting, 0)
        row.changes = {**(row.changes or {}), setting: count + is_array}
    if is_array and (item := align_item(row.key)) not in change.items:
        change.items.append(item)


def _requeue(
    change: Change, row: LiveRow, before: dict[ArraySetting, object], at: float | None = None
) -> None:
    """Makes the row's state and reservation fit its settings, if they are no longer as `before`."""
    if row.settings == before:
        return
    if isinstance(row, ToRun) and row.reapable:
        withdraw(change, row)
        (join_queue if row.held else start_try)(change, row)
    elif before[ArraySetting.HELD] and not row.held:
        let_go(change, row, at)
