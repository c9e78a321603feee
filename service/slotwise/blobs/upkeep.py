"""Keeping the object store in step with the rows that name its objects."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

from slotwise.blobs import postgres as sql
from slotwise.blobs.content import BlobStore
from slotwise.blobs.objects import in_parallel
from slotwise.common.ids import format_task_id
from slotwise.db.statements import Query, Statement
from slotwise.server.errors import RefusedError

Key = TypeVar("Key", sql.OutputKey, sql.ChunkKey)

ORPHAN_AGE = timedelta(days=1)
"""A younger object may yet get its row."""

_BEFORE_ALL_NAMES = "00000000-0000-0000-0000-000000000000"
_MAX_VIOLATIONS = 20


async def drop_abandoned_uploads(blobs: BlobStore) -> None:
    while await blobs.database.execute(sql.DROP_ONE_ABANDONED):
        pass


async def delete_dropped(blobs: BlobStore) -> bool:
    """Deletes some of the objects whose rows have gone. Returns False if there are none."""
    if names := await blobs.database.fetch(sql.DROPPED):
        await blobs.require_objects().delete(names)
        await blobs.database.execute(sql.FORGET_DROPPED, names=names)
    return bool(names)


async def sweep_orphans(blobs: BlobStore, after: str) -> str | None:
    """Deletes the old objects of one page that never got a row. Returns the page's last name."""
    objects = blobs.require_objects()
    if not (page := await objects.list_after(after)):
        return None
    old = [one.name for one in page if one.written_at < datetime.now(UTC) - ORPHAN_AGE]
    used = {use.object for use in await blobs.database.fetch(sql.OBJECT_USES, names=old)}
    if orphans := [name for name in old if name not in used]:
        await objects.delete(orphans)
    return page[-1].name


async def check(blobs: BlobStore) -> dict[str, list[str]]:
    """The first violations of the invariant about objects, by its name.

    It marks each damaged file as lost, so that the next upload of that content replaces it.
    """
    violations = []
    try:
        async for use in _missing(blobs):
            if use.sha256:
                await blobs.database.execute(sql.MARK_LOST, name=use.object)
            whose = f"the output of task {format_task_id(use.key)}" if use.key else None
            whose = whose or (f"the file {use.sha256}" if use.sha256 else "an upload")
            violations.append(f"{whose}: the object {use.object} is missing")
            if len(violations) == _MAX_VIOLATIONS:
                break
    except RefusedError as refusal:
        violations.append(f"it can't be checked: {refusal}")
    return {"every object that a row names is in the object store": violations}


async def _missing(blobs: BlobStore) -> AsyncIterator[sql.ObjectUse]:
    """Walks the rows and the store's listing side by side, as both are in the order of names."""
    after = _BEFORE_ALL_NAMES
    while names := await blobs.database.fetch(sql.NAMED_OBJECTS, after=after):
        objects, unlisted = blobs.require_objects(), set(names)
        while after < names[-1] and (page := await objects.list_after(after)):
            unlisted -= {one.name for one in page}
            after = page[-1].name
        after = names[-1]
        for name in sorted(unlisted):
            # Its row may have been deleted meanwhile.
            if not await objects.has(name):
                for use in await blobs.database.fetch(sql.OBJECT_USES, names=[name]):
                    yield use


async def move_to_objects(blobs: BlobStore) -> AsyncIterator[int]:
    """Moves files and large output out of their rows, and yields the bytes of each step."""
    blobs.require_objects()
    for steps in (
        _move_all(blobs, sql.ChunkKey(0, 0), sql.CHUNKS_TO_MOVE, sql.CHUNK_DATA, sql.MOVE_CHUNK),
        _move_all(
            blobs, sql.OutputKey(0, 0, 0, 0), sql.OUTPUT_TO_MOVE, sql.OUTPUT_DATA, sql.MOVE_OUTPUT
        ),
    ):
        async for size_bytes in steps:
            yield size_bytes


async def _move_all(
    blobs: BlobStore, after: Key, find: Query[Key], read: Query[bytes], move: Statement
) -> AsyncIterator[int]:
    while keys := await blobs.database.fetch(find, **after._asdict()):
        rows = [key._asdict() for key in keys]
        yield sum(await in_parallel(partial(_move_one, blobs, read, move), rows))
        after = keys[-1]


async def _move_one(
    blobs: BlobStore, read: Query[bytes], move: Statement, key: dict[str, int]
) -> int:
    objects = blobs.require_objects()
    for data in await blobs.database.fetch(read, **key):
        if not data:
            break
        name = await objects.put(data)
        if await blobs.database.execute(move, object=name, **key):
            return len(data)
        await objects.delete([name])
    return 0
