"""Cancelling. A pending task ends at once; a running one when its bot has stopped it."""

from slotwise.pushqueue.items import align_item
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import ArrayRow, LiveRow, TaskState
from slotwise.tasks.transitions.clock import end_suspension
from slotwise.tasks.transitions.tries import withdraw


def cancel(change: Change, row: LiveRow, force: bool = False) -> None:
    """Cancels the row. `force` takes away the command's grace, even after an earlier cancel."""
    force = force or change.head(row).cancel_forced
    if row.cancel_requested and row.cancel_forced >= force:
        return
    row.cancel_requested, row.cancel_forced = True, force
    if isinstance(row, ArrayRow):
        # From this commit on no element can be claimed. A worker then cancels each.
        change.items.append(align_item(row.key))
        return
    end_suspension(change, row)
    withdraw(change, row)
    if row.state != TaskState.RUNNING:
        change.finish(row, TaskState.CANCELLED)
