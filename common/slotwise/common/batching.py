"""Gathering items into batches, and splitting a batch that fails."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from slotwise.common.waiting import wait_for

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENOUGH_CALLERS = 8


class Batcher(Generic[Item, Result]):
    """A group commit: items that arrive while one batch is under way share the next.

    An idle system adds no delay. Only after a batch that several callers shared does the next wait,
    for at most `gather_seconds`, so that the callers who were just answered can join it.

    `process` returns one result for each item, in order. A result that is an exception is raised to
    that item's caller alone.
    """

    def __init__(
        self,
        process: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        max_weight: int,
        gather_seconds: float = 0,
    ) -> None:
        self._process = process
        self._max_weight = max_weight
        self._gather_seconds = gather_seconds
        self._waiting: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self._draining: asyncio.Task[None] | None = None
        self._awaited_callers = 0
        self._gathered = asyncio.Event()
        self.backlog = 0
        """The weight of the items that wait for a batch."""

    def submit(self, item: Item, weight: int = 1) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, weight, future))
        self.backlog += weight
        if self._gather_seconds and self._has_gathered():
            self._gathered.set()
        if self._draining is None:
            self._draining = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                items, futures = self._take()
                if items:
                    await self._run(items, futures)
                if self._gather_seconds and len(items) > 1:
                    await self._gather(min(_ENOUGH_CALLERS, len(self._waiting) + len(items)))
        finally:
            self._draining = None

    async def _gather(self, callers: int) -> None:
        self._awaited_callers = callers
        if not self._has_gathered():
            self._gathered.clear()
            await wait_for(self._gathered, self._gather_seconds)

    def _has_gathered(self) -> bool:
        return len(self._waiting) >= self._awaited_callers or self.backlog >= self._max_weight

    def _take(self) -> tuple[list[Item], list[asyncio.Future[Result]]]:
        items: list[Item] = []
        futures = []
        room = self._max_weight
        while self._waiting and (not items or self._waiting[0][1] <= room):
            item, weight, future = self._waiting.popleft()
            self.backlog -= weight
            if not future.cancelled():
                room -= weight
                items.append(item)
                futures.append(future)
        return items, futures

    async def _run(self, items: list[Item], futures: list[asyncio.Future[Result]]) -> None:
        try:
            results = await self._process(items)
        except Exception as error:
            results = [error] * len(items)
        for future, result in zip(futures, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


async def split_on_failure(
    process: Callable[[list[Item]], Awaitable[Sequence[Result]]],
    items: list[Item],
    should_split: Callable[[Exception], bool],
    on_lone_failure: Callable[[Item, Exception], Result],
) -> Sequence[Result]:
    """Processes a batch, and halves it after a failure until only the bad items fail.

    An error that `should_split` refuses is no item's fault, and is raised.
    """
    try:
        return await process(items)
    except Exception as error:
        if not items or not should_split(error):
            raise
        if len(items) == 1:
            return [on_lone_failure(items[0], error)]
    results: list[Result] = []
    for half in items[: len(items) // 2], items[len(items) // 2 :]:
        results += await split_on_failure(process, half, should_split, on_lone_failure)
    return results
