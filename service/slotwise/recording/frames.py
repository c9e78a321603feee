"""The checksummed frames that a recording is made of. `recording.proto` gives their layout."""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from slotwise.common.errors import InputError
from slotwise.common.version import VERSION
from slotwise.v1.recording_pb2 import Recording

FORMAT = 2
MAGIC = b"SLOTWISE"
MAX_FRAME_BYTES = 2**30

_FIELDS = struct.Struct("<BqII")
_CHECKSUM = struct.Struct("<I")
_PREFIX_BYTES = _FIELDS.size + _CHECKSUM.size
_COMPRESSED = 128
_COMPRESS_FROM_BYTES = 1024


class FrameKind(IntEnum):
    HEADER = 1
    SNAPSHOT = 2
    EVENTS = 3
    CYCLE = 4
    END = 5


class DamagedError(InputError):
    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(f"the recording is damaged at byte {offset:,}: {cause}")


class Frame(NamedTuple):
    kind: int
    time_ms: int
    offset: int
    end: int
    stored: memoryview
    compressed: bool

    def body(self) -> bytes:
        if not self.compressed:
            return bytes(self.stored)
        inflater = zlib.decompressobj()
        body = inflater.decompress(self.stored, MAX_FRAME_BYTES)
        if not inflater.eof:
            raise ValueError("incomplete, or over the limit of 1 GiB")
        return body


def pack(kind: int, time_ms: int, body: bytes) -> bytes:
    if len(body) >= _COMPRESS_FROM_BYTES:
        kind, body = kind | _COMPRESSED, zlib.compress(body, level=1)
    fields = _FIELDS.pack(kind, time_ms, len(body), zlib.crc32(body))
    return fields + _CHECKSUM.pack(zlib.crc32(fields)) + body


def unpack(data: bytes, offset: int) -> Iterator[Frame]:
    """The whole frames from `offset` on. The length has its own checksum, so that a damaged one
    is not mistaken for a file that was cut off."""
    view = memoryview(data)
    while (start := offset + _PREFIX_BYTES) <= len(data):
        fields = view[offset : offset + _FIELDS.size]
        if _CHECKSUM.unpack_from(data, offset + _FIELDS.size)[0] != zlib.crc32(fields):
            raise DamagedError(offset, "a checksum does not match")
        kind, time_ms, length, checksum = _FIELDS.unpack(fields)
        if (end := start + length) > len(data):
            return
        if zlib.crc32(view[start:end]) != checksum:
            raise DamagedError(start, "a checksum does not match")
        yield Frame(kind & ~_COMPRESSED, time_ms, offset, end, view[start:end], kind >= _COMPRESSED)
        offset = end


def header(pool: str, *, fixed_sessions: bool = False) -> bytes:
    """What a file starts with. Stored chunks follow, from one that starts a segment."""
    message = Recording.Header(
        format=FORMAT, version=VERSION, pool=pool, fixed_sessions=fixed_sessions
    )
    return MAGIC + pack(FrameKind.HEADER, 0, message.SerializeToString())


def end_mark() -> bytes:
    """What a file ends with. One without it was cut off."""
    return pack(FrameKind.END, 0, b"")
