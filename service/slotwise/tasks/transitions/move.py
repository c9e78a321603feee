"""What a move may change. `hold.py` makes the change."""

from dataclasses import dataclass

from slotwise.common.ids import format_task_id
from slotwise.common.units import format_duration
from slotwise.server.errors import failed_precondition
from slotwise.tasks.rules import PoolRules, check_time_limit_fits
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.listing import QueueAndLimit, queues_and_limits
from slotwise.tasks.store.rows import ArrayRow, LiveRow, ToRun, is_running
from slotwise.tasks.transitions.clock import used_seconds


@dataclass(frozen=True, slots=True)
class Move:
    """What a move changes. None leaves a setting as it is."""

    queue: tuple[str, str] | None
    """The name given, and the queue that it stands for."""
    priority: int | None
    time_limit_ms: int | None


async def check_move(rules: PoolRules, move: Move, change: Change, row: LiveRow) -> None:
    """Refuses a move that the locked row, or an element of it, can't make."""
    if isinstance(row, ToRun) and is_running(row):
        _check_running(change, row, move)
    task = change.spec(row).task
    present = [QueueAndLimit(row.queue, row.time_limit_ms, is_running(row))]
    any_cap = any(queue.max_time_limit for queue in rules.farm.queues.values())
    if isinstance(row, ArrayRow) and any_cap and (move.queue or move.time_limit_ms):
        present += await queues_and_limits(change, row.key)
    for queue, own_limit_ms, runs in present:
        limit_ms = move.time_limit_ms or own_limit_ms or task.time_limit.ToMilliseconds()
        if move.queue:
            check_time_limit_fits(rules, move.queue[1], task, limit_ms)
        # A running element takes its array's new limit, but stays in its queue.
        if move.time_limit_ms and (runs or not move.queue):
            check_time_limit_fits(rules, queue, task, limit_ms)


def _check_running(change: Change, row: ToRun, move: Move) -> None:
    task_id = format_task_id(row.key)
    if move.queue or move.priority is not None or not move.time_limit_ms:
        raise failed_precondition(f"task {task_id} is already running")
    if move.time_limit_ms / 1000 <= (used := used_seconds(change, row)):
        raise failed_precondition(
            f"task {task_id} has already run for {format_duration(used)}; "
            "give its whole time limit, or cancel it"
        )
