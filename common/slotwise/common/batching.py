"""Gathering items into batches, and splitting a batch that fails."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """A group commit: items that arrive while one batch is under way share the next.

    `process` returns one result for each item, in order. A result that is an exception is raised to
    that item's caller alone.
    """

    def __init__(
        self,
        process: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        max_weight: int,
    ) -> None:
        self._process = process
        self._max_weight = max_weight
        self._waiting: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self._draining: asyncio.Task[None] | None = None

    def submit(self, item: Item, weight: int = 1) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, weight, future))
        if self._draining is None:
            self._draining = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                items, futures = self._take()
                if items:
                    await self._run(items, futures)
        finally:
            self._draining = None

    def _take(self) -> tuple[list[Item], list[asyncio.Future[Result]]]:
        items: list[Item] = []
        futures = []
        room = self._max_weight
        while self._waiting and (not items or self._waiting[0][1] <= room):
            item, weight, future = self._waiting.popleft()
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
