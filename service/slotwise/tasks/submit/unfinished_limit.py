"""The limit on each user's unfinished tasks."""

import asyncio
import time
from collections import Counter

import grpc

from slotwise.db.database import Database
from slotwise.server.errors import RefusedError
from slotwise.tasks.store.backlog import count_unfinished

_RECOUNT_SECONDS = 60.0
_RECOUNT_SECONDS_WHEN_FULL = 1.0
_COUNTS_FOR_EACH_LIMIT = 20
"""After accepting a twentieth of a user's limit, a process counts what the others accepted."""


class UnfinishedLimit:
    """Knows each user's unfinished tasks as the last count plus what was accepted since."""

    def __init__(self, database: Database, most: int) -> None:
        self._database = database
        self._most = most
        self._counted: Counter[str] = Counter()
        self._stored_since: Counter[str] = Counter()
        self._under_way: Counter[str] = Counter()
        self._counted_at = float("-inf")
        self._counting: asyncio.Task[None] | None = None

    async def take(self, user: str, count: int) -> None:
        """Keeps room for new tasks until `settle` is called, or refuses them."""
        if not count:
            return
        age = time.monotonic() - self._counted_at
        if self._used(user) + count > self._most:
            must_count = age > _RECOUNT_SECONDS_WHEN_FULL or self._stored_since[user] > 0
        else:
            must_count = self._stored_since[user] + count > self._most / _COUNTS_FOR_EACH_LIMIT
        if must_count:
            await asyncio.shield(self._start_count())
        elif age > _RECOUNT_SECONDS:
            self._start_count()
        if (used := self._used(user)) + count > self._most:
            raise RefusedError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{user} has {used:,} unfinished tasks, and {count:,} more would "
                f"pass the limit of {self._most:,}; wait for some to end, or cancel some",
            )
        self._under_way[user] += count

    def settle(self, user: str, taken: int, stored: int) -> None:
        """Counts the tasks that were stored, and gives back the room of the rest."""
        self._under_way[user] -= taken
        self._stored_since[user] += stored

    def _used(self, user: str) -> int:
        return self._counted[user] + self._stored_since[user] + self._under_way[user]

    def _start_count(self) -> asyncio.Task[None]:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
            # A count that fails is made again at the next call.
            self._counting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._counting

    async def _count(self) -> None:
        before = self._stored_since.copy()
        self._counted, _ = await count_unfinished(self._database)
        self._stored_since -= before
        self._counted_at = time.monotonic()
