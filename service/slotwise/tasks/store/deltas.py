"""The `array_delta` table, which spares an array's row a rewrite for each claim and result.

An unfinished array's counts are those on its row plus its deltas. Each database session adds to
deltas of its own, so none waits for another. Whoever locks the array's row for a change first
moves them onto it.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from slotwise.db.bulk import Writes, integers, rows_sql
from slotwise.db.database import SqlConnection
from slotwise.db.schema.tasks import array_delta
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.rows import UNMADE


class Delta(NamedTuple):
    key: int
    state: str
    difference: int


_ADD = Statement(f"""
    INSERT INTO array_delta (key, state, difference, session)
    SELECT *, pg_backend_pid() FROM ({rows_sql(array_delta.c[name] for name in Delta._fields)}) AS t
    ON CONFLICT (key, state, session)
    DO UPDATE SET difference = array_delta.difference + excluded.difference""")
_TAKE = Query(
    Delta,
    "DELETE FROM array_delta WHERE key = ANY(%(keys)s::bigint[]) RETURNING key, state, difference",
)


def counts_sql(row: str) -> str:
    """SQL for an array's whole counts, as `jsonb`. It is NULL for any other row."""
    return f"""CASE WHEN {row}.array_counts IS NOT NULL THEN (
        SELECT jsonb_object_agg(state, n) FROM (
            SELECT state, sum(n) AS n FROM (
                SELECT own.key, own.value::bigint FROM json_each_text({row}.array_counts) AS own
                UNION ALL
                SELECT state, difference FROM array_delta WHERE array_delta.key = {row}.key
            ) AS part(state, n) GROUP BY state HAVING sum(n) <> 0
        ) AS whole) END"""


def state_sql(row: str) -> str:
    """SQL for an unfinished array's state, as `ArrayRow.sum_up` decides it."""
    return f"""(
        SELECT CASE
            WHEN counts ? 'RUNNING' THEN 'RUNNING'
            WHEN counts ? 'PENDING' OR counts ? '{UNMADE}' AND NOT ({row}.held OR {row}.blocked)
                THEN 'PENDING'
            ELSE 'WAITING' END
        FROM (SELECT {counts_sql(row)} AS counts OFFSET 0) AS summed)"""


def add(writes: Writes, deltas: Iterable[Delta]) -> None:
    """The statement must also hold a share of each array's lock."""
    writes.add_rows(_ADD, [delta._asdict() for delta in deltas])


async def take(connection: SqlConnection, keys: Collection[int]) -> list[Delta]:
    """Deletes and returns the deltas of arrays that an earlier statement has locked."""
    return await connection.fetch(_TAKE, keys=integers(keys)) if keys else []
