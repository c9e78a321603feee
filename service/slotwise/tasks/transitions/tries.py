"""Starting a try at placing a task, and taking one back."""

import os

from slotwise.common.ids import INDEX_MASK, format_task_id
from slotwise.pushqueue.items import Kind, cancel_item, dependency_item, enqueue_item
from slotwise.tasks.reservations import encode_reservation
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import ArraySetting, TaskState, ToRun, seconds_of

_LEAST_CHANCE_SECONDS = 1.0
"""A slice that may not wait must still outlive its begin time, or it would never be tried."""


def join_queue(change: Change, row: ToRun, queued_at: float | None = None) -> None:
    """Puts a task in the queue with its first slice, unless something holds it back."""
    row.queued_at = max(queued_at or change.now, _begins_at(change, row))
    if row.held or row.blocked:
        row.slice_index = row.resubmits = 0
        row.expires_at = None
        _clear_try(row)
        change.set_state(row, TaskState.WAITING)
        waits_for_array = row.key & INDEX_MASK and change.head(row).blocked
        if change.spec(row).task.reuse and not (row.held or waits_for_array):
            change.items.append(dependency_item(Kind.WAKE, row.pool, row.key))
    else:
        start_slice(change, row, 0, row.queued_at)


def start_slice(change: Change, row: ToRun, index: int, at: float) -> None:
    """Makes a slice the current one, with a deadline that counts from `at`."""
    row.slice_index, row.resubmits = index, 0
    _enter_queue_of_slice(change, row)
    set_deadline(change, row, at)
    start_try(change, row)


def _enter_queue_of_slice(change: Change, row: ToRun) -> None:
    slices = change.spec(row).task.slices
    part = slices[row.slice_index]
    if part.queue and any(one.queue == row.given_queue for one in slices):
        row.set_queue(part.queue, part.cluster_queue)
        if row.key & INDEX_MASK:
            # The element now has a queue of its own, until its array is next moved.
            count = (change.head(row).changes or {}).get(ArraySetting.QUEUE, 0)
            row.changes = {**(row.changes or {}), ArraySetting.QUEUE: count}


def set_deadline(change: Change, row: ToRun, start: float) -> None:
    part = change.spec(row).task.slices[row.slice_index]
    row.expires_at = None
    if part.HasField("expire"):
        seconds, begins_at = seconds_of(part.expire), _begins_at(change, row)
        if begins_at > change.now:
            start, seconds = max(start, begins_at), max(seconds, _LEAST_CHANCE_SECONDS)
        row.expires_at = start + seconds


def _begins_at(change: Change, row: ToRun) -> float:
    task = change.spec(row).task
    return seconds_of(task.begin_time) if task.HasField("begin_time") else 0


def start_try(change: Change, row: ToRun) -> None:
    """Gives the current slice a new TaskToRun and reservation. Its deadline stays."""
    task_id = format_task_id(row.key)
    random = os.urandom(20).hex()
    _clear_try(row)
    row.to_run_id += 1
    # The random part keeps names apart after a restore, and where farms share a backend.
    plain_id = task_id.replace("[", "_").rstrip("]")
    row.reservation_id = f"{plain_id}-{row.to_run_id}-{random[:8]}"
    row.secret = random[8:]
    change.set_state(row, TaskState.PENDING)
    body = encode_reservation(row, change.spec(row), task_id)
    in_array = bool(row.key & INDEX_MASK)
    change.items.append(
        enqueue_item(row.pool, row.key, row.reservation_id, row.priority, in_array, body)
    )


def withdraw(change: Change, row: ToRun) -> None:
    """Has the backend drop the row's reservation, if it has one."""
    if row.reservation_id:
        running = row.state == TaskState.RUNNING
        change.items.append(
            cancel_item(row.pool, row.key, row.reservation_id, running, row.cancel_forced)
        )


def _clear_try(row: ToRun) -> None:
    row.reservation_id = row.secret = row.claims = None
