"""Following tasks and their output, through any number of broken connections."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from slotwise.client.calls import Calls
from slotwise.client.tasks import Output, has_ended
from slotwise.common.errors import InputError
from slotwise.common.ids import format_task_id, parse_task_id
from slotwise.v1.task_pb2 import OutputChunk, Task
from slotwise.v1.tasks_pb2 import StreamOutputRequest, WatchTasksRequest

MAX_WATCHED_IDS = 10_000


def checked_id(task_id: str) -> str:
    """Refuses an id that is not text, for which protobuf's own complaint would name no cause."""
    if not isinstance(task_id, str):
        raise InputError(f"task_id takes text, not {task_id!r:.60}; pass it to str()")
    return task_id


def canonical_id(task_id: str) -> str:
    """The id as the server writes it."""
    return format_task_id(parse_task_id(checked_id(task_id).strip()))


async def watch(
    calls: Calls, task_ids: Iterable[str], timeout: float | None
) -> AsyncGenerator[Task, None]:
    ids = list(dict.fromkeys(map(canonical_id, task_ids)))
    if not ids:
        return
    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    async with asyncio.timeout_at(deadline):
        await calls.confirm_server(ids[0])
    news: asyncio.Queue[list[Task] | Exception] = asyncio.Queue(maxsize=4)
    watchers = [
        asyncio.create_task(_watch_some(calls, ids[start : start + MAX_WATCHED_IDS], news))
        for start in range(0, len(ids), MAX_WATCHED_IDS)
    ]
    unfinished = len(ids)
    try:
        while unfinished:
            async with asyncio.timeout_at(deadline):
                tasks = await news.get()
            if isinstance(tasks, Exception):
                raise tasks
            for task in tasks:
                unfinished -= has_ended(task)
                yield task
    finally:
        for watcher in watchers:
            watcher.cancel()


async def _watch_some(
    calls: Calls, ids: list[str], news: asyncio.Queue[list[Task] | Exception]
) -> None:
    unfinished = set(ids)

    def what_is_left() -> WatchTasksRequest | None:
        return WatchTasksRequest(ids=unfinished) if unfinished else None

    try:
        while unfinished:
            async with aclosing(calls.stream(calls.tasks.WatchTasks, what_is_left)) as replies:
                async for reply in replies:
                    tasks = [task for task in reply.tasks if task.id in unfinished]
                    unfinished.difference_update(task.id for task in tasks if has_ended(task))
                    await news.put(tasks)
    except Exception as error:
        await news.put(error)


async def output(calls: Calls, request: StreamOutputRequest) -> AsyncGenerator[Output, None]:
    await calls.confirm_server(request.id)
    async with aclosing(calls.stream(calls.tasks.StreamOutput, lambda: request)) as replies:
        async for reply in replies:
            request.cursor = reply.cursor
            for chunk in reply.chunks:
                is_stderr = chunk.stream == OutputChunk.STDERR
                yield Output(
                    "stderr" if is_stderr else "stdout", chunk.data, reply.attempt, chunk.rank
                )
