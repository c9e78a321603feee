"""Finding the tasks that no message is going to move on.

Reports can be lost, and another backend sends none. So slices past their expiry are expired from
here, and every unfinished task is slowly compared with its reservation.
"""

import asyncio
from collections import defaultdict
from functools import partial

import structlog
from grpc import StatusCode

from slotwise.common.batching import split_on_failure
from slotwise.common.ids import format_task_id, task_number
from slotwise.db.database import is_statement_fault
from slotwise.dispatch.backends import Backends
from slotwise.dispatch.calls import CallError, Reply
from slotwise.dispatch.reconcile import Reconciler
from slotwise.dispatch.reports import REPAIRS, Warnings
from slotwise.dispatch.slices import Slices
from slotwise.dispatch.statuses import has_ended
from slotwise.dispatch.store import OVERDUE, UNFINISHED, VisitedTask
from slotwise.pushqueue.outcomes import Outcome
from slotwise.server.chores import Chore, Progress
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.requeue import end_abandoned_attempt, resubmit
from slotwise.v1.tasks_pb2 import ExpireSliceRequest

log = structlog.get_logger()

PAGE_SIZE = 500
PAGE_REST_SECONDS = 1.0
EXPIRY_GRACE_SECONDS = 5.0
"""Time for the backend to expire a slice itself, or for a bot to claim what it was just given."""
_EXPIRY_INTERVAL_SECONDS = 2.0


class Sweeper:
    def __init__(
        self,
        store: TaskStore,
        backends: Backends,
        slices: Slices,
        reconciler: Reconciler,
        warnings: Warnings,
        interval_seconds: float,
    ) -> None:
        self._store = store
        self._backends = backends
        self._slices = slices
        self._reconciler = reconciler
        self._warnings = warnings
        self._interval_seconds = interval_seconds

    def chores(self) -> list[Chore]:
        return [
            Chore("expire slices", self.expire_overdue, _EXPIRY_INTERVAL_SECONDS),
            Chore("visit tasks", self.visit_page, self._interval_seconds),
        ]

    async def expire_overdue(self, _position: int = 0) -> Progress:
        """Expires a page of slices. It needs no position, since they are then not overdue."""
        database = self._store.database
        overdue = await database.fetch(OVERDUE, grace=float(EXPIRY_GRACE_SECONDS), most=PAGE_SIZE)
        numbers = (task_number(row.key) for row in overdue)
        specs = await self._store.specs.load(database, numbers, Detail.SUMMARY)
        requests = [
            ExpireSliceRequest(
                task_id=format_task_id(row.key),
                task_to_run_shard=specs[task_number(row.key)].shard(row.slice_index),
                task_to_run_id=row.to_run_id,
                reason=ExpireSliceRequest.EXPIRED,
                details="no bot took it before its expiry",
            )
            for row in overdue
        ]
        expired = 0
        for row, reply in zip(overdue, await self._slices.expire(requests), strict=True):
            if reply.code is StatusCode.OK:
                expired += 1
            else:
                self._warn(row.pool, reply, task_id=format_task_id(row.key))
        REPAIRS.labels("expired").inc(expired)
        return Progress(0, 0 if expired == PAGE_SIZE else _EXPIRY_INTERVAL_SECONDS)

    async def visit_page(self, after_key: int) -> Progress:
        """Compares a page of tasks with their reservations, and moves on even if some fail."""
        rows = await self._store.database.fetch(UNFINISHED, after=after_key, most=PAGE_SIZE)
        by_pool = defaultdict(list)
        for task in rows:
            if task.reservation_id and not task.has_item:
                by_pool[task.pool].append(task)
        await asyncio.gather(*(self._visit(pool, tasks) for pool, tasks in by_pool.items()))
        if len(rows) < PAGE_SIZE:
            return Progress(0, self._interval_seconds)
        return Progress(rows[-1].key, min(PAGE_REST_SECONDS, self._interval_seconds))

    async def _visit(self, pool: str, tasks: list[VisitedTask]) -> None:
        compare = partial(self._try_comparing, pool)
        await split_on_failure(compare, tasks, is_statement_fault, _log_failure)

    async def _try_comparing(self, pool: str, tasks: list[VisitedTask]) -> list[None]:
        try:
            await self._compare(pool, tasks)
        except CallError as error:
            self._warn(pool, error.reply)
        return [None] * len(tasks)

    async def _compare(self, pool: str, tasks: list[VisitedTask]) -> None:
        ids = [task.reservation_id for task in tasks]
        replies = dict(zip(ids, await self._backends.get(pool, ids), strict=True))
        verdicts = await self._reconciler.reconcile(pool, replies)
        stranded, still_running = [], []
        for task, reply in zip(tasks, replies.values(), strict=True):
            if verdicts[task.reservation_id].outcome is Outcome.TRANSIENT:
                continue
            if reply.code is StatusCode.NOT_FOUND or (
                reply.reservation and has_ended(reply.reservation)
            ):
                stranded.append(task)
            elif task.stopping:
                still_running.append(task)
        if stranded:
            await self._rescue(stranded)
        for force in {task.forced for task in still_running}:
            ids = [task.reservation_id for task in still_running if task.forced == force]
            await self._backends.cancel(pool, ids, force=force)

    async def _rescue(self, tasks: list[VisitedTask]) -> None:
        """Requeues tasks whose reservation is gone, unless reconciling has seen to them."""
        repairs = []
        async with change_tasks(self._store, [task.key for task in tasks]) as change:
            for task in tasks:
                key, reservation_id = task.key, task.reservation_id
                if resubmit(change, key, reservation_id):
                    repairs.append((key, "resubmitted"))
                elif end_abandoned_attempt(change, key, reservation_id, "its reservation is gone"):
                    repairs.append((key, "abandoned"))
        for key, action in repairs:
            REPAIRS.labels(action).inc()
            log.info("a task had lost its reservation", task_id=format_task_id(key), action=action)

    def _warn(self, pool: str, reply: Reply, **details: object) -> None:
        self._warnings.warn(
            "a call of the sweeper failed",
            pool=pool,
            code=reply.code.name,
            error=reply.message,
            **details,
        )


def _log_failure(task: VisitedTask, error: Exception) -> None:
    log.error("the sweeper failed on a task", task_id=format_task_id(task.key), exc_info=error)
