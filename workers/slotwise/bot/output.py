"""A command's output, from when it is written until the service has stored it."""

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.common.files import MAX_OUTPUT_BYTES
from slotwise.v1.task_pb2 import OutputChunk

MAX_PIECE_BYTES = 2**16
"""The most bytes that one `write` may carry."""

# The command's keeper holds a copy of what is only in memory, and should stay small.
_MAX_MEMORY_BYTES = 2 * 2**20
_OFFER_BYTES = 2**20
_MAX_CHUNKS_OFFERED = 1000
_HEADER = struct.Struct("<BI")


@dataclass(slots=True)
class OutputBudget:
    """The memory that all of a bot's unsent output shares."""

    free_bytes: int = 64 * 2**20
    max_output_bytes: int = MAX_OUTPUT_BYTES


class OutputPosition(NamedTuple):
    """How far a queue has got. With its file and its later writes, this rebuilds it."""

    safe_writes: int = 0
    """The number of writes, from the first, that the keeper need no longer keep a copy of."""
    room_bytes: int = MAX_OUTPUT_BYTES
    truncated: bool = False
    file_start: int = 0
    file_end: int = 0
    sequence: int = 0
    offered_bytes: int = 0
    """The bytes that may have reached the service. They must be resent in the same chunks."""


class OutputQueue:
    """A queue of writes. Its older part may be in a file; its newer part is in memory."""

    def __init__(self, budget: OutputBudget, rank: int, on_news: Callable[[], None]) -> None:
        self._budget = budget
        self._rank = rank
        self._on_news = on_news
        self._memory = bytearray()
        self._file: int | None = None
        self.has_file = False
        self._file_start = self._file_end = self._sequence = 0
        self._writes = self._safe_writes = self._memory_writes = 0
        self._offered_bytes = self._offered_chunks = 0
        self._room_bytes = budget.max_output_bytes
        self.truncated = False
        self.scratch_dir = ""
        self.path = ""
        """The path of the queue's file, which is made when it is first needed."""
        self.on_room: Callable[[], None] | None = None
        """Called once, when a writer that was asked to pause may go on."""
        self.on_position: Callable[[OutputPosition], None] | None = None

    @property
    def unsent_bytes(self) -> int:
        return self._file_end - self._file_start + len(self._memory)

    @property
    def offered_all(self) -> bool:
        return self._offered_bytes == self.unsent_bytes

    def restore(self, position: OutputPosition, writes: list[tuple[int, bytes]]) -> None:
        """Goes on where an earlier bot left off. Raises OSError if the file is not whole."""
        if position.file_end > position.file_start:
            self._file = os.open(self.path, os.O_RDWR)
            if os.fstat(self._file).st_size < position.file_end:
                raise OSError(f"{self.path} was cut short")
            self._file_start, self._file_end = position.file_start, position.file_end
        self._room_bytes, self.truncated = position.room_bytes, position.truncated
        self._sequence, self._offered_bytes = position.sequence, position.offered_bytes
        for stream, data in writes:
            self.write(stream, data)

    def announce_scratch_dir(self, path: str) -> None:
        self.scratch_dir = path
        self._on_news()

    def write(self, stream: int, data: bytes) -> bool:
        """Keeps the data. False asks for a pause, because memory and disk are both full."""
        self._writes += 1
        if len(data) > self._room_bytes:
            data, self.truncated = data[: self._room_bytes], True
        if not data:
            return self.spill()
        self._room_bytes -= len(data)
        self._memory += _HEADER.pack(stream, len(data))
        self._memory += data
        self._memory_writes += 1
        self._budget.free_bytes -= _HEADER.size + len(data)
        self._on_news()
        limit_bytes = _MAX_MEMORY_BYTES if self._budget.free_bytes >= 0 else MAX_PIECE_BYTES
        return len(self._memory) < limit_bytes or self.spill()

    def offer(self) -> list[OutputChunk]:
        """Returns the oldest output, as much as suits one call, and the same until `confirm`."""
        size = self._offered_bytes or _OFFER_BYTES
        records = b""
        if self._file is not None:
            in_file = min(size, self._file_end - self._file_start)
            records = os.pread(self._file, in_file, self._file_start)
        records += self._memory[: size - len(records)]
        runs: list[tuple[OutputChunk.Stream.ValueType, list[bytes]]] = []
        for stream, start, end in _whole_writes(records):
            if not runs or runs[-1][0] != stream:
                if len(runs) == _MAX_CHUNKS_OFFERED:
                    break
                runs.append((stream, []))
            runs[-1][1].append(records[start:end])
            self._offered_bytes = end
        self._offered_chunks = len(runs)
        return [
            OutputChunk(stream=stream, data=b"".join(pieces), sequence=number, rank=self._rank)
            for number, (stream, pieces) in enumerate(runs, self._sequence)
        ]

    def confirm(self) -> None:
        """Drops what was offered, now that the service has stored it."""
        from_file = min(self._offered_bytes, self._file_end - self._file_start)
        self._file_start += from_file
        from_memory = self._offered_bytes - from_file
        self._forget(from_memory, sum(1 for _ in _whole_writes(self._memory[:from_memory])))
        self._sequence += self._offered_chunks
        self._offered_bytes = self._offered_chunks = 0
        self.tell_position()
        self._offer_room()

    def spill(self) -> bool:
        """Moves all that is in memory to the file. False if the disk did not take it."""
        if self._memory:
            try:
                if self._file is None:
                    self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
                    self.has_file = True
                written = os.pwrite(self._file, self._memory, self._file_end)
            except OSError:
                return False
            if written < len(self._memory):
                return False
            self._file_end += written
        self._forget(len(self._memory), self._memory_writes)
        self.tell_position()
        return True

    def tell_position(self) -> None:
        if self.on_position:
            in_memory = len(self._memory) - _HEADER.size * self._memory_writes
            self.on_position(
                OutputPosition(
                    self._safe_writes,
                    self._room_bytes + in_memory,
                    self.truncated,
                    self._file_start,
                    self._file_end,
                    self._sequence,
                    self._offered_bytes,
                )
            )

    def close(self) -> None:
        """Drops what is kept, and all that is written from now on. The file is not removed."""
        self._room_bytes = self._offered_bytes = self._file_start = self._file_end = 0
        self._forget(len(self._memory), self._memory_writes)
        if self._file is not None:
            os.close(self._file)
            self._file = None
        self._offer_room()

    def _forget(self, size_bytes: int, writes: int) -> None:
        del self._memory[:size_bytes]
        self._budget.free_bytes += size_bytes
        self._memory_writes -= writes
        self._safe_writes = self._safe_writes + writes if self._memory else self._writes

    def _offer_room(self) -> None:
        if self.on_room and len(self._memory) < MAX_PIECE_BYTES:
            resume, self.on_room = self.on_room, None
            resume()


def _whole_writes(
    records: bytes | bytearray,
) -> Iterator[tuple[OutputChunk.Stream.ValueType, int, int]]:
    """Yields each complete write's stream, and where its data starts and ends."""
    end = 0
    while (start := end + _HEADER.size) <= len(records):
        stream, size = _HEADER.unpack_from(records, end)
        if (end := start + size) > len(records):
            return
        yield stream, start, end
