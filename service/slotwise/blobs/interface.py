"""What a store of bytes must do. Another store is a module beside `postgres.py`.

The rows that name the bytes, `output` and `file`, are always in PostgreSQL. A store has kept the
bytes by the time that their row commits, and `sweep` removes the bytes that no row names.
"""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from slotwise.db.bulk import Writes
from slotwise.db.database import SqlConnection
from slotwise.v1.task_pb2 import OutputChunk

CHUNK_BYTES = 2**20
"""The size of each chunk of a file but the last."""


class NewOutput(NamedTuple):
    """A chunk of output, and its place."""

    key: int
    attempt: int
    rank: int
    sequence: int
    stream: int
    data: bytes


class FileWriter(Protocol):
    """A file's bytes on their way in. No reader sees them before `publish`."""

    async def append(self, data: bytearray) -> None: ...

    async def publish(self, connection: SqlConnection, sha256: str) -> None:
        """Files the bytes under their hash, in the transaction that adds the `file` row."""

    async def close(self) -> None:
        """Drops what was not published. If that fails, `sweep` does it later."""


class BlobStore(Protocol):
    async def put_output(self, chunks: Sequence[NewOutput], writes: Writes) -> None:
        """Adds the chunks' rows to `writes`. A chunk that is already stored is left as it is."""

    async def read_output(
        self, key: int, attempt: int, sequences: Sequence[int]
    ) -> list[OutputChunk]:
        """A page of output, which starts for each rank at its entry in `sequences`."""

    async def find_tail(self, key: int, attempt: int, ranks: int, size_bytes: int) -> list[int]:
        """For each rank, the sequence at which its last `size_bytes` of output start."""

    async def begin_file(self) -> FileWriter: ...

    def read_file(self, sha256: str, size_bytes: int) -> AsyncIterator[bytes]:
        """The file's chunks. They end early if it is deleted meanwhile."""

    async def sweep(self) -> None:
        """Deletes the bytes that no row names, such as the uploads of servers that died."""
