"""Deleting what is older than the retention period, a little at a time.

A task vanishes in one commit, which lists it in `purge`. The rows that it leaves, of which an array
has millions, are then cleared in small batches.
"""

import contextlib
from functools import partial

import psycopg

from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.pushqueue.store.dead_letters import delete_old_letters
from slotwise.server.chores import Chore, Progress
from slotwise.tasks.store import retention as sql
from slotwise.tasks.store.retention import PAGE_SIZE, PURGE_ROWS
from slotwise.tasks.store.tasks import TaskStore

_FILE_BYTES_PER_STEP = 64 * 2**20
_HASH_PREFIX_LENGTH = 15

_STEP_REST_SECONDS = 0.02
_PASS_REST_SECONDS = 600.0
_FILE_PASS_REST_SECONDS = 3600.0


def chores(store: TaskStore, seconds: float) -> list[Chore]:
    database = store.database
    return [
        Chore("delete tasks", partial(delete_tasks, database, seconds), _PASS_REST_SECONDS),
        Chore("delete letters", partial(delete_letters, database, seconds), _PASS_REST_SECONDS),
        Chore("delete files", partial(delete_files, store), _FILE_PASS_REST_SECONDS),
    ]


async def delete_tasks(database: Database, retention_seconds: float, after_id: int) -> Progress:
    if await _purge(database):
        return Progress(after_id, _STEP_REST_SECONDS)
    (last_id,) = await database.fetch(
        sql.DELETE_TASKS, seconds=float(retention_seconds), after=after_id
    )
    return Progress(last_id, _STEP_REST_SECONDS) if last_id else Progress(0, _PASS_REST_SECONDS)


async def _purge(database: Database) -> bool:
    """Clears some rows of deleted tasks. Returns False if there are none."""
    if not (found := await database.fetch(sql.TO_PURGE)):
        return False
    ids = integers(found)
    for query in sql.PURGE.values():
        if await database.fetch(query, ids=ids) == [PURGE_ROWS]:
            return True
    await database.execute(sql.END_PURGE, ids=ids)
    return True


async def delete_letters(database: Database, retention_seconds: float, _position: int) -> Progress:
    deleted = await delete_old_letters(database, retention_seconds, PAGE_SIZE)
    return Progress(0, _STEP_REST_SECONDS if deleted == PAGE_SIZE else _PASS_REST_SECONDS)


async def delete_files(store: TaskStore, hash_prefix: int) -> Progress:
    """Deletes the files that no task names and nobody has uploaded for a day."""
    page = await store.database.fetch(sql.FILES, start=f"{hash_prefix:0{_HASH_PREFIX_LENGTH}x}")
    chosen, chosen_bytes, last = [], 0, ""
    for file in page:
        last = file.sha256
        if file.is_unused:
            chosen.append(last)
            chosen_bytes += file.size_bytes
            if chosen_bytes >= _FILE_BYTES_PER_STEP:
                break
    if chosen:
        # A task may name one of them at this very moment, and then they wait for the next pass.
        with contextlib.suppress(psycopg.errors.ForeignKeyViolation):
            await store.database.execute(sql.DELETE_FILES, hashes=chosen)
    following = int(last[:_HASH_PREFIX_LENGTH], 16) + 1 if page else 0
    if 0 < following < 16**_HASH_PREFIX_LENGTH:
        return Progress(following, _STEP_REST_SECONDS)
    await forget_leftovers(store)
    return Progress(0, _FILE_PASS_REST_SECONDS)


async def forget_leftovers(store: TaskStore) -> None:
    """Deletes the bytes that nothing names, and the totals of tasks that have ended."""
    await store.blobs.sweep()
    await store.database.execute(sql.DELETE_ENDED_TOTALS)
