"""Locking and reading the rows of tasks."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import NamedTuple

from slotwise.blobs.content import BlobStore
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, last_key
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.db.statements import Query
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.new_ids import IdAllocator
from slotwise.tasks.store.rows import LIVE_COLUMNS, LiveRow, ToRun, live_row, record_with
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

_CLOCK = "date_part('epoch', clock_timestamp()) AS now"
_BY_KEYS = "FROM task_to_run WHERE key = ANY(%(keys)s::bigint[])"
_IN_ARRAY = "FROM task_to_run WHERE key > %(after)s::bigint AND key <= %(last)s::bigint"

_NOW = Query(float, f"SELECT {_CLOCK}")
_READ = Query(record_with(), f"SELECT {LIVE_COLUMNS} {_BY_KEYS}")
# Every transaction locks in key order, an array before its elements, so none can deadlock.
_LOCK = Query(
    record_with("now"), f"SELECT {LIVE_COLUMNS}, {_CLOCK} {_BY_KEYS} ORDER BY key FOR UPDATE"
)
# It is one statement, so it has one snapshot and never sees a task between its two tables.
_READ_LIVE_OR_ENDED = Query(
    record_with(*_RESULT_COLUMNS, "asked_key", "ended_attempts"),
    f"""SELECT live.*, ended.*, asked_key,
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


class TaskStore:
    def __init__(self, database: Database, store_url: str | None = None) -> None:
        self.database = database
        self.blobs = BlobStore(database, store_url)
        self.specs = SpecCache()
        self.new_ids = IdAllocator(database)

    @asynccontextmanager
    async def lock(self, keys: Collection[int], detail: Detail) -> AsyncIterator[Change]:
        """Locks the unfinished tasks and their arrays, and commits what the block does to them.

        Transitions get their rows from `change_tasks`, which also updates the elements.
        """
        with_heads = {*keys, *(key & ~INDEX_MASK for key in keys)}
        async with self.database.transaction() as connection:
            found = await connection.fetch(_LOCK, keys=integers(with_heads))
            rows = {record.key: live_row(record) for record in found}
            now = found[0].now if found else (await connection.fetch(_NOW))[0]
            specs = await self.specs.load(connection, (key >> INDEX_BITS for key in rows), detail)
            if detail < Detail.OUTLINE:
                # An element that lags behind its array may need a new reservation.
                changed = (key >> INDEX_BITS for key, row in rows.items() if row.changes)
                specs |= await self.specs.load(connection, changed)
            change = Change(connection, now, rows, specs)
            yield change
            await change.write(self.blobs)
        change.count_endings()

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
