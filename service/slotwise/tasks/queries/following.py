"""Streaming a task's output, from any point and for as long as it runs."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from slotwise.blobs.content import BlobStore
from slotwise.common.ids import parse_task_id
from slotwise.common.waiting import wait_for
from slotwise.server.errors import failed_precondition, invalid, not_found, reading
from slotwise.server.tokens import Caller
from slotwise.server.turns import TURNS_PER_USER, turn
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.output import Cursor, Writer, read_output
from slotwise.tasks.queries.views import View
from slotwise.tasks.queries.watching import OutputNews
from slotwise.v1.task_pb2 import Attempt, OutputChunk
from slotwise.v1.tasks_pb2 import StreamOutputRequest, StreamOutputResponse

_POLL_SECONDS = 1.0
# On a busy farm some task always has news, and each follower would read without pause.
_SECONDS_BETWEEN_READS = 0.05


class OutputFollower:
    def __init__(self, blobs: BlobStore, finder: TaskFinder, news: OutputNews) -> None:
        self._blobs = blobs
        self._finder = finder
        self._news = news
        self._streams: Counter[str] = Counter()

    async def stream(
        self, request: StreamOutputRequest, caller: Caller
    ) -> AsyncIterator[StreamOutputResponse]:
        self._streams[caller.name] += 1
        try:
            async for reply in self._replies(request, caller):
                yield reply
        finally:
            self._streams[caller.name] -= 1

    def _turn(self, caller: Caller) -> AbstractAsyncContextManager[None]:
        return turn(caller.name, heavy=self._streams[caller.name] > TURNS_PER_USER)

    async def _writer(self, view: View, attempt: Attempt) -> Writer:
        if source := attempt.reused_from:
            if not (found := await self._finder.existing([parse_task_id(source)])):
                cause = f"its output was that of task {source}, which has been deleted"
                raise failed_precondition(cause)
            view, attempt = found[0], found[0].attempts()[-1]
        return Writer(view.key, attempt.number, len(attempt.allocation.hosts) or 1)

    async def _read(self, writer: Writer, cursor: Cursor, caller: Caller) -> list[OutputChunk]:
        async with self._turn(caller):
            return await read_output(self._blobs, writer, cursor)

    async def _replies(
        self, request: StreamOutputRequest, caller: Caller
    ) -> AsyncIterator[StreamOutputResponse]:
        news, read_at = self._news.next, 0.0
        view = await self._finder.owned(request.id, caller, "read the output of")
        cursor = _first_cursor(request, view)
        while True:
            # The state was read first, so an attempt seen to have ended has all its output stored.
            attempts = view.attempts()
            if cursor.attempt <= len(attempts):
                attempt = attempts[cursor.attempt - 1]
                writer = await self._writer(view, attempt)
                while chunks := await self._read(writer, cursor, caller):
                    yield StreamOutputResponse(
                        attempt=cursor.attempt, chunks=chunks, cursor=str(cursor)
                    )
                if not request.follow or (request.attempt and attempt.state != Attempt.RUNNING):
                    return
                if attempt.state != Attempt.RUNNING:
                    cursor = Cursor(cursor.attempt + 1)
                    continue
            elif not request.follow or not view.live:
                return
            await wait_for(news, _POLL_SECONDS)
            await asyncio.sleep(read_at + _SECONDS_BETWEEN_READS - time.monotonic())
            news, read_at = self._news.next, time.monotonic()
            async with self._turn(caller):
                (view,) = await self._finder.visible([view.key], caller)


def _first_cursor(request: StreamOutputRequest, view: View) -> Cursor:
    if view.is_array and view.spec.array:
        example = f"{request.id}[{view.spec.array.ranges[0][0]}]"
        raise failed_precondition(f"task {request.id} is an array; name an element, like {example}")
    if request.attempt < 0:
        raise invalid("attempt", "attempts are numbered from 1")
    count = len(view.attempts())
    if request.attempt > count and not (request.follow and view.live):
        raise not_found("attempt", f"task {request.id} has had {count} so far")
    if request.cursor:
        with reading("cursor"):
            return Cursor.parse(request.cursor)
    return Cursor(request.attempt or count or 1)
