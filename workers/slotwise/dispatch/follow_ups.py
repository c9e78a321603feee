"""Items that need only the database: arrays, dependencies and queues' names."""

import time
from collections.abc import Awaitable, Callable

from slotwise.pushqueue.outcomes import DONE, Item, Outcome, Verdict
from slotwise.tasks.files.reuse import reuse_or_queue
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions import arrays, dependencies
from slotwise.tasks.transitions.remap import remap_page

# An item can be a page of an array, and a whole batch of those would keep cancels waiting.
_TURN_SECONDS = 0.25


async def expand(store: TaskStore, items: list[Item]) -> list[Verdict]:
    return await _in_turn(arrays.expand, store, items)


async def align(store: TaskStore, items: list[Item]) -> list[Verdict]:
    return await _in_turn(arrays.align, store, items)


async def remap(store: TaskStore, items: list[Item]) -> list[Verdict]:
    """Updates the queues of a page of tasks for each item. All items are of one pool."""
    return await _in_turn(lambda store, key: remap_page(store, items[0].pool, key), store, items)


async def wake(store: TaskStore, items: list[Item]) -> list[Verdict]:
    keys = {item.task_key for item in items if item.task_key}
    if reusing := await dependencies.wake(store, keys):
        await reuse_or_queue(store, reusing)
    return [DONE] * len(items)


async def resolve(store: TaskStore, items: list[Item]) -> list[Verdict]:
    await dependencies.resolve(store, {item.task_key for item in items if item.task_key})
    return [DONE] * len(items)


async def _in_turn(
    work: Callable[[TaskStore, int], Awaitable[object]], store: TaskStore, items: list[Item]
) -> list[Verdict]:
    deadline = time.monotonic() + _TURN_SECONDS
    done = set()
    for key in dict.fromkeys(item.task_key for item in items):
        assert key is not None
        await work(store, key)
        done.add(key)
        if time.monotonic() > deadline:
            break
    return [DONE if item.task_key in done else Verdict(Outcome.UNTRIED) for item in items]
