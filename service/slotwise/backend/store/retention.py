"""Deleting old ended reservations, and the requirements that no reservation uses any more."""

from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.db.statements import Statement

_DELETE_ROWS = 2000


class Sweep:
    """A deletion, a batch at a time, of the table's rows that `where` selects."""

    def __init__(self, table: str, where: str) -> None:
        rows = f"SELECT ctid FROM {table} WHERE {where}"
        self._find = Statement(f"{rows} LIMIT 1")
        self.delete = Statement(f"""
        DELETE FROM {table}
        WHERE ctid = ANY(ARRAY({rows} LIMIT {_DELETE_ROWS} FOR UPDATE SKIP LOCKED))
        """)

    async def next_batch(self, database: Database, **parameters: object) -> Writes | None:
        """The writes that delete some of the rows, or None if no row is left."""
        if not await database.execute(self._find, **parameters):
            return None
        writes = Writes()
        writes.add(self.delete, **parameters)
        return writes


# Appending nothing to `pool` keeps the planner from reading the pool's rows by the primary key.
_ENDED = Sweep(
    "ended_reservation",
    "pool || '' = %(pool)s AND ended_ms < %(before_ms)s::bigint ORDER BY ended_ms",
)
# A commit that starts to use a requirement moves its `used_ms`, so this can't take it meanwhile.
_UNUSED = Sweep(
    "requirement",
    """
    pool = %(pool)s AND used_ms < %(before_ms)s::bigint
    AND NOT EXISTS (SELECT FROM reservation AS r WHERE r.requirement = digest OFFSET 0)
    AND NOT EXISTS (SELECT FROM ended_reservation AS r WHERE r.requirement = digest OFFSET 0)
    """,
)


async def deletion(database: Database, pool: str, before_ms: int) -> Writes | None:
    """The writes that delete some of what is older than `before_ms`, or None if nothing is."""
    ended = await _ENDED.next_batch(database, pool=pool, before_ms=before_ms)
    return ended or await _UNUSED.next_batch(database, pool=pool, before_ms=before_ms)
