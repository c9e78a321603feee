"""A pool's stored recording: one stream of bytes, kept as the chunks that each commit added."""

from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import grpc

from slotwise.backend.store.retention import Sweep
from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.db.statements import Query, Statement
from slotwise.recording.recorder import Chunk
from slotwise.server.errors import RefusedError

_PAGE_BYTES = 1024 * 1024


class RecordingEnd(NamedTuple):
    """The position of the next chunk, and the time of the last one."""

    position: int
    time_ms: int


class _SegmentStart(NamedTuple):
    position: int
    time_ms: int


class _ChunkRow(NamedTuple):
    position: int
    time_ms: int
    data: bytes


_OF_POOL = "FROM recording_chunk WHERE pool = %(pool)s"
_APPEND = Statement("""
INSERT INTO recording_chunk (pool, position, time_ms, starts_segment, data)
VALUES (%(pool)s, %(position)s::bigint, %(time_ms)s::bigint, %(starts_segment)s, %(data)s)
""")
_END = Query(
    RecordingEnd,
    f"""
    SELECT position + length(data) AS position, time_ms {_OF_POOL}
    ORDER BY recording_chunk.position DESC LIMIT 1
    """,
)
_SEGMENTS = Query(
    _SegmentStart,
    f"SELECT position, time_ms {_OF_POOL} AND starts_segment ORDER BY time_ms, position",
)
_PAGE = Query(
    _ChunkRow,
    f"""
    SELECT position, time_ms, data {_OF_POOL}
    AND position >= %(start)s::bigint AND position < %(stop)s::bigint ORDER BY position
    """,
)
_OLD = Sweep(
    "recording_chunk", "pool = %(pool)s AND position < %(keep_from)s::bigint ORDER BY position"
)


class Archive:
    """The stored recording of one pool."""

    def __init__(self, database: Database, pool: str) -> None:
        self._database = database
        self._pool = pool

    def append(self, writes: Writes, position: int, chunks: Iterable[Chunk]) -> int:
        """Adds the chunks at `position`, and returns the position after them."""
        for data, time_ms, starts_segment in chunks:
            writes.add(
                _APPEND,
                pool=self._pool,
                position=position,
                time_ms=time_ms,
                starts_segment=starts_segment,
                data=data,
            )
            position += len(data)
        return position

    async def end(self) -> RecordingEnd:
        rows = await self._database.fetch(_END, pool=self._pool)
        return rows[0] if rows else RecordingEnd(0, 0)

    async def segment_before(self, time_ms: int) -> int | None:
        """The start of the last segment before that time, or else of the first one, if any."""
        return _segment_before(await self._database.fetch(_SEGMENTS, pool=self._pool), time_ms)

    async def read(self, position: int, until_ms: int | None = None) -> AsyncIterator[bytes]:
        """Yields whole chunks, until one is later than `until_ms` or the recording ends."""
        end = (await self.end()).position
        while position < end:
            stop = min(end, position + _PAGE_BYTES)
            rows = await self._database.fetch(_PAGE, pool=self._pool, start=position, stop=stop)
            if not rows or rows[0].position != position:
                raise RefusedError(
                    grpc.StatusCode.ABORTED, "old parts were deleted while being read; try again"
                )
            position = rows[-1].position + len(rows[-1].data)
            yield b"".join(row.data for row in rows)
            if until_ms is not None and rows[-1].time_ms > until_ms:
                return

    async def deletion(self, before_ms: int, max_bytes: int) -> Writes | None:
        """The writes that delete some chunks past the age or size limit. The last segment stays."""
        segments = await self._database.fetch(_SEGMENTS, pool=self._pool)
        end = (await self.end()).position
        if not segments:
            return None
        starts = [segment.position for segment in segments]
        fitting = next((start for start in starts if end - start <= max_bytes), starts[-1])
        keep_from = max(fitting, _segment_before(segments, before_ms) or 0)
        return await _OLD.next_batch(self._database, pool=self._pool, keep_from=keep_from)


def _segment_before(segments: list[_SegmentStart], time_ms: int) -> int | None:
    earlier = [segment.position for segment in segments if segment.time_ms < time_ms]
    return earlier[-1] if earlier else segments[0].position if segments else None
