"""The push-queue items that tell of a task's start or end."""

import uuid

from slotwise.pushqueue.items import NewItem, notice_item
from slotwise.tasks.store.rows import ArrayRow, LiveRow, TaskState, set_time
from slotwise.v1.stored_pb2 import Notice
from slotwise.v1.task_pb2 import Task


def notice_items(
    task: Task, row: LiveRow, state: TaskState, now: float, message: str = ""
) -> list[NewItem]:
    """An item for each recipient, if the task asks to be told that it has reached this state.

    An item holds all that its notice says, so it can be sent even after the task is deleted.
    """
    if not _events_of(state) & set(task.notify_on or [Task.END]):
        return []
    notice = Notice(
        task_id=task.id,
        state=state,
        user=task.user,
        name=task.name,
        project=task.project,
        queue=row.queue,
        message=message,
    )
    set_time(notice.time, now)
    if isinstance(row, ArrayRow):
        if state != TaskState.RUNNING:
            notice.array_counts.update(row.array_counts)
    elif row.claims and row.claims.attempt.HasField("exit_code"):
        notice.exit_code = row.claims.attempt.exit_code
    items = []
    for recipient in task.notify:
        notice.id = str(uuid.uuid4())
        notice.channel, _, notice.address = recipient.partition(":")
        items.append(notice_item(row.pool, row.key, notice.channel, notice.SerializeToString()))
    return items


def _events_of(state: TaskState) -> set[int]:
    if state == TaskState.RUNNING:
        return {Task.BEGIN}
    return {Task.END} if state == TaskState.SUCCEEDED else {Task.END, Task.FAILURE}
