"""Checking that a user holds the inputs that they name, directly or in a list.

A list is checked once. Every task that names it then costs the same as one with a single input.
"""

from collections.abc import Sequence

import psycopg
from google.protobuf.message import DecodeError

from slotwise.common.errors import InputError, quoted
from slotwise.common.inputs import MAX_LIST_BYTES, check_entries
from slotwise.server.errors import invalid, not_found, reading
from slotwise.server.turns import aside, in_slices
from slotwise.tasks.files.downloads import read_file
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import File, FileList

_PAGE_SIZE = 2000


async def check_inputs(store: TaskStore, inputs: Sequence[File], user: str) -> None:
    """Refuses a task's inputs unless the user has uploaded them all."""
    await _check_uploaded(store, inputs, user, "task.inputs")
    if (first := inputs[0]).kind == File.LIST:
        found = await store.database.fetch(files.LIST_ENTRIES, sha256=first.sha256, user=user)
        if found != [first.entries]:
            raise not_found("task.inputs", f"no such list of {first.entries:,} has been added")


async def add_list(store: TaskStore, sha256: str, user: str) -> None:
    """Lets the user's tasks name an uploaded `FileList`, and keeps it for another day."""
    database, owned = store.database, {"hashes": [sha256], "user": user}
    await database.execute(files.TOUCH_OWNED, **owned)
    if await database.fetch(files.LIST_ENTRIES, sha256=sha256, user=user):
        return
    if not (found := await database.fetch(files.OWNED, **owned)):
        raise not_found("sha256", "the list has not been uploaded")
    if (size_bytes := found[0].size_bytes) > MAX_LIST_BYTES:
        raise invalid("sha256", f"a list may have up to {MAX_LIST_BYTES >> 20} MiB")
    data = b"".join([piece async for piece in read_file(store, sha256, size_bytes, user)])
    with reading("sha256"):
        entries = await aside(user, _read_list, data)
    hashes = " ".join(sorted(await _check_uploaded(store, entries, user, "sha256")))
    try:
        await database.execute(
            files.ADD_LIST, sha256=sha256, user=user, entries=len(entries), hashes=hashes
        )
    except psycopg.errors.ForeignKeyViolation:
        raise not_found("sha256", "a file in the list was deleted just now") from None


def _read_list(data: bytes) -> Sequence[File]:
    try:
        entries = FileList.FromString(data).files
    except DecodeError:
        raise InputError("the file is not a FileList") from None
    check_entries(entries)
    return entries


async def _check_uploaded(
    store: TaskStore, entries: Sequence[File], user: str, field: str
) -> set[str]:
    """Returns the hashes of the entries that have content."""
    most_bytes = store.blobs.limits.task_bytes
    if sum([entry.size_bytes async for entry in in_slices(entries)]) > most_bytes:
        raise invalid(field, f"together they are over the limit of {most_bytes >> 30} GiB")
    hashes: set[str] = set()
    for start in range(0, len(entries), _PAGE_SIZE):
        page = [entry for entry in entries[start : start + _PAGE_SIZE] if entry.sha256]
        wanted = [entry.sha256 for entry in page]
        uploaded = set(await store.database.fetch(files.OWNED, hashes=wanted, user=user))
        for entry in page:
            if (entry.sha256, entry.size_bytes) not in uploaded:
                name = quoted(entry.path) if entry.path else "the list"
                raise not_found(field, f"{name} has not been uploaded")
        hashes.update(wanted)
    return hashes
