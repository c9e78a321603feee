"""Why tasks wait: the service's own reasons, and the scheduler's through the backend."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.common.errors import quoted
from slotwise.common.ids import format_task_id, head_key
from slotwise.common.suspension import SUSPENDED
from slotwise.common.times import to_duration
from slotwise.server.errors import RefusedError
from slotwise.server.rpc import Call
from slotwise.tasks.leader_calls import LeaderCaller
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.views import View
from slotwise.tasks.reservations import fill_demand, needed_dimensions
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store.dependencies import open_dependencies
from slotwise.tasks.store.rows import ArrayRow, LiveRow, TaskState, ToRun, seconds_of
from slotwise.tasks.store.tasks import PendingElement, TaskStore
from slotwise.v1 import pools_pb2
from slotwise.v1.scheduling_pb2 import PendingReason
from slotwise.v1.task_pb2 import Slice, Task

# What merely adds to an answer must not hold it up when the backend is away.
_ASIDE_SECONDS = 2.0
_SHORTEST_HOLD_SECONDS = 1
_DEPENDENCIES_NAMED = 10

_DISPATCHING = PendingReason(
    reason="DISPATCHING",
    message="it has not reached the scheduler yet; if this lasts, see `slotwise status`",
)
_NO_BACKEND = PendingReason(
    reason="DISPATCHING", message="the pool's backend is not answering; see `slotwise status`"
)


class Explainer:
    def __init__(
        self, store: TaskStore, finder: TaskFinder, leader_caller: LeaderCaller, rules: RulesCache
    ) -> None:
        self._store = store
        self._finder = finder
        self._leader_caller = leader_caller
        self._rules = rules

    async def reasons(self, views: Sequence[View], call: Call) -> dict[int, PendingReason]:
        """The reason of each task that is waiting or pending, by its key."""
        rows = [view.live for view in views if view.live]
        reasons = await self._waiting_reasons(
            [row for row in rows if row.state == TaskState.WAITING]
        )
        by_pool: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        for row in rows:
            if row.state == TaskState.PENDING:
                waiting = row if isinstance(row, ToRun) else await self._first_pending(row)
                by_pool[row.pool][row.key] = waiting.reservation_id if waiting else None
        for pool, ids in by_pool.items():
            request = pools_pb2.ListPendingReasonsRequest(
                pool=pool, reservation_ids=filter(None, ids.values())
            )
            try:
                reply = await self._leader_caller.ask_leader(
                    "ListPendingReasons", request, _aside(call)
                )
            except RefusedError:
                reasons |= dict.fromkeys(ids, _NO_BACKEND)
            else:
                reasons |= {key: reply.reasons.get(ids[key] or "", _DISPATCHING) for key in ids}
        return reasons

    async def explain(
        self, view: View, at: Timestamp | None, call: Call, *, present_only: bool = False
    ) -> pools_pb2.Explanation:
        if view.is_array:
            view = replace(await self._telling_element(view), spec=view.spec)
        row, task = view.live, view.to_task()
        request = pools_pb2.ExplainWaitRequest(
            pool=task.pool, task_id=task.id, start_time=task.create_time, trace_time=at
        )
        if present_only:
            request.task_id = ""
        if row and row.state == TaskState.WAITING and at is None:
            reason = (await self._waiting_reasons([row]))[row.key]
            return pools_pb2.Explanation(
                reason=reason.reason, message=reason.message, estimate_note="it is not queued yet"
            )
        if task.suspended and at is None:
            message = f"suspended until `slotwise resume {task.id}`"
            return pools_pb2.Explanation(reason=SUSPENDED, message=message)
        if task.state == Task.SKIPPED:
            return pools_pb2.Explanation(reason=TaskState.SKIPPED, message=task.message)
        if task.attempts and task.attempts[-1].reused_from:
            return pools_pb2.Explanation(reason=TaskState.SUCCEEDED, message=task.message)
        if isinstance(row, ToRun) and row.reapable:
            request.reservation_id = row.reservation_id or ""
        elif task.HasField("start_time") and task.state != Task.PENDING:
            request.end_time.CopyFrom(task.start_time)
        elif task.HasField("end_time"):
            request.end_time.CopyFrom(task.end_time)
        try:
            explanation: pools_pb2.Explanation = await self._leader_caller.ask_leader(
                "ExplainWait", request, call
            )
        except RefusedError as refusal:
            if refusal.code != grpc.StatusCode.UNAVAILABLE or task.state != Task.PENDING or at:
                raise
            return pools_pb2.Explanation(reason=_NO_BACKEND.reason, message=_NO_BACKEND.message)
        _add_own_part(explanation, task)
        explanation.is_over = task.state not in (Task.WAITING, Task.PENDING)
        return explanation

    async def notes(self, task: Task, call: Call) -> list[str]:
        """What a submitter should know at once: how requests were read, and what can never run."""
        rules = await self._rules.of_pool(task.pool)
        notes = []
        queue = rules.farm.cluster_queue(task.namespace, task.queue)
        if queue and not rules.farm.admits(queue, task.namespace):
            notes.append(
                f"the queue {quoted(queue)} does not admit the namespace {quoted(task.namespace)}, "
                "so the task will stay pending"
            )
        for number, part in enumerate(task.slices, 1):
            lines: list[str] = []
            if part.request or part.slots > 1 or part.max_slots > 1:
                lines += await rules.read_request(part, call.caller.name)
                lines += await self._obstacles(task, part, call)
            prefix = f"slice {number}: " if len(task.slices) > 1 else ""
            notes += [prefix + line for line in lines]
        return notes

    async def grace_notes(self, task: Task) -> list[str]:
        """Says so if the task's queue allows less grace than the task asked for."""
        rules = await self._rules.of_pool(task.pool)
        if not (most := rules.cap_grace(Task(grace=task.grace), task.queue)):
            return []
        return [
            f"task {task.id} will get a grace of {most}, "
            f"the max_grace of the queue {quoted(task.queue)}"
        ]

    async def _obstacles(self, task: Task, part: Slice, call: Call) -> list[str]:
        request = pools_pb2.CheckDemandRequest(
            pool=task.pool, dimensions=needed_dimensions(task, part)
        )
        fill_demand(request.demand, task, part)
        request.demand.queue = task.queue
        with suppress(RefusedError):
            reply = await self._leader_caller.ask_leader("CheckDemand", request, _aside(call))
            if reply.HasField("obstacle"):
                reason, message = reply.obstacle.reason, reply.obstacle.message
                return [f"no host of the pool could ever hold this task ({reason}): {message}"]
        return []

    async def _waiting_reasons(self, rows: Sequence[LiveRow]) -> dict[int, PendingReason]:
        blocked = {row.key for row in rows if row.blocked and not row.held}
        blocked |= set(map(head_key, blocked))
        awaited = await open_dependencies(self._store.database, blocked) if blocked else {}
        return {
            row.key: _waiting_reason(row, awaited.get(head_key(row.key), awaited.get(row.key, [])))
            for row in rows
        }

    async def _first_pending(self, array: LiveRow | None) -> PendingElement | None:
        if isinstance(array, ArrayRow) and array.array_counts.get(TaskState.PENDING):
            return await self._store.first_pending_element(array.key)
        return None

    async def _telling_element(self, array: View) -> View:
        """An array is explained by its first pending element, or else by its last."""
        assert array.spec.array
        pending = await self._first_pending(array.live)
        key = pending.key if pending else array.key + array.spec.array.ranges[-1][-1] + 1
        return next(iter(await self._finder.existing([key])), array)


def _aside(call: Call) -> Call:
    return Call(call.caller, _ASIDE_SECONDS)


def _waiting_reason(row: LiveRow, awaited: list[int]) -> PendingReason:
    if row.held or not row.blocked:
        task_id = format_task_id(row.key)
        return PendingReason(reason="HELD", message=f"held until `slotwise release {task_id}`")
    names = ", ".join(map(format_task_id, sorted(awaited)[:_DEPENDENCIES_NAMED]))
    more = len(awaited) - _DEPENDENCIES_NAMED
    message = f"waiting for {names}" + (f" and {more} more" if more > 0 else "")
    return PendingReason(
        reason="DEPENDENCY", message=message if awaited else "it has nothing left to wait for"
    )


def _add_own_part(explanation: pools_pb2.Explanation, task: Task) -> None:
    """Adds the time that the task was held or blocked, of which the scheduler knows nothing."""
    queued = task.attempts[0].queue_time if task.attempts else task.create_time
    waited = seconds_of(queued) - seconds_of(task.create_time)
    for span in explanation.timeline:
        # It was in the queue before, and joined it again.
        if span.start_time.ToMilliseconds() < queued.ToMilliseconds():
            waited -= seconds_of(span.duration)
    if waited > (0 if task.after or task.hold else _SHORTEST_HOLD_SECONDS):
        awaited = ", ".join(after.id for after in task.after[:_DEPENDENCIES_NAMED])
        awaited = awaited or "earlier tasks of the same name" * task.singleton
        span = pools_pb2.Explanation.Span(
            start_time=task.create_time,
            duration=to_duration(waited),
            reason="DEPENDENCY" if awaited else "HELD",
            message=f"waited for {awaited}" if awaited else "was held",
        )
        if all(waited >= seconds_of(other.duration) for other in explanation.timeline) and (
            task.state != Task.PENDING
        ):
            explanation.reason, explanation.message = span.reason, span.message
        explanation.timeline.insert(0, span)
    if explanation.reason:
        return
    if task.state == Task.PENDING:
        explanation.reason, explanation.message = _DISPATCHING.reason, _DISPATCHING.message
    elif task.attempts:
        explanation.reason = "NONE"
        explanation.message = explanation.message or "no wait is recorded for it"
    else:
        explanation.reason = Task.State.Name(task.state)
        explanation.message = task.message or "it ended before it could start"
