"""The list of the tasks that a pool's numbers count."""

import re
from collections.abc import Mapping

from slotwise.backend.model import wire
from slotwise.backend.state.pool import PoolState
from slotwise.common.amounts import store_amounts
from slotwise.common.units import from_count
from slotwise.farmfile.model import TASKS
from slotwise.scheduler.model.views import JobView, WorkFilter
from slotwise.scheduler.pool.ledger import totals
from slotwise.server.errors import invalid
from slotwise.server.tokens import Caller
from slotwise.v1.pools_pb2 import ListWorkRequest, ListWorkResponse, WorkItem

_DEFAULT_PAGE_SIZE = 100
_MAX_PAGE_SIZE = 1000


def page_of(request: ListWorkRequest) -> tuple[int, int]:
    """The position of the page's first task, and how many it may have."""
    if request.page_size < 0:
        raise invalid("page_size", "can't be negative")
    if not re.fullmatch(r"[0-9]{0,12}", request.page_token):
        raise invalid("page_token", "it is not one that this call gave out")
    return int(request.page_token or 0), min(
        request.page_size or _DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE
    )


def list_work(
    state: PoolState, request: ListWorkRequest, caller: Caller, start: int, count: int
) -> ListWorkResponse:
    wanted = WorkFilter(
        sees=caller.sees,
        running=not request.pending_only,
        pending=not request.running_only,
        queue=request.queue,
        host=request.bot,
        resource=request.resource,
        limit=request.limit,
        subject=request.scope,
    )
    work = state.core.work(wanted, start, count)
    has_more = start + count < work.running + work.pending
    reply = ListWorkResponse(
        items=[_item(state, view) for job in work.jobs if (view := state.core.job(job.id))],
        running=work.running,
        pending=work.pending,
        next_page_token=str(start + count) if has_more else "",
    )
    store_amounts(reply, "held", _amounts(work.held))
    return reply


def _amounts(counts: Mapping[str, int]) -> dict[str, float]:
    return {name: from_count(name, count) for name, count in counts.items() if name != TASKS}


def _item(state: PoolState, view: JobView) -> WorkItem:
    job, run = view.job, view.running
    item = WorkItem(task_id=job.task or job.id, user=job.shape.user, queue=view.queue)
    item.since_time.FromMilliseconds(run.started_at_ms if run else job.queued_at_ms)
    if run:
        bots = (state.bots.get(share.host) for share in run.allocation.hosts)
        item.bot_lost = any(bot and job.id in bot.lost_leases for bot in bots)
        item.allocation.CopyFrom(wire.forms_of(run.allocation).placement.allocation)
        store_amounts(item, "held", _amounts(totals(run.allocation)))
    elif view.why:
        item.reason.reason, item.reason.message = view.why
    return item
