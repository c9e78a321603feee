"""What a worker does about a reservation that ended, or vanished, with its task unfinished.

Each takes the reservation that the news is about, does nothing if the task has moved on from it,
and says whether it acted.
"""

from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState, ToRun
from slotwise.tasks.transitions.results import end_attempt, merge_result
from slotwise.tasks.transitions.tries import start_try
from slotwise.v1.scheduling_pb2 import Eviction
from slotwise.v1.task_pb2 import Attempt


def _current(change: Change, key: int, reservation_id: str, state: TaskState) -> ToRun | None:
    row = change.to_run(key)
    return row if row and row.state == state and row.reservation_id == reservation_id else None


def resubmit(change: Change, key: int, reservation_id: str) -> bool:
    """Tries the same slice under a new reservation id, keeping its place in the queue."""
    if row := _current(change, key, reservation_id, TaskState.PENDING):
        start_try(change, row)
    return row is not None


def requeue_evicted_gang(
    change: Change, key: int, reservation_id: str, backoff: bool = True
) -> bool:
    """Queues a task that was evicted before it started. A gang that was never ready backs off."""
    if row := _current(change, key, reservation_id, TaskState.PENDING):
        row.backoffs = row.backoffs + 1 if backoff else 0
        row.queued_at = change.now
        start_try(change, row)
    return row is not None


def end_abandoned_attempt(
    change: Change,
    key: int,
    reservation_id: str,
    message: str,
    eviction: Eviction | None = None,
    *,
    bot_answered: bool = False,
) -> bool:
    """Ends an attempt whose reservation is over with no result: it was evicted, or its bot lost.

    If the bot did answer, it may have met a cancel between its claim and the command's start.
    """
    if row := _current(change, key, reservation_id, TaskState.RUNNING):
        assert row.claims
        state = Attempt.BOT_DIED if eviction is None else Attempt.EVICTED
        if bot_answered and (row.cancel_requested or change.head(row).cancel_requested):
            state = Attempt.CANCELLED
        merge_result(row.claims.attempt, Attempt(state=state, message=message, eviction=eviction))
        end_attempt(change, row)
    return row is not None
