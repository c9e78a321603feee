"""A command's output, from when it is written until the service has stored it."""

import os
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from slotwise.common.files import MAX_OUTPUT_BYTES
from slotwise.v1.task_pb2 import OutputChunk

MAX_PIECE_BYTES = 2**16
"""The most that one `write` may carry."""

_TAKE_BYTES = 2**20
_MAX_CHUNKS_TAKEN = 1000
_HEADER = struct.Struct("<BI")


@dataclass(slots=True)
class Spool:
    """The memory that all of a bot's unsent output shares, and where the rest goes."""

    folder: Path | None = None
    free_bytes: int = 64 * 2**20
    max_output_bytes: int = MAX_OUTPUT_BYTES


class Output:
    """A queue of writes. Its older part may be in a file; its newer part is in memory."""

    __slots__ = (
        "_file",
        "_file_end",
        "_file_start",
        "_memory",
        "_on_news",
        "_rank",
        "_room_bytes",
        "_sequence",
        "_spool",
        "on_room",
        "scratch_dir",
        "truncated",
    )

    def __init__(self, spool: Spool, rank: int, on_news: Callable[[], None]) -> None:
        self._spool = spool
        self._rank = rank
        self._on_news = on_news
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._file_start = self._file_end = self._sequence = 0
        self._room_bytes = spool.max_output_bytes
        self.truncated = False
        self.scratch_dir = ""
        self.on_room: Callable[[], None] | None = None
        """Called once, when a writer that was asked to pause may go on."""

    @property
    def unsent_bytes(self) -> int:
        return self._file_end - self._file_start + len(self._memory)

    def announce_scratch_dir(self, path: str) -> None:
        self.scratch_dir = path
        self._on_news()

    def write(self, stream: int, data: bytes) -> bool:
        """Keeps the data. False asks for a pause, because memory and disk are both full."""
        if len(data) > self._room_bytes:
            data, self.truncated = data[: self._room_bytes], True
        if not data:
            return True
        self._room_bytes -= len(data)
        self._memory += _HEADER.pack(stream, len(data))
        self._memory += data
        self._spool.free_bytes -= _HEADER.size + len(data)
        self._on_news()
        return self._spool.free_bytes >= 0 or len(self._memory) < MAX_PIECE_BYTES or self._spill()

    def take(self) -> list[OutputChunk]:
        """Removes and numbers the oldest output, as much as suits one call."""
        if self._file:
            records = os.pread(self._file.fileno(), self._file_bytes_to_take(), self._file_start)
            chunks, used_bytes = self._chunks(records)
            self._file_start += used_bytes
            if self._file_start == self._file_end:
                self._close_file()
        else:
            chunks, used_bytes = self._chunks(bytes(self._memory[:_TAKE_BYTES]))
            self._forget(used_bytes)
        if not self._file:
            self._offer_room()
        return chunks

    def discard(self) -> None:
        """Drops what is kept, and all that is written from now on."""
        self._room_bytes = 0
        self._forget(len(self._memory))
        self._close_file()
        self._offer_room()

    def _file_bytes_to_take(self) -> int:
        return min(_TAKE_BYTES, self._file_end - self._file_start)

    def _chunks(self, records: bytes) -> tuple[list[OutputChunk], int]:
        """One chunk for each run of whole writes to one stream, and the bytes that they took."""
        runs: list[tuple[OutputChunk.Stream.ValueType, list[bytes]]] = []
        position = 0
        while position + _HEADER.size <= len(records) and len(runs) < _MAX_CHUNKS_TAKEN:
            stream, size = _HEADER.unpack_from(records, position)
            start = position + _HEADER.size
            if start + size > len(records):
                break
            position = start + size
            if not runs or runs[-1][0] != stream:
                runs.append((stream, []))
            runs[-1][1].append(records[start:position])
        chunks = [
            OutputChunk(stream=stream, data=b"".join(pieces), sequence=number, rank=self._rank)
            for number, (stream, pieces) in enumerate(runs, self._sequence)
        ]
        self._sequence += len(chunks)
        return chunks, position

    def _spill(self) -> bool:
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile(dir=self._spool.folder)  # noqa: SIM115
            written = os.pwrite(self._file.fileno(), self._memory, self._file_end)
        except OSError:
            written = 0
        if written < len(self._memory):
            if not self._file_end:
                self._close_file()
            return False
        self._file_end += written
        self._forget(written)
        return True

    def _forget(self, size_bytes: int) -> None:
        del self._memory[:size_bytes]
        self._spool.free_bytes += size_bytes

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
            self._file, self._file_start, self._file_end = None, 0, 0

    def _offer_room(self) -> None:
        if self.on_room and len(self._memory) < MAX_PIECE_BYTES:
            resume, self.on_room = self.on_room, None
            resume()
