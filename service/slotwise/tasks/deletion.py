"""Deleting tasks, for their owners and for retention.

A task vanishes in one commit, which lists it in `purge`. The rows that it leaves, of which an array
has millions, are then cleared in small batches, by whichever process comes to them.
"""

from collections.abc import Sequence
from contextlib import suppress

import psycopg

from slotwise.blobs.upkeep import delete_dropped
from slotwise.common.ids import array_index, format_task_id, task_number
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.server.errors import RefusedError, failed_precondition
from slotwise.tasks.queries.views import View
from slotwise.tasks.store import retention as sql
from slotwise.tasks.store.files import SizedFile
from slotwise.tasks.store.tasks import TaskStore

FILE_BYTES_PER_STEP = 64 * 2**20


async def delete_task(store: TaskStore, view: View) -> None:
    """Erases an ended task. If this is cut short, or the object store is down, a worker goes on."""
    database, number = store.database, task_number(view.key)
    if array_index(view.key) is not None:
        element = format_task_id(view.key)
        raise failed_precondition(
            f"{element} shares its array's inputs and variables; delete {number}"
        )
    if view.live:
        raise failed_precondition(f"task {number} has not ended; cancel it or wait")
    for dependant in await database.fetch(sql.DELETE_TASK, id=number):
        waiter = f"task {format_task_id(dependant)}"
        raise failed_precondition(f"{waiter} depends on task {number}; cancel it or wait")
    while await purge(database, [number]) or await release_listed_files(database):
        pass
    with suppress(RefusedError):
        while await delete_dropped(store.blobs):
            pass


async def purge(database: Database, numbers: Sequence[int]) -> bool:
    """Clears some rows of these deleted tasks. Returns False once the last have gone."""
    ids = integers(numbers)
    for query in sql.PURGE.values():
        if await database.fetch(query, ids=ids) == [sql.PURGE_ROWS]:
            return True
    if released := await database.fetch(sql.RELEASE_TASK_FILES, ids=ids):
        await delete_if_unused(database, released)
        return True
    await database.execute(sql.END_PURGE, ids=ids)
    return False


async def release_listed_files(database: Database) -> bool:
    """Lets go of some files of deleted lists. Returns False if there are no such lists."""
    if not (lists := await database.fetch(sql.DELETED_LIST)):
        return False
    if released := await database.fetch(sql.RELEASE_LISTED_FILES, id=lists[0]):
        await delete_if_unused(database, released)
    else:
        await database.execute(sql.END_LIST, id=lists[0])
    return True


async def delete_if_unused(database: Database, files: Sequence[SizedFile]) -> None:
    """Deletes those that nothing names and that nobody is about to, a bounded size at a time."""
    batch, batch_bytes = [], 0
    for position, file in enumerate(files, 1):
        batch.append(file.sha256)
        batch_bytes += file.size_bytes
        if batch_bytes >= FILE_BYTES_PER_STEP or position == len(files):
            # A task may name one of them at this very moment, and then they wait for retention.
            with suppress(psycopg.errors.ForeignKeyViolation, psycopg.errors.DeadlockDetected):
                await database.execute(sql.DELETE_FILES, hashes=batch)
            batch, batch_bytes = [], 0
