"""The Tasks service."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

from google.rpc.status_pb2 import Status

from slotwise.api.heavy import heavy
from slotwise.common.errors import InputError
from slotwise.server.checks import check_batch, check_duration
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Role
from slotwise.server.turns import turn
from slotwise.tasks.deletion import delete_task
from slotwise.tasks.queries.explaining import Explainer
from slotwise.tasks.queries.finder import (
    TaskFinder,
    key_of,
    shown,
)
from slotwise.tasks.queries.following import OutputFollower
from slotwise.tasks.queries.live_use import Meter
from slotwise.tasks.queries.views import View
from slotwise.tasks.queries.watching import EndWatcher
from slotwise.tasks.store.rows import seconds_of
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.retrier import Retrier
from slotwise.tasks.submit.submitter import Submitter
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.control import TaskControl
from slotwise.tasks.transitions.expire import FINAL_STATE, expire_slice
from slotwise.tasks.transitions.hold import hold
from slotwise.tasks.transitions.running import RunningControl
from slotwise.v1 import tasks_pb2
from slotwise.v1.pools_pb2 import Explanation
from slotwise.v1.task_pb2 import LiveUse, Task


def statuses(outcomes: Sequence[object]) -> list[Status]:
    ok = Status()
    return [outcome.status() if isinstance(outcome, RefusedError) else ok for outcome in outcomes]


class TasksService:
    def __init__(
        self,
        *,
        store: TaskStore,
        submitter: Submitter,
        finder: TaskFinder,
        transitions: TransitionRunner,
        control: TaskControl,
        running: RunningControl,
        meter: Meter,
        retrier: Retrier,
        explainer: Explainer,
        follower: OutputFollower,
        watcher: EndWatcher,
    ) -> None:
        self._store = store
        self._submitter = submitter
        self._finder = finder
        self._transitions = transitions
        self._control = control
        self._running = running
        self._meter = meter
        self._retrier = retrier
        self._explainer = explainer
        self._follower = follower
        self._watcher = watcher

    @allow(Role.USER)
    async def enqueue_task(self, request: tasks_pb2.EnqueueTaskRequest, call: Call) -> Task:
        (new,) = await self._submitter.submit(
            [request], call.caller, request.ByteSize(), atomic=False
        )
        if new.refusal:
            raise new.refusal
        view = new.view or await self._finder.whole(str(new.number), call.caller)
        task = view.to_task(private=True)
        # The task is stored, so a farm file that changed this instant must not fail the call.
        with suppress(InputError):
            task.notes.extend(await self._explainer.notes(view.spec.task, call))
        return task

    @allow(Role.USER)
    async def batch_enqueue_tasks(
        self, request: tasks_pb2.BatchEnqueueTasksRequest, call: Call
    ) -> tasks_pb2.BatchEnqueueTasksResponse:
        check_batch("requests", request.requests)
        reply = tasks_pb2.BatchEnqueueTasksResponse()
        for new in await self._submitter.submit(
            request.requests, call.caller, request.ByteSize(), request.atomic
        ):
            if new.refusal:
                reply.results.add(status=new.refusal.status())
            else:
                reply.results.add(id=str(new.number))
        return reply

    @allow(*READERS)
    async def get_task(self, request: tasks_pb2.GetTaskRequest, call: Call) -> Task:
        view = await self._finder.whole(request.id, call.caller)
        task = shown(view, call.caller)
        if reason := (await self._explainer.reasons([view], call)).get(view.key):
            task.pending_reason.CopyFrom(reason)
        return task

    @allow(*READERS)
    @heavy
    async def list_tasks(
        self, request: tasks_pb2.ListTasksRequest, call: Call
    ) -> tasks_pb2.ListTasksResponse:
        views, reply = await self._finder.page(request, call.caller)
        reasons = await self._explainer.reasons(views, call)
        for view, task in zip(views, reply.tasks, strict=True):
            if view.key in reasons:
                task.pending_reason.CopyFrom(reasons[view.key])
        return reply

    @allow(*READERS)
    async def wait_task(self, request: tasks_pb2.WaitTaskRequest, call: Call) -> Task:
        check_duration(request.timeout, "timeout")
        seconds = seconds_of(request.timeout) if request.HasField("timeout") else None
        return shown(await self._watcher.wait(request.id, call.caller, seconds), call.caller)

    @allow(*READERS)
    def watch_tasks(
        self, request: tasks_pb2.WatchTasksRequest, call: Call
    ) -> AsyncIterator[tasks_pb2.WatchTasksResponse]:
        check_batch("ids", request.ids)
        return self._watcher.stream(request.ids, call.caller)

    @allow(Role.USER)
    async def cancel_task(self, request: tasks_pb2.CancelTaskRequest, call: Call) -> Task:
        view = await self._finder.owned(request.id, call.caller, "cancel")
        async with _turn_to_change(view, call):
            cancelled = view.live is not None and await self._control.cancel(
                view.key, request.force
            )
        view = await self._finder.one(request.id, call.caller)
        return _after_change(view, call, had_ended=not cancelled)

    @allow(Role.USER)
    @heavy
    async def batch_cancel_tasks(
        self, request: tasks_pb2.BatchCancelTasksRequest, call: Call
    ) -> tasks_pb2.BatchCancelTasksResponse:
        if not request.HasField("filter"):
            raise invalid("filter", "it must be present; an empty one cancels everything")
        cancelled = await self._control.cancel_matching(request.filter, call.caller, request.force)
        return tasks_pb2.BatchCancelTasksResponse(cancelled=cancelled)

    @allow(Role.USER)
    async def hold_task(self, request: tasks_pb2.HoldTaskRequest, call: Call) -> Task:
        view = await self._finder.owned(request.id, call.caller, "hold")
        async with _turn_to_change(view, call):
            await self._control.change(view, hold)
        return shown(await self._finder.whole(request.id, call.caller), call.caller)

    @allow(Role.USER)
    async def release_task(self, request: tasks_pb2.ReleaseTaskRequest, call: Call) -> Task:
        view = await self._finder.owned(request.id, call.caller, "release")
        async with _turn_to_change(view, call):
            await self._control.release(view)
        released = await self._finder.whole(request.id, call.caller)
        return _after_change(released, call, had_ended=view.live is None)

    @allow(Role.USER)
    async def move_task(self, request: tasks_pb2.MoveTaskRequest, call: Call) -> Task:
        view = await self._finder.owned(request.id, call.caller, "move")
        async with _turn_to_change(view, call):
            await self._control.move(view, request, call.caller)
        task = shown(await self._finder.whole(request.id, call.caller), call.caller)
        if request.HasField("time_limit") and "RUNNING" in task.array_counts:
            task.notes.extend(await self._control.time_limit_notes(task, call.caller))
        task.notes.extend(await self._explainer.grace_notes(task))
        return task

    @allow(Role.USER)
    async def signal_task(self, request: tasks_pb2.SignalTaskRequest, call: Call) -> Task:
        signal = partial(self._running.signal, request=request)
        return await self._change_running(request.id, call, "signal", signal)

    @allow(Role.USER)
    async def suspend_task(self, request: tasks_pb2.SuspendTaskRequest, call: Call) -> Task:
        task = await self._change_running(request.id, call, "suspend", self._running.suspend)
        if task.array_counts.keys() & {"PENDING", "WAITING"} and not task.hold:
            task.notes.append(
                f"the running elements of array {task.id} are suspended; "
                f"others can still start, unless you run `slotwise hold {task.id}`"
            )
        return task

    @allow(Role.USER)
    async def resume_task(self, request: tasks_pb2.ResumeTaskRequest, call: Call) -> Task:
        return await self._change_running(request.id, call, "resume", self._running.resume)

    @allow(Role.USER)
    async def requeue_task(self, request: tasks_pb2.RequeueTaskRequest, call: Call) -> Task:
        requeue = partial(self._running.requeue, user=call.caller.name, hold=request.hold)
        return await self._change_running(request.id, call, "requeue", requeue)

    async def _change_running(
        self, task_id: str, call: Call, action: str, change: Callable[[View], Awaitable[None]]
    ) -> Task:
        view = await self._finder.owned(task_id, call.caller, action)
        async with _turn_to_change(view, call):
            await change(view)
        return shown(await self._finder.one(task_id, call.caller), call.caller)

    @allow(*READERS)
    async def measure_task(self, request: tasks_pb2.MeasureTaskRequest, call: Call) -> LiveUse:
        return await self._meter.measure(await self._finder.one(request.id, call.caller))

    @allow(Role.USER)
    @heavy
    async def retry_task(
        self, request: tasks_pb2.RetryTaskRequest, call: Call
    ) -> tasks_pb2.RetryTaskResponse:
        return await self._retrier.retry(request, call.caller)

    @allow(Role.USER)
    @heavy
    async def delete_task(
        self, request: tasks_pb2.DeleteTaskRequest, call: Call
    ) -> tasks_pb2.DeleteTaskResponse:
        await delete_task(self._store, await self._finder.owned(request.id, call.caller, "delete"))
        return tasks_pb2.DeleteTaskResponse()

    @allow(*READERS)
    async def explain_task(self, request: tasks_pb2.ExplainTaskRequest, call: Call) -> Explanation:
        view = await self._finder.one(request.id, call.caller)
        at = request.time if request.HasField("time") else None
        return await self._explainer.explain(view, at, call, present_only=request.present_only)

    @allow(Role.USER)
    def stream_output(
        self, request: tasks_pb2.StreamOutputRequest, call: Call
    ) -> AsyncIterator[tasks_pb2.StreamOutputResponse]:
        return self._follower.stream(request, call.caller)

    @allow(Role.WORKER)
    async def expire_slice(
        self, request: tasks_pb2.ExpireSliceRequest, call: Call
    ) -> tasks_pb2.ExpireSliceResponse:
        (outcome,) = await self._transitions.run_each([request], _key_to_expire, expire_slice)
        if isinstance(outcome, RefusedError):
            raise outcome
        if not outcome:
            await self._finder.one(request.task_id, call.caller, "task_id")
        return tasks_pb2.ExpireSliceResponse(expired=outcome)

    @allow(Role.WORKER)
    async def batch_expire_slices(
        self, request: tasks_pb2.BatchExpireSlicesRequest, call: Call
    ) -> tasks_pb2.BatchExpireSlicesResponse:
        check_batch("requests", request.requests)
        outcomes = await self._transitions.run_each(request.requests, _key_to_expire, expire_slice)
        return tasks_pb2.BatchExpireSlicesResponse(statuses=statuses(outcomes))


def _turn_to_change(view: View, call: Call) -> AbstractAsyncContextManager[None]:
    """A change to an array, or to an element that has no row yet, can take many commits."""
    return turn(call.caller.name, heavy=bool(view.spec.task.array))


def _after_change(view: View, call: Call, *, had_ended: bool) -> Task:
    task = shown(view, call.caller)
    if had_ended:
        task.notes.append(f"task {task.id} had already ended, so nothing changed")
    return task


def _key_to_expire(request: tasks_pb2.ExpireSliceRequest) -> int:
    if request.reason not in FINAL_STATE:
        raise invalid("reason", "it must say why the slice is given up")
    return key_of(request.task_id, "task_id")
