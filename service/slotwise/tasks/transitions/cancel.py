"""Cancelling. A pending task ends at once; a running one when its bot has stopped it."""

from slotwise.pushqueue.items import align_item
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState, ToRun
from slotwise.tasks.transitions.tries import withdraw


def cancel(change: Change, row: ToRun, force: bool = False) -> None:
    """`force` takes away the command's grace, also when an earlier cancel has begun it."""
    force = force or change.head(row).cancel_forced
    if row.cancel_requested and row.cancel_forced >= force:
        return
    row.cancel_requested, row.cancel_forced = True, force
    change.save(row)
    if row.array_counts is not None:
        # From this commit on no element can be claimed. The item sees to the rest.
        change.items.append(align_item(row.key))
        return
    withdraw(change, row)
    if row.state != TaskState.RUNNING:
        change.finish(row, TaskState.CANCELLED)
