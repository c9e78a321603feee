"""Choosing the GPUs of a placement, once its hosts are known."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from slotwise.common.units import GPU, PARTS_PER_GPU, to_count
from slotwise.scheduler.events import Allocation, HostShare
from slotwise.scheduler.pool.gpus import gpu_layout
from slotwise.scheduler.pool.hosts import Amounts
from slotwise.scheduler.request.model import Part

if TYPE_CHECKING:
    from slotwise.scheduler.placement.search import Search


def with_gpus(search: "Search", part: Part, allocation: Allocation) -> Allocation:
    """The allocation with the numbers of its GPUs. Each host must have room for them."""
    free = search.room.free_gpus()
    return replace(allocation, hosts=tuple(_on(search, part, s, free) for s in allocation.hosts))


def _on(search: "Search", part: Part, share: HostShare, free: Amounts) -> HostShare:
    table = search.room.table
    column = table.column[share.host]
    span, wanted = gpu_layout(table).span(column), to_count(GPU, dict(share.records).get(GPU, 0))
    free = free[span]
    if not (wanted and free.size):
        return share
    if search.nearest_to:
        cost = -search.nearest_to.free_gpus()[span]
    elif search.sparing:
        cost = search.sparing.free_gpus()[span]
    elif search.stranding and wanted < PARTS_PER_GPU:
        cost = free != search.stranding.free_on_best(search.room, part.bite(share.slots), column)
    else:
        cost = -free if search.plugins.spreads else free
    fitting = (free >= min(wanted, PARTS_PER_GPU)).nonzero()[0]
    chosen = fitting[np.argsort(cost[fitting], kind="stable")[: max(1, wanted // PARTS_PER_GPU)]]
    return replace(share, devices=((GPU, tuple(sorted(chosen.tolist()))),))
