"""The pages about a pool, and what an operator can do on them."""

import heapq

from starlette.responses import JSONResponse, Response

from slotwise.common.queue_tree import in_tree_order, totals
from slotwise.common.times import to_duration
from slotwise.common.units import parse_duration
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import check_role
from slotwise.tasks.queries.status import farm_status
from slotwise.v1 import admin_pb2, pools_pb2
from slotwise.web.history import draw_history
from slotwise.web.store import read_history
from slotwise.web.visit import Visit, read_form

_PAGE_SIZE = 100
_MAX_LIMITS_SHOWN = 200
_SPANS = ("15m", "1h", "6h", "1d", "7d")


async def _usage(visit: Visit) -> pools_pb2.PoolUsage:
    request = pools_pb2.GetPoolUsageRequest(pool=visit.pool)
    usage: pools_pb2.PoolUsage = await visit.call(visit.pools.get_pool_usage, request)
    return usage


async def overview(visit: Visit) -> Response:
    span = visit.text("span") or "1h"
    if span not in _SPANS:
        raise invalid("span", f"the span must be one of {', '.join(_SPANS)}")
    # What GetStatus says, without its count of every unfinished task.
    check_role(visit.admin.get_status, visit.caller)
    status = await farm_status(
        visit.blobs, visit.pools.get_pool_usage, visit.caller, count_tasks=False
    )
    warnings = list(status.warnings)
    try:
        usage = await _usage(visit)
    except RefusedError as refusal:
        # The charts and the warnings matter most just when the backend is away.
        usage = None
        warnings.append(refusal.message)
    history = await read_history(visit.database, visit.pool, parse_duration(span))
    return await visit.page(
        "overview.html",
        spans=_SPANS,
        span=span,
        warnings=warnings,
        charts=draw_history(history),
        usage=usage,
        totals=usage and totals(usage),
        queues=usage and in_tree_order(usage.queues),
    )


async def bots(visit: Visit) -> Response:
    request = pools_pb2.ListBotsRequest(
        pool=visit.pool, page_size=_PAGE_SIZE, page_token=visit.text("page")
    )
    return await visit.page("bots.html", reply=await visit.call(visit.pools.list_bots, request))


async def queues(visit: Visit) -> Response:
    return await visit.page("queues.html", queues=in_tree_order((await _usage(visit)).queues))


async def licences(visit: Visit) -> Response:
    usage = await _usage(visit)
    fullest = heapq.nlargest(
        _MAX_LIMITS_SHOWN, usage.limits, key=lambda limit: limit.used / max(limit.max, 1)
    )
    fullest.sort(key=lambda limit: (limit.name, limit.scope, limit.resource))
    return await visit.page("licences.html", usage=usage, limits=fullest)


async def dead_letters(visit: Visit) -> Response:
    request = admin_pb2.ListDeadLettersRequest(page_size=_PAGE_SIZE, page_token=visit.text("page"))
    reply = await visit.call(visit.admin.list_dead_letters, request)
    return await visit.page("dead_letters.html", reply=reply)


async def drain(visit: Visit) -> Response:
    request = pools_pb2.DrainBotRequest(pool=visit.pool, bot=visit.text("bot"))
    if deadline := (await read_form(visit.request)).get("deadline"):
        request.deadline.CopyFrom(to_duration(parse_duration(deadline)))
    await visit.call(visit.pools.drain_bot, request)
    return JSONResponse({"message": f"{request.bot} takes no new work."})


async def undrain(visit: Visit) -> Response:
    request = pools_pb2.UndrainBotRequest(pool=visit.pool, bot=visit.text("bot"))
    await visit.call(visit.pools.undrain_bot, request)
    return JSONResponse({"message": f"{request.bot} takes work again."})


async def stop_queue(visit: Visit) -> Response:
    request = pools_pb2.StopQueueRequest(pool=visit.pool, queue=visit.text("queue"))
    await visit.call(visit.pools.stop_queue, request)
    return JSONResponse({"message": f"Stopped the queue {request.queue}."})


async def resume_queue(visit: Visit) -> Response:
    request = pools_pb2.ResumeQueueRequest(pool=visit.pool, queue=visit.text("queue"))
    await visit.call(visit.pools.resume_queue, request)
    return JSONResponse({"message": f"Resumed the queue {request.queue}."})


async def retry_dead_letter(visit: Visit) -> Response:
    request = admin_pb2.RetryDeadLetterRequest(id=visit.number("id", bits=64))
    new_id = (await visit.call(visit.admin.retry_dead_letter, request)).new_task_id
    return JSONResponse({"message": f"Submitted as task {new_id}." if new_id else "Queued again."})
