"""The ways into a transition: on locked rows, or on cached ones that the commit checks."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import TypeVar

from slotwise.common.ids import INDEX_MASK
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore, with_heads
from slotwise.tasks.store.unlocked import CommitResult, UnlockedChange
from slotwise.tasks.transitions.hold import take_array_settings

Answer = TypeVar("Answer")

_UNLOCKED_TRIES = 3


@asynccontextmanager
async def change_tasks(
    store: TaskStore, keys: Collection[int], detail: Detail = Detail.OUTLINE
) -> AsyncIterator[Change]:
    """Locks those of the tasks that are unfinished, and commits what the block does to them."""
    async with store.lock(keys, detail) as change:
        _catch_up(change)
        yield change


async def change_in_one_trip(
    store: TaskStore, keys: Collection[int], transition: Callable[[Change], Answer]
) -> Answer:
    """Commits a transition, which must alter nothing but its change, since it may run again.

    It takes one round trip if the rows are cached and current, and locks any that keep changing.
    """
    for _ in range(_UNLOCKED_TRIES):
        unlocked = await UnlockedChange.begin(store, keys)
        try:
            _catch_up(unlocked)
            answer = transition(unlocked)
        except Exception:
            # Stale rows may not fit together. A fault of the transition's own will recur below.
            store.cache.forget(with_heads(keys))
            break
        result = await unlocked.commit()
        if result is CommitResult.STORED:
            return answer
        if result is CommitResult.NEEDS_LOCKS:
            break
    async with change_tasks(store, keys) as change:
        return transition(change)


def _catch_up(change: Change) -> None:
    """Gives elements their array's settings, so that no transition acts on one that lags behind."""
    for row in change.rows.values():
        if row.key & INDEX_MASK:
            take_array_settings(change, row)
