"""The way into every transition: a transaction with the tasks' rows locked."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from slotwise.common.ids import INDEX_MASK
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.hold import take_array_settings


@asynccontextmanager
async def change_tasks(
    store: TaskStore, keys: Collection[int], detail: Detail = Detail.OUTLINE
) -> AsyncIterator[Change]:
    """Locks those of the tasks that are unfinished, and commits what the block does to them.

    Elements first take their array's settings, so no transition acts on one that lags behind.
    """
    async with store.lock(keys, detail) as change:
        for row in change.rows.values():
            if row.key & INDEX_MASK:
                take_array_settings(change, row)
        yield change
