"""Finding the tasks that no message is going to move on.

Reports can be lost, and another backend sends none. So slices past their expiry are expired from
here, and every unfinished task is slowly compared with its reservation.
"""

import asyncio
from collections import defaultdict
from functools import partial
from typing import NamedTuple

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
from slotwise.pushqueue.outcomes import Outcome
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.requeue import end_abandoned_attempt, resubmit
from slotwise.upkeep.chores import Chore, Progress
from slotwise.v1.tasks_pb2 import ExpireSliceRequest

log = structlog.get_logger()

PAGE_SIZE = 500
PAGE_REST_SECONDS = 1.0
EXPIRY_GRACE_SECONDS = 5.0
"""Time for the backend to expire a slice itself, or for a bot to claim what it was just given."""
_EXPIRY_INTERVAL_SECONDS = 2.0

OVERDUE = """
SELECT key, pool, slice_index, to_run_id FROM task_to_run
WHERE expires_at < now() - make_interval(secs => %s) AND state = 'PENDING'
ORDER BY expires_at LIMIT %s
"""

# An enqueue item is deleted only once its reservation exists. So if this snapshot shows no item, a
# reservation that the backend does not know afterwards is lost, and not merely on its way.
UNFINISHED = """
SELECT key, pool, reservation_id, state = 'RUNNING' AND cancel_requested, cancel_forced, (
    SELECT true FROM push_queue
    WHERE task_key = key AND reservation_id = task_to_run.reservation_id LIMIT 1
) IS NOT NULL
FROM task_to_run WHERE key > %s::bigint ORDER BY key LIMIT %s
"""


class _Task(NamedTuple):
    key: int
    pool: str
    reservation_id: str
    stopping: bool
    forced: bool
    has_item: bool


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
        """It needs no position, since what it expires is no longer overdue."""
        database = self._store.database
        overdue = await database.rows(OVERDUE, float(EXPIRY_GRACE_SECONDS), PAGE_SIZE)
        numbers = (task_number(row[0]) for row in overdue)
        specs = await self._store.specs.load(database, numbers, Detail.SUMMARY)
        requests = [
            ExpireSliceRequest(
                task_id=format_task_id(key),
                task_to_run_shard=specs[task_number(key)].shard(slice_index),
                task_to_run_id=to_run_id,
                reason=ExpireSliceRequest.EXPIRED,
                details="no bot took it before its expiry",
            )
            for key, _, slice_index, to_run_id in overdue
        ]
        expired = 0
        for (key, pool, *_), reply in zip(
            overdue, await self._slices.expire(requests), strict=True
        ):
            if reply.code is StatusCode.OK:
                expired += 1
            else:
                self._warn(pool, reply, task_id=format_task_id(key))
        REPAIRS.labels("expired").inc(expired)
        return Progress(0, 0 if expired == PAGE_SIZE else _EXPIRY_INTERVAL_SECONDS)

    async def visit_page(self, after_key: int) -> Progress:
        """Moves on whatever it meets, so that nothing can hide the tasks behind it."""
        rows = await self._store.database.rows(UNFINISHED, after_key, PAGE_SIZE)
        by_pool = defaultdict(list)
        for task in map(_Task._make, rows):
            if task.reservation_id and not task.has_item:
                by_pool[task.pool].append(task)
        await asyncio.gather(*(self._visit(pool, tasks) for pool, tasks in by_pool.items()))
        if len(rows) < PAGE_SIZE:
            return Progress(0, self._interval_seconds)
        return Progress(rows[-1][0], min(PAGE_REST_SECONDS, self._interval_seconds))

    async def _visit(self, pool: str, tasks: list[_Task]) -> None:
        compare = partial(self._try_comparing, pool)
        await split_on_failure(compare, tasks, is_statement_fault, _log_failure)

    async def _try_comparing(self, pool: str, tasks: list[_Task]) -> list[None]:
        try:
            await self._compare(pool, tasks)
        except CallError as error:
            self._warn(pool, error.reply)
        return [None] * len(tasks)

    async def _compare(self, pool: str, tasks: list[_Task]) -> None:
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

    async def _rescue(self, tasks: list[_Task]) -> None:
        """Those that reconciling has already moved on are left alone."""
        repairs = []
        async with self._store.change([task.key for task in tasks]) as change:
            for key, _, reservation_id, *_ in tasks:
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


def _log_failure(task: _Task, error: Exception) -> None:
    log.error("the sweeper failed on a task", task_id=format_task_id(task.key), exc_info=error)
