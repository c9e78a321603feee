"""Giving up on a slice."""

from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.transitions.tries import start_slice, start_try, withdraw
from slotwise.v1.tasks_pb2 import ExpireSliceRequest

MAX_RESUBMITS = 3

FINAL_STATE = {
    ExpireSliceRequest.EXPIRED: TaskState.EXPIRED,
    ExpireSliceRequest.NO_RESOURCE: TaskState.NO_RESOURCE,
    ExpireSliceRequest.BOT_INTERNAL_ERROR: TaskState.BOT_DIED,
    ExpireSliceRequest.PERMISSION_DENIED: TaskState.ERROR,
    ExpireSliceRequest.INVALID_ARGUMENT: TaskState.ERROR,
}


def expire_slice(change: Change, key: int, request: ExpireSliceRequest) -> bool:
    """Moves on to the next slice, or ends the task. Gives False if that try is already over."""
    row = change.to_run(key)
    if row is None or not row.reapable or row.to_run_id != request.task_to_run_id:
        return False
    spec = change.spec(row)
    if spec.shard(row.slice_index) != request.task_to_run_shard:
        return False

    withdraw(change, row)
    if request.reason == ExpireSliceRequest.BOT_INTERNAL_ERROR and row.resubmits < MAX_RESUBMITS:
        row.resubmits += 1
        start_try(change, row)
    elif row.slice_index + 1 < len(spec.task.slices):
        start_slice(change, row, row.slice_index + 1, change.now)
    else:
        change.finish(row, FINAL_STATE[request.reason], request.details)
    return True
