"""Waiting for tasks to end. However many callers wait, two queries serve them all."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from slotwise.common.waiting import wait_for
from slotwise.db.database import OUTAGE_ERRORS
from slotwise.db.notifications import Channel, Listener
from slotwise.server.tokens import Caller
from slotwise.server.turns import in_slices, turn
from slotwise.tasks.queries.finder import FEW_KEYS, TaskFinder, as_many_as_fit, key_of
from slotwise.tasks.queries.views import VIEWS_READ_AT_ONCE, View
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.tasks_pb2 import WatchTasksResponse

_POLL_SECONDS = 2.0
_PROGRESS_SECONDS = 0.25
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
    """A set of watched tasks, whose ends one query looks for."""

    def __init__(self, store: TaskStore) -> None:
        self._store = store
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
        for key in await self._store.ended_among(keys):
            for watch in self._watches.pop(key, ()):
                watch.ended.append(key)
                watch.news.set()


class EndWatcher:
    """Tells callers when tasks end. Users who watch many are served apart from the others."""

    def __init__(self, store: TaskStore, finder: TaskFinder, listener: Listener) -> None:
        self._finder = finder
        self._few, self._many = _Watched(store), _Watched(store)
        self._keys_by_user: Counter[str] = Counter()
        for watched in (self._few, self._many):
            listener.subscribe(Channel.TASKS_ENDED, watched.look.set)

    async def wait(self, task_id: str, caller: Caller, seconds: float | None) -> View:
        """The whole task, once it has ended or the time is up."""
        view = await self._finder.one(task_id, caller)
        if view.live:
            with self._watch(caller.name, [view.key]) as watch:
                await watch.take(seconds)
            view = await self._finder.one(task_id, caller)
        return await self._finder.in_detail(view, Detail.WHOLE, caller)

    async def stream(self, ids: Sequence[str], caller: Caller) -> AsyncIterator[WatchTasksResponse]:
        """Each task as it ends, and each array as its counts change."""
        user = caller.name
        async with turn(user, heavy=len(ids) > FEW_KEYS):
            keys = list({key_of(task_id, "ids"): None async for task_id in in_slices(ids)})
            views = await self._finder.visible(keys, caller, "ids")
        unfinished = {view.key for view in views if view.live}
        progress: dict[int, object] = {}
        with self._watch(user, unfinished) as watch:
            while True:
                news = _news(views, progress)
                while news:
                    tasks = as_many_as_fit(news[:VIEWS_READ_AT_ONCE], caller)
                    yield WatchTasksResponse(tasks=tasks)
                    news = news[len(tasks) :]
                unfinished -= {view.key for view in views if not view.live}
                if not unfinished:
                    return
                started = time.monotonic()
                ended = await watch.take(_PROGRESS_SECONDS if progress else None)
                due = progress if time.monotonic() - started >= _PROGRESS_SECONDS / 2 else ()
                keys = list(unfinished.intersection([*ended, *due]))
                async with turn(user, heavy=len(keys) > FEW_KEYS):
                    views = await self._finder.existing(keys)

    @contextmanager
    def _watch(self, user: str, keys: Collection[int]) -> Iterator[EndWatch]:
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
        """The event that the next news sets. Take it before a read, and wait on it after."""
        listener.subscribe(Channel.OUTPUT, self._announce)
        listener.subscribe(Channel.TASKS_ENDED, self._announce)

    def _announce(self) -> None:
        self.next.set()
        self.next = asyncio.Event()


def _news(views: list[View], progress: dict[int, object]) -> list[View]:
    """The ended tasks, and the arrays whose counts differ from `progress`, which it updates."""
    news = []
    for view in views:
        if not view.live:
            progress.pop(view.key, None)
            news.append(view)
        elif view.is_array and progress.get(view.key) != view.array_counts:
            progress[view.key] = view.array_counts
            news.append(view)
    return news
