"""Locking and reading the rows of tasks."""

import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import NamedTuple

from slotwise.blobs.content import BlobStore
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, last_key
from slotwise.db.bulk import integers
from slotwise.db.clock import DatabaseClock
from slotwise.db.database import Database, SqlConnection
from slotwise.db.statements import Query
from slotwise.tasks.store import deltas
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.new_ids import IdAllocator
from slotwise.tasks.store.row_cache import CLOCK, STAMP, RowCache, Stamp
from slotwise.tasks.store.rows import LIVE_COLUMNS, ArrayRow, LiveRow, ToRun, live_row, record_with
from slotwise.tasks.store.specs import Detail, SpecCache

PAGE_SIZE = 2000
"""How many rows a long job takes in one transaction."""


class EndedRow(NamedTuple):
    """The stored result of a task, an array or an element."""

    state: str
    queue: str
    priority: int
    ended_at: float
    message: str | None
    array_counts: dict[str, int] | None
    time_limit_ms: int | None


class PendingElement(NamedTuple):
    key: int
    reservation_id: str


class KeyInPool(NamedTuple):
    key: int
    pool: str


_RESULT_COLUMNS = [f"result_{name}" for name in EndedRow._fields]
_result_values = attrgetter(*_RESULT_COLUMNS)

_BY_KEYS = "FROM task_to_run WHERE key = ANY(%(keys)s::bigint[])"
_IN_ARRAY = "FROM task_to_run WHERE key > %(after)s::bigint AND key <= %(last)s::bigint"

_NOW = Query(float, f"SELECT {CLOCK}")
_STAMP = Query(Stamp, f"SELECT {STAMP}")
_READ = Query(record_with(), f"SELECT {LIVE_COLUMNS} {_BY_KEYS}")
# Every transaction locks in key order, an array before its elements, so none can deadlock.
_LOCK = Query(
    record_with("now"), f"SELECT {LIVE_COLUMNS}, {CLOCK} {_BY_KEYS} ORDER BY key FOR UPDATE"
)
# It is one statement, so it has one snapshot and never sees a task between its two tables.
_READ_LIVE_OR_ENDED = Query(
    record_with(*_RESULT_COLUMNS, "asked_key", "whole_counts", "ended_attempts"),
    f"""SELECT live.*, ended.*, asked_key, {deltas.counts_sql("live")} AS whole_counts,
        (SELECT array_agg(detail ORDER BY number) FROM ended_attempt WHERE key = asked_key)
            AS ended_attempts
    FROM unnest(%(keys)s::bigint[]) AS asked_key
    LEFT JOIN LATERAL (
        SELECT {LIVE_COLUMNS} FROM task_to_run WHERE key = asked_key LIMIT 1) AS live ON true
    LEFT JOIN LATERAL (
        SELECT state AS result_state, queue AS result_queue, priority AS result_priority,
            date_part('epoch', ended_at) AS result_ended_at, message AS result_message,
            array_counts AS result_array_counts, time_limit_ms AS result_time_limit_ms
        FROM task_result WHERE key = asked_key LIMIT 1) AS ended ON true""",
)
_ENDED = Query(int, "SELECT key FROM task_result WHERE key = ANY(%(keys)s::bigint[])")
_ELEMENTS = Query(int, f"SELECT key {_IN_ARRAY} ORDER BY key LIMIT {PAGE_SIZE}")
_RUNNING_ELEMENTS = Query(
    int, f"SELECT key {_IN_ARRAY} AND state = 'RUNNING' ORDER BY key LIMIT {PAGE_SIZE}"
)
_FIRST_PENDING = Query(
    PendingElement,
    f"SELECT key, reservation_id {_IN_ARRAY} AND state = 'PENDING' ORDER BY key LIMIT 1",
)
_UNFINISHED = Query(
    KeyInPool,
    f"""SELECT key, pool FROM task_to_run WHERE key > %(after)s::bigint
    ORDER BY key LIMIT {PAGE_SIZE}""",
)


def with_heads(keys: Collection[int]) -> set[int]:
    """The keys, and those of the arrays that they are in."""
    return {*keys, *[key & ~INDEX_MASK for key in keys]}


class TaskStore:
    def __init__(
        self, database: Database, store_url: str | None = None, cached_rows: int = 0
    ) -> None:
        self.cache = RowCache(cached_rows)
        self.clock = DatabaseClock()
        self.database = database
        self.blobs = BlobStore(database, store_url)
        self.specs = SpecCache()
        self.new_ids = IdAllocator(database, self.clock)

    @asynccontextmanager
    async def lock(self, keys: Collection[int], detail: Detail) -> AsyncIterator[Change]:
        """Locks the unfinished tasks and their arrays, and commits what the block does to them.

        Transitions get their rows from `change_tasks`, which also updates the elements.
        """
        async with self.database.transaction() as connection:
            found = await connection.fetch(_LOCK, keys=integers(with_heads(keys)))
            rows = {record.key: live_row(record) for record in found}
            now = found[0].now if found else (await connection.fetch(_NOW))[0]
            specs = await self.specs.load(connection, (key >> INDEX_BITS for key in rows), detail)
            if detail < Detail.OUTLINE:
                # An element that lags behind its array may need a new reservation.
                changed = (key >> INDEX_BITS for key, row in rows.items() if row.changes)
                specs |= await self.specs.load(connection, changed)
            change = Change(connection, now, rows, specs)
            arrays = {key: row for key, row in rows.items() if isinstance(row, ArrayRow)}
            taken = await deltas.take(connection, arrays)
            for key, state, difference in taken:
                arrays[key].count(state, difference)
            for key in {delta.key for delta in taken}:
                arrays[key].sum_up()
            yield change
            await self.commit(change)

    async def commit(self, change: Change) -> None:
        """Stores a change whose rows are all locked or new."""
        change.gather(self.blobs)
        if change.writes:
            if isinstance(change.connection, SqlConnection):
                change.connection.commit_with_next()
            asked_at = time.monotonic()
            version, now = await change.writes.run_with(change.connection, _STAMP)
            self.clock.set(now, asked_at)
            self.note_commit(change, version)

    def note_commit(self, change: Change, version: int) -> None:
        """Brings the metrics and the cache up to date with a change that has been committed."""
        change.count_endings()
        if self.cache.max_rows:
            self.cache.forget(change.ended_keys)
            for row in change.saved:
                self.cache.add(row, version)

    async def read(self, keys: Iterable[int]) -> dict[int, ToRun]:
        """The rows of the unfinished tasks and elements, without a lock."""
        rows = map(live_row, await self.database.fetch(_READ, keys=integers(keys)))
        return {row.key: row for row in rows if isinstance(row, ToRun)}

    async def read_with_attempts(
        self, keys: Iterable[int]
    ) -> dict[int, tuple[LiveRow | EndedRow, list[bytes]]]:
        """The row of each key, finished or not, with its ended attempts, serialised."""
        found: dict[int, tuple[LiveRow | EndedRow, list[bytes]]] = {}
        for one in await self.database.fetch(_READ_LIVE_OR_ENDED, keys=integers(keys)):
            if one.key or one.result_state:
                row = live_row(one) if one.key else EndedRow(*_result_values(one))
                if isinstance(row, ArrayRow):
                    row.array_counts = one.whole_counts
                    row.sum_up()
                found[one.asked_key] = row, one.ended_attempts or []
        return found

    async def ended_among(self, keys: Iterable[int]) -> list[int]:
        return await self.database.fetch(_ENDED, keys=integers(keys))

    async def elements_after(self, key: int) -> list[int]:
        """The next page of an array's unfinished elements. Its own key comes before them all."""
        return await self.database.fetch(_ELEMENTS, after=key, last=last_key(key))

    async def running_elements_after(self, key: int) -> list[int]:
        return await self.database.fetch(_RUNNING_ELEMENTS, after=key, last=last_key(key))

    async def first_pending_element(self, key: int) -> PendingElement | None:
        found = await self.database.fetch(_FIRST_PENDING, after=key, last=last_key(key))
        return found[0] if found else None

    async def unfinished_after(self, key: int) -> list[KeyInPool]:
        """The next page of everything that has not ended."""
        return await self.database.fetch(_UNFINISHED, after=key)
