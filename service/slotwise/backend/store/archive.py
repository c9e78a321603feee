"""A pool's stored recording: one stream of bytes, kept as the chunks that each commit added."""

from collections.abc import AsyncIterator, Iterable

import grpc

from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.recording.recorder import Chunk
from slotwise.server.errors import RefusedError

_PAGE_BYTES = 1024 * 1024
_DELETE_ROWS = 2000

_APPEND = """
INSERT INTO recording_chunk (pool, position, time_ms, starts_segment, data)
VALUES (%s, %s::bigint, %s::bigint, %s, %s)
"""
_END = """
SELECT position + length(data), time_ms FROM recording_chunk WHERE pool = %s
ORDER BY position DESC LIMIT 1
"""
_SEGMENTS = """
SELECT time_ms, position FROM recording_chunk WHERE pool = %s AND starts_segment
ORDER BY time_ms, position
"""
_PAGE = """
SELECT position, time_ms, data FROM recording_chunk
WHERE pool = %s AND position >= %s::bigint AND position < %s::bigint ORDER BY position
"""
_OLD = "FROM recording_chunk WHERE pool = %s AND position < %s::bigint ORDER BY position"
_DELETE = (
    f"DELETE FROM recording_chunk WHERE ctid = ANY(ARRAY(SELECT ctid {_OLD} LIMIT {_DELETE_ROWS}))"
)


class Archive:
    def __init__(self, database: Database, pool: str) -> None:
        self._database = database
        self._pool = pool

    def append(self, writes: Writes, position: int, chunks: Iterable[Chunk]) -> int:
        """Returns the position of the next chunk."""
        for data, time_ms, starts_segment in chunks:
            writes.add(_APPEND, self._pool, position, time_ms, starts_segment, data)
            position += len(data)
        return position

    async def end(self) -> tuple[int, int]:
        """The position of the next chunk, and the time of the last."""
        rows = await self._database.rows(_END, self._pool)
        return (rows[0][0], rows[0][1]) if rows else (0, 0)

    async def segment_before(self, time_ms: int) -> int | None:
        """Where to read from to see all since that time, or all that is kept. None if empty."""
        return _segment_before(await self._database.rows(_SEGMENTS, self._pool), time_ms)

    async def read(self, position: int, until_ms: int | None = None) -> AsyncIterator[bytes]:
        """Whole chunks, through the first that is past `until_ms`, or to the present end."""
        end, _ = await self.end()
        while position < end:
            last = min(end, position + _PAGE_BYTES)
            rows = await self._database.rows(_PAGE, self._pool, position, last)
            if not rows or rows[0][0] != position:
                raise RefusedError(
                    grpc.StatusCode.ABORTED, "old parts were deleted while being read; try again"
                )
            position = rows[-1][0] + len(rows[-1][2])
            yield b"".join(row[2] for row in rows)
            if until_ms is not None and rows[-1][1] > until_ms:
                return

    async def deletion(self, before_ms: int, max_bytes: int) -> Writes | None:
        """Deletes some of what is too old or too much. The newest segment always stays."""
        segments = await self._database.rows(_SEGMENTS, self._pool)
        end, _ = await self.end()
        if not segments:
            return None
        fitting = next((at for _, at in segments if end - at <= max_bytes), segments[-1][1])
        keep_from = max(fitting, _segment_before(segments, before_ms) or 0)
        if not await self._database.rows(f"SELECT {_OLD} LIMIT 1", self._pool, keep_from):
            return None
        writes = Writes()
        writes.add(_DELETE, self._pool, keep_from)
        return writes


def _segment_before(segments: list[tuple[int, ...]], time_ms: int) -> int | None:
    earlier = [position for start_ms, position in segments if start_ms < time_ms]
    return earlier[-1] if earlier else segments[0][1] if segments else None
