"""Locking and reading TaskToRun rows."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager

from slotwise.blobs.interface import BlobStore
from slotwise.blobs.postgres import PostgresBlobStore
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, last_key
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.new_ids import IdAllocator
from slotwise.tasks.store.rows import COLUMNS, ToRun
from slotwise.tasks.store.specs import Detail, SpecCache
from slotwise.tasks.transitions.hold import take_array_settings

PAGE_SIZE = 2000
"""How many rows a long job takes in one transaction."""

_NOW = "date_part('epoch', clock_timestamp())"
_READ = f"SELECT {_NOW}, {COLUMNS} FROM task_to_run WHERE key = ANY(%s::bigint[])"
# Every transaction locks in key order, an array before its elements, so none can deadlock.
_LOCK = f"{_READ} ORDER BY key FOR UPDATE"


class TaskStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.blobs: BlobStore = PostgresBlobStore(database)
        self.specs = SpecCache()
        self.new_ids = IdAllocator(database)

    @asynccontextmanager
    async def change(
        self, keys: Collection[int], detail: Detail = Detail.OUTLINE
    ) -> AsyncIterator[Change]:
        """Locks those of the tasks that are unfinished, and commits what the block does to them.

        Elements come with their array's settings, so no transition acts on one that lags behind.
        """
        with_heads = {*keys, *(key & ~INDEX_MASK for key in keys)}
        async with self.database.transaction() as session:
            found = await session.rows(_LOCK, integers(with_heads))
            rows = {row[1]: ToRun.from_row(row[1:]) for row in found}
            now = (found or await session.rows(f"SELECT {_NOW}"))[0][0]
            specs = await self.specs.load(session, (key >> INDEX_BITS for key in rows), detail)
            if detail < Detail.OUTLINE:
                # An element that lags behind may need a new reservation.
                changed = (key >> INDEX_BITS for key, row in rows.items() if row.changes)
                specs |= await self.specs.load(session, changed)
            change = Change(session, now, rows, specs)
            for row in rows.values():
                if row.key & INDEX_MASK:
                    take_array_settings(change, row)
            yield change
            await change.write(self.blobs)

    async def read(self, keys: Iterable[int]) -> dict[int, ToRun]:
        found = await self.database.rows(_READ, integers(keys))
        return {row[1]: ToRun.from_row(row[1:]) for row in found}

    async def elements_after(self, key: int) -> list[int]:
        """The next page of an array's unfinished elements. Its own key comes before them all."""
        rows = await self.database.rows(
            "SELECT key FROM task_to_run WHERE key > %s::bigint AND key <= %s::bigint "
            f"ORDER BY key LIMIT {PAGE_SIZE}",
            key,
            last_key(key),
        )
        return [row[0] for row in rows]
