"""What `slotwise status` reports: whether work can be stored, and whether anything can run it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta

from slotwise.blobs.content import BlobStore
from slotwise.common.queue_tree import totals
from slotwise.common.suspension import SUSPENDED
from slotwise.common.times import to_duration
from slotwise.common.units import format_duration
from slotwise.common.version import VERSION
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.storage import outage_cause
from slotwise.server.chores import has_worker
from slotwise.server.errors import RefusedError, unavailable
from slotwise.server.rpc import Call
from slotwise.server.tokens import Caller
from slotwise.tasks.store import status as stored
from slotwise.tasks.store.backlog import count_unfinished
from slotwise.tasks.store.rows import UNFINISHED
from slotwise.v1.admin_pb2 import FarmStatus
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, PoolUsage

GetPoolUsage = Callable[[GetPoolUsageRequest, Call], Awaitable[PoolUsage]]

_SLOW_PUSH_QUEUE = timedelta(minutes=1)
_LEADER_SECONDS = 3.0


async def farm_status(
    blobs: BlobStore, get_usage: GetPoolUsage, caller: Caller, *, count_tasks: bool = True
) -> FarmStatus:
    """The stored status, with warnings from each leader. Counting a large backlog is slow."""
    database = blobs.database
    status = await stored_status(database, count_tasks=count_tasks)
    if status.can_store and blobs.objects and (trouble := await blobs.objects.trouble()):
        status.warnings.append(f"{trouble}, so files and large output wait on their bots")
    pools = [backend.pool for backend in status.backends if backend.alive]
    usages: dict[str, PoolUsage] = {}

    async def ask(pool: str) -> None:
        try:
            call = Call(caller, _LEADER_SECONDS)
            usages[pool] = await get_usage(GetPoolUsageRequest(pool=pool), call)
        except RefusedError:
            status.warnings.append(f"the backend that leads the pool {pool} is not answering")

    await database.connections.unless_silent(asyncio.gather(*map(ask, pools)))
    farm_has_bots = any(usage.bots_in_service for usage in usages.values())
    for pool, usage in sorted(usages.items()):
        status.warnings.extend(_pool_warnings(pool, usage, farm_has_bots))
    return status


def _pool_warnings(pool: str, usage: PoolUsage, farm_has_bots: bool) -> Iterator[str]:
    """Warnings about a pool. One of several may have no bots while nothing waits there."""
    pending = totals(usage).pending
    if not usage.bots_in_service and (pending or not farm_has_bots):
        causes = sorted(usage.bots_out_of_service.items())
        bots = ", ".join(f"{count:,} {cause}" for cause, count in causes) or "none has joined"
        yield f"no bot is in service in the pool {pool} ({bots}){_and_waiting(pending)}"
    for one in usage.set_aside:
        whom = f"the tasks of {one.user}" if one.user else "everyone's tasks"
        yield (
            f"the bot {one.bot} of the pool {pool} is set aside for {whom}: {one.evidence}; "
            f"it is tried again in {format_duration(one.time_left.ToSeconds())}"
        )
    for queue in usage.queues:
        if queue.stopped and queue.pending:
            waiting = _and_waiting(queue.pending)
            yield f"the queue {queue.name} of the pool {pool} is stopped{waiting}"


def _and_waiting(count: int) -> str:
    return f", and {count:,} {'task waits' if count == 1 else 'tasks wait'}" if count else ""


async def stored_status(database: Database, *, count_tasks: bool = True) -> FarmStatus:
    """What the database alone can tell. If it can't even be read, the refusal says why."""
    trouble = await database.storage.trouble()
    try:
        return await database.connections.unless_silent(_read(database, trouble, count_tasks))
    except OUTAGE_ERRORS as error:
        raise unavailable(trouble or outage_cause(error)) from None


async def _read(database: Database, trouble: str | None, count_tasks: bool) -> FarmStatus:
    queue = await stored.push_queue_totals(database)
    status = FarmStatus(
        version=VERSION,
        can_store=not trouble,
        has_worker=await has_worker(database),
        push_queue_items=queue.items,
        push_queue_age=to_duration(queue.age.total_seconds()),
        dead_letters=queue.dead_letters,
        backends=await stored.backends(database),
    )
    if count_tasks:
        _, by_state = await count_unfinished(database)
        status.tasks.update({state: by_state[state] for state in UNFINISHED})
        status.suspended_tasks = by_state[SUSPENDED]
    warn = status.warnings.append
    if trouble:
        warn(f"work can't be stored: {trouble}")
    # A worker that can't write can't show that it runs.
    elif not status.has_worker:
        warn("no worker is running, so tasks reach no backend; run `slotwise worker`")
    if not status.backends:
        warn("no backend has started; run `slotwise serve backend`")
    for backend in status.backends:
        if not backend.alive:
            warn(f"no backend leads the pool {backend.pool}")
    if failing := queue.failing:
        warn(f"push-queue items that keep failing: {failing:,}; a worker's log has the cause")
    if queue.age > _SLOW_PUSH_QUEUE:
        oldest = format_duration(queue.age.total_seconds())
        warn(f"the oldest push-queue item has waited {oldest}")
    if queue.dead_letters:
        warn(f"dead letters: {queue.dead_letters:,}; see `slotwise dead-letters`")
    if snapshot := await stored.old_snapshot(database):
        pid, behind, open_for = snapshot
        since = f" for {format_duration(open_for.total_seconds())}" if open_for else ""
        warn(
            f"PostgreSQL process {pid} has held a snapshot open{since}, {behind:,} transactions "
            "back; dead rows can't be vacuumed, which slows the farm until it ends"
        )
    return status
