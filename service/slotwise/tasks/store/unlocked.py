"""A change that takes one round trip: it is made on cached rows, and stored if none is stale.

One statement locks the rows in key order, compares their versions, and writes all or nothing. So
the outcome is what it would have been under the locks, even if that is only a refusal.
"""

import time
from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS, INDEX_MASK, last_key
from slotwise.db.bulk import integers
from slotwise.db.statements import Query
from slotwise.tasks.store import deltas
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.row_cache import CLOCK, STAMP, VERSION
from slotwise.tasks.store.rows import (
    LIVE_COLUMNS,
    UNMADE,
    ArrayRow,
    Contents,
    live_row,
    record_with,
    row_from,
)
from slotwise.tasks.store.specs import Spec
from slotwise.tasks.store.tasks import TaskStore, with_heads

_Seen = dict[int, tuple[int, Contents]]
"""The version and the contents of each row, by key."""

_READ_AHEAD = 100
"""Workers make an array's elements, and they mostly run in order, so one read serves many."""


class CommitResult(Enum):
    STORED = auto()
    STALE = auto()
    NEEDS_LOCKS = auto()
    """The change alters an array's own row, or may end the array."""


class _Guard(NamedTuple):
    holds: bool
    stale: list[int] | None
    version: int
    now: float


_ROWS = f"SELECT {LIVE_COLUMNS}, {VERSION} AS version FROM task_to_run"
_READ = Query(
    record_with("version", "now"),
    f"""SELECT live.*, now FROM (SELECT {CLOCK}) AS clock LEFT JOIN (
        {_ROWS} WHERE key = ANY(%(keys)s::bigint[])
        UNION ALL
        ({_ROWS} WHERE key > %(after)s::bigint AND key <= %(last)s::bigint
        ORDER BY key LIMIT {_READ_AHEAD})
    ) AS live ON true""",
)


def _guard(current_version: str, holds: str) -> Query[_Guard]:
    return Query(
        _Guard,
        f"""SELECT {holds} AS holds, stale, {STAMP} FROM (
            SELECT array_agg(key) AS stale
            FROM unnest(%(keys)s::bigint[], %(versions)s::bigint[]) AS seen(key, version)
            WHERE version IS DISTINCT FROM {current_version}) AS compared""",
    )


_CURRENT = f"SELECT {VERSION} FROM task_to_run WHERE key = seen.key"
_GUARD = _guard(f"({_CURRENT} FOR UPDATE)", "stale IS NULL")
# An array's row is only shared. To show that the array does not end here, the statement also
# locks one element that stays. Of two commits that end the last two, one at least finds none.
_GUARD_WITH_ARRAYS = _guard(
    f"""CASE WHEN key = ANY(%(arrays)s::bigint[])
        THEN ({_CURRENT} FOR SHARE) ELSE ({_CURRENT} FOR UPDATE) END""",
    f"""CASE WHEN stale IS NOT NULL THEN false ELSE NOT EXISTS (
        SELECT FROM unnest(%(may_end)s::bigint[]) AS head WHERE (
            SELECT true FROM task_to_run
            WHERE key > head AND key <= head + {INDEX_MASK} AND key <> ALL(%(ended)s::bigint[])
            ORDER BY key DESC LIMIT 1 FOR SHARE SKIP LOCKED) IS NULL) END""",
)


class UnlockedChange(Change):
    """A change to rows that may be stale. Its transitions must not use its `connection`."""

    @classmethod
    async def begin(cls, store: TaskStore, keys: Collection[int]) -> "UnlockedChange":
        """A change of the unfinished tasks and their arrays. It reads those that aren't cached."""
        wanted, cached = with_heads(keys), store.cache.rows
        seen = {key: cached[key] for key in wanted if key in cached} if store.clock.is_set else {}
        if len(seen) < len(wanted):
            seen |= await _read(store, wanted - seen.keys())
        specs = await store.specs.load(store.database, (key >> INDEX_BITS for key in seen))
        return cls(store, seen, specs)

    def __init__(self, store: TaskStore, seen: _Seen, specs: dict[int, Spec]) -> None:
        self._store = store
        self._seen = dict(sorted(seen.items()))
        as_read = {key: contents for key, (_, contents) in self._seen.items()}
        rows = {key: row_from(contents) for key, contents in as_read.items()}
        super().__init__(store.database, store.clock.now(), rows, specs, as_read)
        self._arrays = [row for row in self.rows.values() if isinstance(row, ArrayRow)]

    async def commit(self) -> CommitResult:
        store = self._store
        if not self._seen:
            return CommitResult.STORED
        if not self._add_deltas():
            return CommitResult.NEEDS_LOCKS
        self.gather(store.blobs)
        parameters = {
            "keys": integers(self._seen),
            "versions": integers(version for version, _ in self._seen.values()),
        }
        if self._arrays:
            ended = [key for key in self.ended_keys if key & INDEX_MASK]
            all_made = {head.key for head in self._arrays if UNMADE not in head.array_counts}
            parameters["arrays"] = integers(head.key for head in self._arrays)
            parameters["may_end"] = integers(all_made & {key & ~INDEX_MASK for key in ended})
            parameters["ended"] = integers(ended)
        guard = _GUARD_WITH_ARRAYS if self._arrays else _GUARD
        asked_at = time.monotonic()
        holds, stale, version, now = await self.writes.run_if(store.database, guard, **parameters)
        store.clock.set(now, asked_at)
        if holds:
            store.note_commit(self, version)
            return CommitResult.STORED
        store.cache.forget(stale or ())
        return CommitResult.STALE if stale else CommitResult.NEEDS_LOCKS

    def _add_deltas(self) -> bool:
        """Turns changes of arrays' counts into deltas. False if anything else of one changed."""
        differences: list[deltas.Delta] = []
        for head in self._arrays:
            as_read = row_from(self._as_read[head.key])
            assert isinstance(as_read, ArrayRow)
            counts, head.array_counts = head.array_counts, as_read.array_counts
            if head != as_read:
                return False
            differences += [
                deltas.Delta(head.key, state, difference)
                for state, count in counts.items()
                if (difference := count - as_read.array_counts.get(state, 0))
            ]
        deltas.add(self.writes, differences)
        return True


async def _read(store: TaskStore, keys: set[int]) -> _Seen:
    """Reads the rows, and fills the cache with them and with the elements that follow the last."""
    after = max((key for key in keys if key & INDEX_MASK), default=0)
    last = last_key(after) if after and after + 1 not in store.cache.rows else after
    asked_at = time.monotonic()
    found = await store.database.fetch(_READ, keys=integers(keys), after=after, last=last)
    store.clock.set(found[0].now, asked_at)
    seen = {}
    for record in found:
        if record.key:
            row = live_row(record)
            store.cache.add(row, record.version)
            if row.key in keys:
                seen[row.key] = record.version, row.contents()
    return seen
