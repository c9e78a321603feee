"""Following a farm file in which a namespace's name for a queue stands for another queue.

The scheduler moves the tasks that were given that name, and pushes a REMAP item. This then writes
their new queue on their rows.
"""

import asyncio
from functools import lru_cache

from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm
from slotwise.pushqueue.items import remap_item
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore

_PAGE = f"SELECT key, pool FROM task_to_run WHERE key > %s::bigint ORDER BY key LIMIT {PAGE_SIZE}"
_FARM_TEXT = "SELECT farm_text FROM pool WHERE name = %s"


@lru_cache(4)
def _farm(text: str) -> Farm:
    return load_farm(text)


async def remap_page(store: TaskStore, pool: str, after_key: int) -> None:
    """Does one page of the pool's unfinished tasks, and leaves an item for the next."""
    page = await store.database.rows(_PAGE, after_key)
    ((text,),) = await store.database.rows(_FARM_TEXT, pool)
    farm = await asyncio.to_thread(_farm, text)
    async with store.change([key for key, its_pool in page if its_pool == pool]) as change:
        # With the rows locked, so that an older file is never written over a newer one.
        if await change.session.rows(_FARM_TEXT, pool) != [(text,)]:
            change.items.append(remap_item(pool, after_key))
            return
        for row in change.rows.values():
            queue = farm.cluster_queue(change.spec(row).task.namespace, row.given_queue)
            if queue and queue != row.queue:
                row.set_queue(row.given_queue, queue)
                change.save(row)
        if len(page) == PAGE_SIZE:
            change.items.append(remap_item(pool, page[-1][0]))
