"""The pages about a pool, and what an operator can do on them."""

import heapq
from collections.abc import Iterable

from starlette.responses import Response

from slotwise.common.queue_tree import in_tree_order, totals
from slotwise.common.units import parse_duration
from slotwise.server.errors import RefusedError
from slotwise.tasks.queries.status import farm_status
from slotwise.v1 import admin_pb2, pools_pb2
from slotwise.v1.pools_pb2 import PoolUsage
from slotwise.web.history import draw_history
from slotwise.web.store import read_history
from slotwise.web.visit import Visit, done

_PAGE_SIZE = 100
_MAX_LIMITS_SHOWN = 200
_SPANS = ("1h", "15m", "6h", "1d", "7d")


async def overview(visit: Visit) -> Response:
    span = visit.choice("span", _SPANS)
    # What GetStatus says, without its count of every unfinished task.
    visit.require(visit.admin.get_status)
    status = await farm_status(
        visit.blobs, visit.pools.get_pool_usage, visit.caller, count_tasks=False
    )
    warnings = list(status.warnings)
    try:
        usage = await visit.pool_usage()
    except RefusedError as refusal:
        # The charts and the warnings matter most just when the backend is away.
        usage = None
        warnings.append(refusal.message)
    seconds = parse_duration(span)
    return visit.page(
        "overview.html",
        spans=sorted(_SPANS, key=parse_duration),
        span=span,
        warnings=warnings,
        charts=draw_history(await read_history(visit.database, visit.pool, seconds), seconds),
        usage=usage,
        totals=usage and totals(usage),
        queues=usage and in_tree_order(usage.queues),
        licences=usage and _scarcest_first(usage.shared),
    )


def _scarcest_first(licences: Iterable[PoolUsage.SharedResource]) -> list[PoolUsage.SharedResource]:
    def scarcity(licence: PoolUsage.SharedResource) -> tuple[float, int]:
        return min(licence.used / licence.count, 1) if licence.count else 1, licence.pending

    return sorted(licences, key=scarcity, reverse=True)


async def work(visit: Visit) -> Response:
    """The tasks behind one of the pool's numbers, from the same source as the number."""
    state = visit.choice("state", ("", "running", "pending"))
    request = pools_pb2.ListWorkRequest(
        pool=visit.pool,
        running_only=state == "running",
        pending_only=state == "pending",
        queue=visit.text("queue"),
        bot=visit.text("bot"),
        resource=visit.text("resource"),
        limit=visit.text("limit"),
        scope=visit.text("scope"),
        page_size=_PAGE_SIZE,
        page_token=visit.text("page"),
    )
    reply = await visit.call(visit.pools.list_work, request)
    tasks = await visit.visible_tasks(item.task_id for item in reply.items)
    return visit.page("work.html", work=reply, tasks=tasks, state=state, wanted=request)


async def queues(visit: Visit) -> Response:
    return visit.page("queues.html", queues=in_tree_order((await visit.pool_usage()).queues))


async def licences(visit: Visit) -> Response:
    usage = await visit.pool_usage()
    fullest = heapq.nlargest(
        _MAX_LIMITS_SHOWN, usage.limits, key=lambda limit: limit.used / max(limit.max, 1)
    )
    fullest.sort(key=lambda limit: (limit.name, limit.scope, limit.resource))
    return visit.page("licences.html", usage=usage, limits=fullest)


async def dead_letters(visit: Visit) -> Response:
    request = admin_pb2.ListDeadLettersRequest(page_size=_PAGE_SIZE, page_token=visit.text("page"))
    reply = await visit.call(visit.admin.list_dead_letters, request)
    return visit.page("dead_letters.html", reply=reply)


async def stop_queue(visit: Visit) -> Response:
    request = pools_pb2.StopQueueRequest(pool=visit.pool, queue=visit.text("queue"))
    await visit.call(visit.pools.stop_queue, request)
    return done(f"Stopped the queue {request.queue}. What runs in it goes on.")


async def resume_queue(visit: Visit) -> Response:
    name = visit.text("queue")
    await visit.call(
        visit.pools.resume_queue, pools_pb2.ResumeQueueRequest(pool=visit.pool, queue=name)
    )
    for queue in (await visit.pool_usage()).queues:
        if queue.name == name and queue.stopped_by:
            return done(f"Nothing starts in {name} yet: the queue {queue.stopped_by} is stopped.")
    return done(f"Resumed the queue {name}.")


async def retry_dead_letter(visit: Visit) -> Response:
    request = admin_pb2.RetryDeadLetterRequest(id=visit.number("id", bits=64))
    new_id = (await visit.call(visit.admin.retry_dead_letter, request)).new_task_id
    result = f"Submitted as task {new_id}." if new_id else "Queued again."
    return done(f"{result} If it is refused again, it will be back in this list.")
