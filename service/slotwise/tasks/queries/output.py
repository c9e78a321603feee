"""Reading what an attempt wrote."""

from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.blobs.content import BlobStore
from slotwise.common.errors import InputError
from slotwise.v1.task_pb2 import OutputChunk

MAX_CHUNK_BYTES = 2**20
SEQUENCES = range(2**40)
_MAX_CURSOR_LENGTH = 2**20


@dataclass(slots=True)
class Cursor:
    attempt: int
    sequences: list[int] = field(default_factory=list)
    """For each rank, the sequence number of its next chunk."""

    def __str__(self) -> str:
        return ".".join(map(str, (self.attempt, *self.sequences)))

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        parts = text.split(".")
        if len(text) > _MAX_CURSOR_LENGTH or not all(
            part.isascii() and part.isdigit() and len(part) < 14 for part in parts
        ):
            raise InputError("it is not one that this call gave out")
        return cls(max(1, int(parts[0])), [int(part) for part in parts[1:]])


class Writer(NamedTuple):
    """The attempt that wrote some output."""

    key: int
    attempt: int
    ranks: int


async def read_output(blobs: BlobStore, writer: Writer, cursor: Cursor) -> list[OutputChunk]:
    """Reads the next page of output, and moves the cursor past it."""
    cursor.sequences = (cursor.sequences + [0] * writer.ranks)[: writer.ranks]
    chunks = await blobs.read_output(writer.key, writer.attempt, cursor.sequences)
    for chunk in chunks:
        cursor.sequences[chunk.rank] = chunk.sequence + 1
    return chunks
