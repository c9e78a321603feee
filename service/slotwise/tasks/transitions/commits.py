"""Group commit: calls that arrive during one transaction share the next."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from slotwise.common.batching import Batcher, split_on_failure
from slotwise.db.database import is_statement_fault
from slotwise.server.errors import RefusedError
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.locking import change_in_one_trip

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_BYTES_THAT_WEIGH_AS_A_ROW = 8192
_Work = tuple[Sequence[int], Callable[[Change], Any]]


async def isolating_failures(
    commit: Callable[[list[Item]], Awaitable[Sequence[Answer]]], group: list[Item]
) -> Sequence[Answer | Exception]:
    """Commits a group of calls. Unless the database is down, only the calls at fault fail."""
    return await split_on_failure(commit, group, is_statement_fault, lambda _, error: error)


class TransitionRunner:
    """Runs claims, output, results and expiries, and answers after the commit."""

    def __init__(self, store: TaskStore) -> None:
        self._store = store
        self._batcher: Batcher[_Work, Any] = Batcher(
            lambda group: isolating_failures(self._commit, group), PAGE_SIZE
        )

    async def run_each(
        self,
        items: Sequence[Item],
        key_of: Callable[[Item], int],
        transition: Callable[[Change, int, Item], Answer],
        size_bytes: int = 0,
    ) -> list[Answer | RefusedError]:
        """Runs the transition for each item. It may refuse one, and so may `key_of`.

        It may run more than once for an item, so it must alter nothing but its change.
        """
        keys: list[int | RefusedError] = []
        for item in items:
            try:
                keys.append(key_of(item))
            except RefusedError as refusal:
                keys.append(refusal)

        def apply(change: Change) -> list[Answer | RefusedError]:
            outcomes: list[Answer | RefusedError] = []
            for key, item in zip(keys, items, strict=True):
                try:
                    outcomes.append(transition(change, key, item) if isinstance(key, int) else key)
                except RefusedError as refusal:
                    outcomes.append(refusal)
            return outcomes

        valid = [key for key in keys if isinstance(key, int)]
        weight = len(valid) + size_bytes // _BYTES_THAT_WEIGH_AS_A_ROW
        answers: list[Answer | RefusedError] = await self._batcher.submit((valid, apply), weight)
        return answers

    async def _commit(self, group: list[_Work]) -> list[Any]:
        return await change_in_one_trip(
            self._store,
            [key for keys, _ in group for key in keys],
            lambda change: [transition(change) for _, transition in group],
        )
