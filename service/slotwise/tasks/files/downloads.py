"""Files on their way out. `access` has checked that the caller may read the task's files."""

from collections.abc import AsyncIterator, Sequence

from slotwise.common.files import CHUNK_BYTES
from slotwise.common.ids import format_task_id, task_number
from slotwise.server.errors import RefusedError, not_found
from slotwise.server.turns import turn
from slotwise.tasks.files.uploads import check_batch_sizes
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore


async def sizes_in_task(
    store: TaskStore, key: int, hashes: Sequence[str], list_sha256: str
) -> dict[str, int]:
    """The size of each file. Each must be the task's own, or in that list of the task's."""
    found = await store.database.fetch(
        files.OF_TASK, hashes=list(hashes), task_id=task_number(key), list=list_sha256
    )
    sizes = dict(found)
    if len(sizes) < len(set(hashes)):
        raise not_found("sha256", f"task {format_task_id(key)} has no such file")
    return sizes


async def read_file(
    store: TaskStore, sha256: str, size_bytes: int, user: str
) -> AsyncIterator[bytes]:
    """Gives the file's pieces. Those of a large file are read in the user's turns."""
    pieces, bytes_left = store.blobs.read_file(sha256), size_bytes
    while bytes_left > 0:
        async with turn(user, heavy=size_bytes > CHUNK_BYTES):
            data = await anext(pieces, None)
        if data is None:
            raise _deleted()
        bytes_left -= len(data)
        yield data


async def read_small_files(store: TaskStore, sizes: dict[str, int]) -> dict[str, bytes]:
    check_batch_sizes("sha256s", list(sizes.values()))
    found = await store.blobs.read_small_files(sizes)
    if any(size_bytes and sha256 not in found for sha256, size_bytes in sizes.items()):
        raise _deleted()
    return {sha256: found.get(sha256, b"") for sha256 in sizes}


def _deleted() -> RefusedError:
    return not_found("sha256", "the file has been deleted, along with its task")
