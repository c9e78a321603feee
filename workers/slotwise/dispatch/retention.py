"""Deleting old tasks, and the files and objects that nothing names, a little at a time."""

from functools import partial

from slotwise.blobs import upkeep
from slotwise.blobs.content import BlobStore
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.pushqueue.store.dead_letters import delete_old_letters
from slotwise.server.chores import Chore, Progress
from slotwise.server.errors import RefusedError
from slotwise.tasks import deletion
from slotwise.tasks.store import retention as sql
from slotwise.tasks.store.files import SizedFile
from slotwise.tasks.store.retention import PAGE_SIZE
from slotwise.tasks.store.tasks import TaskStore

_HASH_PREFIX_LENGTH = 15
_NAME_PREFIX_LENGTH = 8

_STEP_REST_SECONDS = 0.02
_PASS_REST_SECONDS = 600.0
_FILE_PASS_REST_SECONDS = 3600.0
_OBJECT_REST_SECONDS = 30.0
_ORPHAN_PASS_REST_SECONDS = 6 * 3600.0


def chores(store: TaskStore, seconds: float) -> list[Chore]:
    database, blobs = store.database, store.blobs
    found = [
        Chore("delete tasks", partial(delete_tasks, database, seconds), _PASS_REST_SECONDS),
        Chore("delete letters", partial(delete_letters, database, seconds), _PASS_REST_SECONDS),
        Chore("delete files", partial(delete_files, store), _FILE_PASS_REST_SECONDS),
    ]
    if blobs.objects:
        found += [
            Chore("delete objects", partial(delete_objects, blobs), _OBJECT_REST_SECONDS),
            Chore("sweep objects", partial(sweep_objects, blobs), _ORPHAN_PASS_REST_SECONDS),
        ]
    return found


async def delete_tasks(database: Database, retention_seconds: float, after_id: int) -> Progress:
    seconds = float(retention_seconds)
    if deleted := await database.fetch(sql.TO_PURGE):
        await deletion.purge(database, deleted)
        return Progress(after_id, _STEP_REST_SECONDS)
    if await deletion.release_listed_files(database):
        return Progress(after_id, _STEP_REST_SECONDS)
    async with database.transaction() as connection:
        found = await connection.fetch(sql.LOCK_OLD_TASKS, seconds=seconds, after=after_id)
        last_id, locked = found[0]
        if locked:
            await connection.execute(sql.DELETE_TASKS, ids=integers(locked))
    return Progress(last_id, _STEP_REST_SECONDS) if last_id else Progress(0, _PASS_REST_SECONDS)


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
            chosen.append(SizedFile(last, file.size_bytes))
            chosen_bytes += file.size_bytes
            if chosen_bytes >= deletion.FILE_BYTES_PER_STEP:
                break
    await deletion.delete_if_unused(store.database, chosen)
    following = int(last[:_HASH_PREFIX_LENGTH], 16) + 1 if page else 0
    if 0 < following < 16**_HASH_PREFIX_LENGTH:
        return Progress(following, _STEP_REST_SECONDS)
    await forget_leftovers(store)
    return Progress(0, _FILE_PASS_REST_SECONDS)


async def forget_leftovers(store: TaskStore) -> None:
    """Deletes the uploads of servers that died, and the totals of tasks that have ended."""
    await upkeep.drop_abandoned_uploads(store.blobs)
    await store.database.execute(sql.DELETE_ENDED_TOTALS)


async def delete_objects(blobs: BlobStore, _position: int) -> Progress:
    try:
        has_more = await upkeep.delete_dropped(blobs)
    except RefusedError:
        has_more = False
    return Progress(0, _STEP_REST_SECONDS if has_more else _OBJECT_REST_SECONDS)


async def sweep_objects(blobs: BlobStore, name_prefix: int) -> Progress:
    """Deletes orphans: objects that were stored by a call that then failed."""
    try:
        last = await upkeep.sweep_orphans(blobs, f"{name_prefix:0{_NAME_PREFIX_LENGTH}x}")
    except RefusedError:
        return Progress(name_prefix, _OBJECT_REST_SECONDS)
    following = int(last[:_NAME_PREFIX_LENGTH], 16) + 1 if last else 0
    if 0 < following < 16**_NAME_PREFIX_LENGTH:
        return Progress(following, _STEP_REST_SECONDS)
    return Progress(0, _ORPHAN_PASS_REST_SECONDS)
