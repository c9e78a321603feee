"""Following a farm file in which a namespace's name for a queue stands for another queue.

The scheduler moves the tasks that were given that name, and pushes a REMAP item. This then writes
their new queue on their rows.
"""

import asyncio
from functools import lru_cache

from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm
from slotwise.pushqueue.items import remap_item
from slotwise.tasks.store.pools import read_pool
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.locking import change_tasks


@lru_cache(4)
def _farm(text: str) -> Farm:
    return load_farm(text)


async def remap_page(store: TaskStore, pool: str, after_key: int) -> None:
    """Does one page of the pool's unfinished tasks, and leaves an item for the next."""
    page = await store.unfinished_after(after_key)
    stored = await read_pool(store.database, pool)
    assert stored
    farm = await asyncio.to_thread(_farm, stored.farm_text)
    async with change_tasks(store, [one.key for one in page if one.pool == pool]) as change:
        # The file is read again with the rows locked, so that an older one never wins.
        latest = await read_pool(change.connection, pool)
        if not latest or latest.farm_text != stored.farm_text:
            change.items.append(remap_item(pool, after_key))
            return
        for row in change.rows.values():
            queue = farm.cluster_queue(change.spec(row).task.namespace, row.given_queue)
            if queue and queue != row.queue:
                row.set_queue(row.given_queue, queue)
        if len(page) == PAGE_SIZE:
            change.items.append(remap_item(pool, page[-1].key))
