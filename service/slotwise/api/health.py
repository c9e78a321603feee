"""What `slotwise status` reports: whether work can be stored, and whether anything can run it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta

from sqlalchemy import text

from slotwise.common.queue_tree import totals
from slotwise.common.units import format_duration
from slotwise.common.version import VERSION
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.storage import outage_cause
from slotwise.server.chores import has_worker
from slotwise.server.errors import RefusedError, unavailable
from slotwise.server.rpc import Call
from slotwise.server.tokens import Caller
from slotwise.tasks.store.backlog import count_unfinished
from slotwise.tasks.store.rows import UNFINISHED
from slotwise.v1.admin_pb2 import Backend, FarmStatus
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, PoolUsage

GetPoolUsage = Callable[[GetPoolUsageRequest, Call], Awaitable[PoolUsage]]

_SLOW_PUSH_QUEUE = timedelta(minutes=1)
_LEADER_SECONDS = 3.0

_BACKENDS = text("SELECT pool, address, epoch, expires_at > now() FROM leader ORDER BY pool")
_PUSH_QUEUE = text("""
    SELECT count(*), greatest(now() - min(created_at), interval '0'),
        (SELECT count(*) FROM dead_letter),
        count(*) FILTER (WHERE tries > 3 AND created_at < now() - interval '10 s')
    FROM push_queue""")
# An open snapshot keeps dead rows in the queue's tables, and every scan must step over them.
_OLD_SNAPSHOT = text("""
    SELECT pid, greatest(age(backend_xmin), age(backend_xid)) AS behind, now() - xact_start
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type IS DISTINCT FROM 'autovacuum worker'
        AND greatest(age(backend_xmin), age(backend_xid)) > 200
        AND coalesce(xact_start < now() - interval '5 s', true)
    ORDER BY behind DESC LIMIT 1""")


async def farm_status(
    database: Database, get_usage: GetPoolUsage, caller: Caller, *, count_tasks: bool = True
) -> FarmStatus:
    """What is stored, and what each pool's leader says. Counting a large backlog is slow."""
    status = await stored_status(database, count_tasks=count_tasks)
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
    """One pool of several may rest without bots, for as long as nothing waits there."""
    pending = totals(usage).pending
    if not usage.bots_in_service and (pending or not farm_has_bots):
        causes = sorted(usage.bots_out_of_service.items())
        bots = ", ".join(f"{count:,} {cause}" for cause, count in causes) or "none has joined"
        yield f"no bot is in service in the pool {pool} ({bots}){_and_waiting(pending)}"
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
    ((items, age, dead_letters, failing),) = await database.report(_PUSH_QUEUE)
    status = FarmStatus(
        version=VERSION,
        can_store=not trouble,
        has_worker=await has_worker(database),
        push_queue_items=items,
        push_queue_age=age,
        dead_letters=dead_letters,
        backends=[
            Backend(pool=pool, address=address, epoch=epoch, alive=alive)
            for pool, address, epoch, alive in await database.report(_BACKENDS)
        ],
    )
    if count_tasks:
        _, by_state = await count_unfinished(database)
        status.tasks.update({state: by_state[state] for state in UNFINISHED})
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
    if failing:
        warn(f"push-queue items that keep failing: {failing:,}; a worker's log has the cause")
    if age > _SLOW_PUSH_QUEUE:
        oldest = format_duration(age.total_seconds())
        warn(f"the oldest push-queue item has waited {oldest}")
    if dead_letters:
        warn(f"dead letters: {dead_letters:,}; see `slotwise dead-letters`")
    for pid, behind, open_for in await database.report(_OLD_SNAPSHOT):
        since = f" for {format_duration(open_for.total_seconds())}" if open_for else ""
        warn(
            f"PostgreSQL process {pid} has held a snapshot open{since}, {behind:,} transactions "
            "back; dead rows can't be vacuumed, which slows the farm until it ends"
        )
    return status
