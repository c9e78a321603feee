"""An attempt's output: its end as a terminal would show it, and all of it as a file."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import count
from typing import NamedTuple

from starlette.responses import Response, StreamingResponse

from slotwise.common.ids import parse_task_id
from slotwise.server.errors import not_found
from slotwise.tasks.queries.output import SEQUENCES, Cursor
from slotwise.v1 import tasks_pb2
from slotwise.v1.task_pb2 import Attempt, OutputChunk
from slotwise.web.terminal import Line, Screen
from slotwise.web.visit import Visit, render

MAX_LINES = 2000
MAX_BYTES = 2**18
# A command may write faster than this reads, and a page must still get its answer.
_MOST_BYTES_READ = 2**22


class Written(NamedTuple):
    """An attempt, with the task and the attempt that wrote its output. They differ in a reuse."""

    attempt: Attempt
    writer_id: str
    writer: Attempt

    @property
    def ranks(self) -> int:
        return len(self.writer.allocation.hosts) or 1


async def find_writer(visit: Visit, attempt: Attempt) -> Written:
    for source in (await visit.visible_tasks([attempt.reused_from])).values():
        return Written(attempt, source.id, source.attempts[-1])
    return Written(attempt, visit.task_id, attempt)


async def tail_start(visit: Visit, written: Written, size_bytes: int) -> int:
    """The sequence of the chunk at which the chosen rank's last `size_bytes` start."""
    key, number = parse_task_id(written.writer_id), written.writer.number
    starts = await visit.blobs.find_tail(key, number, written.ranks, size_bytes)
    return starts[_rank(visit, written)]


async def output(visit: Visit) -> Response:
    written = await _chosen(visit)
    start = await tail_start(visit, written, MAX_BYTES)
    chunks: list[OutputChunk] = []
    size_bytes = 0
    async for chunk in _chunks(visit, written, start):
        chunks.append(chunk)
        size_bytes += len(chunk.data)
        if size_bytes > _MOST_BYTES_READ:
            break
    return await asyncio.to_thread(_show, chunks, written.attempt)


def _show(chunks: Sequence[OutputChunk], attempt: Attempt) -> Response:
    lines, is_cut = last_lines(chunks)
    return render("output.html", lines=lines, is_cut=is_cut, ended=attempt.state != Attempt.RUNNING)


def last_lines(chunks: Sequence[OutputChunk]) -> tuple[list[Line], bool]:
    """The last lines that a terminal would show, and whether there was output before them."""
    kept: list[tuple[OutputChunk, int]] = []
    lines_left, bytes_left, skipped = MAX_LINES, MAX_BYTES, 0
    for chunk in reversed(chunks):
        data = b"\n".join(chunk.data[-bytes_left:].split(b"\n")[-lines_left - 1 :])
        skipped = len(chunk.data) - len(data)
        kept.append((chunk, skipped))
        lines_left, bytes_left = lines_left - data.count(b"\n"), bytes_left - len(data)
        if skipped or not bytes_left:
            break
    screen = Screen()
    for chunk, start in reversed(kept):
        numbers = count(chunk.data.count(b"\n", 0, start))
        keys = (f"{sequence}.{number}" for sequence in [chunk.sequence] for number in numbers)
        screen.write(chunk.data[start:], OutputChunk.Stream.Name(chunk.stream).lower(), keys)
    lines = screen.lines if screen.lines[-1].characters else screen.lines[:-1]
    is_cut = bool(skipped or (kept and kept[-1][0].sequence))
    # After a cut, the first line may have lost its start.
    return lines[1:] if is_cut and len(lines) > 1 else lines, is_cut


async def download(visit: Visit) -> Response:
    chunks = _chunks(visit, await _chosen(visit), 0)
    # Read before the answer begins, so that a refusal is still an error and not an empty file.
    first = await anext(chunks, OutputChunk())

    async def content() -> AsyncIterator[bytes]:
        yield first.data
        async for chunk in chunks:
            yield chunk.data

    headers = {"Content-Disposition": "attachment"}
    return StreamingResponse(content(), headers=headers, media_type="application/octet-stream")


async def _chosen(visit: Visit) -> Written:
    visit.require(visit.tasks.stream_output)
    number = visit.number("attempt", bits=32)
    for attempt in reversed((await visit.task()).attempts):
        if number in (0, attempt.number):
            return await find_writer(visit, attempt)
    raise not_found("attempt", f"task {visit.task_id} has had no such attempt")


def _rank(visit: Visit, written: Written) -> int:
    return min(visit.number("rank", bits=32), written.ranks - 1)


async def _chunks(visit: Visit, written: Written, start: int) -> AsyncIterator[OutputChunk]:
    """The chunks of the chosen rank. For the others, the cursor is past any end."""
    sequences = [SEQUENCES[-1]] * written.ranks
    sequences[_rank(visit, written)] = start
    number = written.attempt.number
    request = tasks_pb2.StreamOutputRequest(
        id=visit.task_id, attempt=number, cursor=str(Cursor(number, sequences))
    )
    async for reply in visit.stream(visit.tasks.stream_output, request):
        for chunk in reply.chunks:
            yield chunk
