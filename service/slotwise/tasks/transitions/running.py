"""What an owner can do to a running task: signal, suspend, resume and requeue it.

Given an array, each acts on the elements that are running, a page in each commit.
"""

from collections.abc import Callable, Mapping
from functools import partial

from slotwise.common.errors import quoted
from slotwise.common.ids import format_task_id
from slotwise.common.signals import signal_name
from slotwise.common.units import format_duration
from slotwise.farmfile.model import Queue
from slotwise.server.errors import RefusedError, failed_precondition, reading
from slotwise.tasks.checks import check_text
from slotwise.tasks.queries.views import View
from slotwise.tasks.rules import read_farm
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.pools import read_pool
from slotwise.tasks.store.rows import ToRun, is_running, seconds_of
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions import clock
from slotwise.tasks.transitions.hold import hold_next_try
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.v1.instructions_pb2 import Instruction, Requeue, SendSignal
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import SignalTaskRequest

_Transition = Callable[[Change, ToRun], None]


class RunningControl:
    def __init__(self, store: TaskStore) -> None:
        self._store = store

    async def signal(self, view: View, request: SignalTaskRequest) -> None:
        with reading("name"):
            name = signal_name(request.name)
        with reading("request_id"):
            check_text(request.request_id)
        signal = SendSignal(name=name, first_process_only=request.first_process_only)
        await self._apply(view, partial(_signal, signal=signal, request_id=request.request_id))

    async def suspend(self, view: View) -> None:
        """A queue's `max_time_limit` also bounds how long a suspended attempt holds its room."""
        pool = await read_pool(self._store.database, view.live.pool) if view.live else None
        queues = (await read_farm(pool.farm_text)).queues if pool else {}
        await self._apply(view, partial(_suspend, queues=queues))

    async def resume(self, view: View) -> None:
        """Resuming what is not suspended changes nothing, so the call is safe to repeat."""
        await self._apply(view, clock.resume)

    async def requeue(self, view: View, user: str, *, hold: bool) -> None:
        if view.spec.task.no_rerun:
            task_id = format_task_id(view.key)
            raise failed_precondition(f"task {task_id} may not run again, as it has no_rerun")
        await self._apply(view, partial(_requeue, user=user, hold=hold))

    async def _apply(self, view: View, transition: _Transition) -> None:
        if view.is_array:
            await self._apply_to_elements(view.key, transition)
            return
        async with change_tasks(self._store, [view.key]) as change:
            row = change.to_run(view.key)
            if not (row and is_running(row)):
                raise not_running(view)
            transition(change, row)

    async def _apply_to_elements(self, key: int, transition: _Transition) -> None:
        """Passes over the elements that refuse, unless all do."""
        refusal = failed_precondition(f"no element of array {format_task_id(key)} is running")
        cursor, any_changed = key, False
        while keys := await self._store.running_elements_after(cursor):
            async with change_tasks(self._store, keys) as change:
                for row in filter(is_running, filter(None, map(change.to_run, keys))):
                    try:
                        transition(change, row)
                        any_changed = True
                    except RefusedError as error:
                        refusal = error
            cursor = keys[-1]
        if not any_changed:
            raise refusal


def not_running(view: View) -> RefusedError:
    state = "is not running" if view.live else "has ended"
    return failed_precondition(f"task {format_task_id(view.key)} {state}")


def _signal(change: Change, row: ToRun, signal: SendSignal, request_id: str) -> None:
    assert row.claims
    if row.suspended and signal.name == "CONT":
        raise failed_precondition(f"task {format_task_id(row.key)} is suspended; resume it instead")
    if not request_id or request_id != row.claims.signal_id:
        row.claims.signal_id = request_id
        change.instruct(row, Instruction(send_signal=signal))


def _suspend(change: Change, row: ToRun, queues: Mapping[str, Queue]) -> None:
    assert row.claims
    _refuse_if_cancelled(change, row)
    if row.claims.requeue_requested:
        raise failed_precondition(f"task {format_task_id(row.key)} is being requeued")
    seconds_left = None
    if (queue := queues.get(row.queue)) and queue.max_time_limit:
        seconds_left = queue.max_time_limit - seconds_of(row.claims.attempt.suspended_for)
        if seconds_left <= 0 and not row.suspended:
            most = format_duration(queue.max_time_limit)
            raise failed_precondition(
                f"task {format_task_id(row.key)} has been suspended for the {most} "
                f"that the queue {quoted(row.queue)} allows"
            )
    clock.suspend(change, row, seconds_left)


def _requeue(change: Change, row: ToRun, user: str, hold: bool) -> None:
    assert row.claims
    _refuse_if_cancelled(change, row)
    if hold:
        hold_next_try(change, row)
    if not row.claims.requeue_requested:
        row.claims.requeue_requested = True
        clock.end_suspension(change, row)
        # Members that only hold their hosts are let go when the command has ended.
        rank = None if change.spec(row).task.launch == Task.ALL else 0
        requeue = Requeue(message=f"{user} requeued it")
        change.instruct(row, Instruction(requeue=requeue), rank=rank)


def _refuse_if_cancelled(change: Change, row: ToRun) -> None:
    if row.cancel_requested or change.head(row).cancel_requested:
        raise failed_precondition(f"task {format_task_id(row.key)} is being cancelled")
