"""Opens a recording: checks every frame at once, and decodes them when they are asked for."""

import bisect
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from google.protobuf.message import DecodeError

from slotwise.common.errors import InputError, quoted
from slotwise.recording.decode import Batch, Checkpoint, SegmentDecoder
from slotwise.recording.frames import (
    FORMAT,
    MAGIC,
    DamagedError,
    Frame,
    FrameKind,
    end_mark,
    header,
    unpack,
)
from slotwise.v1 import recording_pb2

MAX_RECORDING_BYTES = 4 * 2**30

_Messages = recording_pb2.Recording
_UNREADABLE = (DecodeError, zlib.error, ValueError, IndexError, RecursionError)
_MAX_TIME_MS = 2**47
_BLOCK_BYTES = 2**24


class Segment(NamedTuple):
    offset: int
    time_ms: int
    cycles_before: int


class Recording:
    def __init__(self, data: bytes) -> None:
        """Raises `InputError` for what is not a recording, is damaged, or is of a newer format."""
        if not data.startswith(MAGIC):
            raise InputError(
                "this is not a recording; `slotwise record` or `sim --record` makes one"
            )
        self._data = data
        self.segments: list[Segment] = []
        self.cycle_times_ms = array("q")
        self.cut_off = True
        """Whether the end mark is missing. If so, it is read up to its last whole cycle."""
        self._end = 0
        frames = unpack(data, len(MAGIC))
        first = next(frames, None)
        if first:
            self.header = _read_header(first)
            self._index(frames)
        if not self.segments:
            raise InputError(
                "the recording is cut off before the end of its first snapshot"
                if self.cut_off
                else "the recording is empty"
            )

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            blocks = [file.read(len(MAGIC))]
            while blocks[0] == MAGIC and (block := file.read(_BLOCK_BYTES)):
                blocks.append(block)
                if max(len(blocks) * _BLOCK_BYTES, path.stat().st_size) > MAX_RECORDING_BYTES:
                    raise InputError("it is over the limit of 4 GiB; export less, with --since")
        return cls(b"".join(blocks))

    @classmethod
    def from_chunks(cls, stored: bytes) -> Self:
        """From stored chunks joined together, of which the first starts a segment."""
        return cls(b"".join((header("stored"), stored, end_mark())))

    def segment_before(self, cycle: int) -> int:
        """The last segment that starts before this cycle, counting cycles from 1."""
        position = bisect.bisect_left(self.segments, cycle, key=lambda one: one.cycles_before)
        return max(0, position - 1)

    def cycles_until(self, time_ms: int) -> int:
        return bisect.bisect_right(self.cycle_times_ms, time_ms)

    def entries(self, segment: int = 0) -> Iterator[Checkpoint | Batch]:
        """Everything from the start of that segment on."""
        decoder = SegmentDecoder()
        number = None
        for frame in unpack(self._data, self.segments[segment].offset):
            if frame.offset >= self._end:
                return
            if frame.kind == FrameKind.SNAPSHOT:
                decoder = SegmentDecoder()
            entry, number = _decode(decoder, frame, number)
            yield entry

    def _index(self, frames: Iterator[Frame]) -> None:
        for frame in frames:
            if frame.kind == FrameKind.END and frame.end == len(self._data):
                self.cut_off, self._end = False, frame.offset
                return
            if not 0 <= frame.time_ms < _MAX_TIME_MS:
                raise DamagedError(frame.offset, "a time is out of range")
            if frame.kind == FrameKind.SNAPSHOT:
                self.segments.append(Segment(frame.offset, frame.time_ms, len(self.cycle_times_ms)))
            elif frame.kind not in (FrameKind.EVENTS, FrameKind.CYCLE) or not self.segments:
                raise DamagedError(frame.offset, "a frame is out of place")
            elif frame.kind == FrameKind.CYCLE:
                self.cycle_times_ms.append(frame.time_ms)
            if frame.kind == FrameKind.CYCLE or not self._end:
                self._end = frame.end
        self.segments = [segment for segment in self.segments if segment.offset < self._end]


def _read_header(frame: Frame) -> recording_pb2.Recording.Header:
    try:
        body = frame.body() if frame.kind == FrameKind.HEADER else b""
        message = _Messages.Header.FromString(body)
    except _UNREADABLE:
        raise DamagedError(frame.offset, "its header can't be read") from None
    if message.format > FORMAT:
        raise InputError(
            f"the recording is of format {message.format}, from the newer Slotwise "
            f"{quoted(message.version)}; this one reads up to format {FORMAT}, so upgrade it"
        )
    if not message.format:
        raise DamagedError(frame.offset, "it has no header")
    return message


def _decode(
    decoder: SegmentDecoder, frame: Frame, previous: int | None
) -> tuple[Checkpoint | Batch, int]:
    """The frame's content and its number, which must follow `previous`."""
    try:
        if frame.kind == FrameKind.SNAPSHOT:
            snapshot = _Messages.Snapshot.FromString(frame.body())
            if previous is None or snapshot.number in (0, previous + 1):
                return decoder.checkpoint(frame.time_ms, snapshot), snapshot.number
        else:
            batch = _Messages.Batch.FromString(frame.body())
            if batch.number - 1 == previous:
                has_cycle = frame.kind == FrameKind.CYCLE
                return decoder.batch(frame.time_ms, batch, has_cycle=has_cycle), batch.number
    except _UNREADABLE as error:
        raise DamagedError(frame.offset, f"a frame can't be read ({quoted(error)})") from None
    raise DamagedError(frame.offset, "a frame before this one is missing or out of order")
