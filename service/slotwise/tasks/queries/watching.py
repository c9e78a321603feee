"""Waiting for tasks to end. However many callers wait, two queries serve them all."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from slotwise.common.waiting import wait_for
from slotwise.db.bulk import integers
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener

_POLL_SECONDS = 2.0
_KEYS_THAT_ARE_CHEAP = 100
_KEYS_IN_ONE_QUERY = 10_000


class EndWatch:
    def __init__(self) -> None:
        self.ended: list[int] = []
        self.news = asyncio.Event()

    async def take(self, seconds: float | None) -> list[int]:
        """The keys that have ended since the last call, waiting up to so long for the first."""
        await wait_for(self.news, seconds)
        self.news.clear()
        ended, self.ended = self.ended, []
        return ended


class _Watched:
    """Tasks that one query looks at."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._watches: defaultdict[int, set[EndWatch]] = defaultdict(set)
        self.look = asyncio.Event()

    def add(self, watch: EndWatch, keys: Collection[int]) -> None:
        for key in keys:
            self._watches[key].add(watch)
        self.look.set()

    def remove(self, watch: EndWatch, keys: Collection[int]) -> None:
        for key in self._watches.keys() & keys:
            self._watches[key].discard(watch)
            if not self._watches[key]:
                del self._watches[key]

    async def run(self) -> None:
        while True:
            await wait_for(self.look, _POLL_SECONDS)
            self.look.clear()
            started, keys = time.monotonic(), list(self._watches)
            with suppress(*OUTAGE_ERRORS):
                for start in range(0, len(keys), _KEYS_IN_ONE_QUERY):
                    await self._tell_of_ended(keys[start : start + _KEYS_IN_ONE_QUERY])
            if len(self._watches) > _KEYS_THAT_ARE_CHEAP:
                # Keeps a big watch from taking the time that its tasks need to finish.
                await asyncio.sleep(min(_POLL_SECONDS, 5 * (time.monotonic() - started)))

    async def _tell_of_ended(self, keys: list[int]) -> None:
        for (key,) in await self._database.rows(
            "SELECT key FROM task_result WHERE key = ANY(%s::bigint[])", integers(keys)
        ):
            for watch in self._watches.pop(key, ()):
                watch.ended.append(key)
                watch.news.set()


class EndWatcher:
    """Users who watch many tasks are served apart, so that the others never wait for them."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._few, self._many = _Watched(database), _Watched(database)
        self._keys_by_user: Counter[str] = Counter()
        for watched in (self._few, self._many):
            listener.subscribe(Channel.TASKS_ENDED, watched.look.set)

    @contextmanager
    def watch(self, user: str, keys: Collection[int]) -> Iterator[EndWatch]:
        watch, count = EndWatch(), len(keys)
        self._keys_by_user[user] += count
        watched = self._many if self._keys_by_user[user] > _KEYS_THAT_ARE_CHEAP else self._few
        watched.add(watch, keys)
        try:
            yield watch
        finally:
            self._keys_by_user[user] -= count
            watched.remove(watch, keys)

    async def run(self) -> None:
        await asyncio.gather(self._few.run(), self._many.run())


class OutputNews:
    """Tells followers that some task has written or ended."""

    def __init__(self, listener: Listener) -> None:
        self.next = asyncio.Event()
        """Take this before reading, and wait on it after."""
        listener.subscribe(Channel.OUTPUT, self._announce)
        listener.subscribe(Channel.TASKS_ENDED, self._announce)

    def _announce(self) -> None:
        self.next.set()
        self.next = asyncio.Event()
