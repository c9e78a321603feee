"""The SQL behind bills. Use is in one of three places: running, ended, or deleted and summed.

Times are seconds since the epoch.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import TextClause, text

from slotwise.common.ids import INDEX_BITS
from slotwise.db.database import Database
from slotwise.tasks.store.rates import Rates

COLUMNS = {"project": "project", "user": "user_name", "queue": "queue", "namespace": "namespace"}
"""What a bill can be grouped by, and the column of each."""

# Every time zone's midnight falls on a quarter of an hour, so sums between dates stay exact.
_QUARTER = 900

_WHOSE = ", ".join(COLUMNS.values())
_RATES = ", ".join(Rates._fields)
_SPAN = "date_part('epoch', started_at) AS began, date_part('epoch', ended_at) AS ended"
_VISIBLE = "(cardinality(CAST(:namespaces AS text[])) = 0 OR namespace = ANY(:namespaces))"
_MEAN = "coalesce(sum({} * (ended - began)) / nullif(max(ended) - min(began), 0), 0)"


def keep_use_sql(attempts: str) -> str:
    """A step for a statement that deletes attempts. `attempts` is a SELECT of their rows."""
    return f"""
    INSERT INTO past_use ({_WHOSE}, licences, started_at, ended_at, attempts, running, {_RATES})
    SELECT {_WHOSE}, licences, to_timestamp(min(began)), to_timestamp(max(ended)),
        count(*) FILTER (WHERE is_last), {", ".join(map(_MEAN.format, ("1", *Rates._fields)))}
    FROM (
        SELECT {_WHOSE}, licences, {_RATES}, quarter, ended <= quarter + {_QUARTER} AS is_last,
            greatest(began, quarter) AS began,
            greatest(began, least(ended, quarter + {_QUARTER})) AS ended
        FROM (SELECT *, {_SPAN} FROM ({attempts}) AS gone) AS whole, generate_series(
            floor(began / {_QUARTER})::bigint * {_QUARTER},
            greatest(floor(began), ceil(ended) - 1)::bigint, {_QUARTER}) AS quarter
    ) AS piece GROUP BY {_WHOSE}, licences, quarter"""


_ONE_SNAPSHOT = text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
_NOW = text("SELECT date_part('epoch', clock_timestamp())")
_RUNNING = text(f"""
    SELECT running.user_name AS "user", queue, namespace, coalesce(project, '') AS project, claims
    FROM task_to_run AS running JOIN task ON task.id = running.key >> {INDEX_BITS}
    WHERE state = 'RUNNING' AND claims IS NOT NULL AND {_VISIBLE}""")


def _ended(by: Sequence[str]) -> TextClause:
    """Sums for each group, set of licences and part. Part 1 lies between the first two edges."""
    groups = "".join(f"""coalesce({COLUMNS[key]}, '') AS "{key}", """ for key in by)
    in_period = (
        f"ended_at > to_timestamp(:start) AND started_at < to_timestamp(:end) AND {_VISIBLE}"
    )
    return text(f"""
        WITH span AS (
            SELECT {_WHOSE}, licences, {_SPAN}, 1 AS attempts, 1 AS running, {_RATES}
            FROM ended_attempt WHERE {in_period}
            UNION ALL
            SELECT {_WHOSE}, licences, {_SPAN}, attempts, running, {_RATES}
            FROM past_use WHERE {in_period} AND ended_at <= to_timestamp(:end + {_QUARTER})
        )
        SELECT {groups} licences, part, sum(running * seconds) AS seconds,
            coalesce(sum(attempts) FILTER (WHERE ended <= edges[part + 1]), 0) AS attempts,
            {", ".join(f"sum({name} * seconds) AS {name}" for name in Rates._fields)}
        FROM span, (SELECT CAST(:edges AS float8[]) AS edges) AS parameters,
            generate_series(
                greatest(1, width_bucket(least(began, ended), edges)),
                least(cardinality(edges) - 1, width_bucket(ended, edges))) AS part,
            LATERAL (SELECT greatest(
                0, least(ended, edges[part + 1]) - greatest(began, edges[part])) AS seconds) AS cut
        WHERE ended > edges[part]
        GROUP BY {"".join(f"{COLUMNS[key]}, " for key in by)} licences, part LIMIT :most""")


class StoredUse(NamedTuple):
    now: float
    ended: Sequence[Any]
    """Rows of `_ended`. In them, each of `Rates` is multiplied by seconds."""
    running: Sequence[Any]
    """Rows with each key of `COLUMNS`, and the task's `claims`."""


async def read_clock(database: Database) -> float:
    return float((await database.report(_NOW))[0][0])


async def read_use(
    database: Database,
    edges: Sequence[float],
    by: Sequence[str],
    namespaces: Collection[str],
    most_rows: int,
) -> StoredUse:
    """Reads one snapshot, so an attempt that ends meanwhile counts once. No `namespaces` is all."""
    visible = {"namespaces": list(namespaces)}
    period = {"start": edges[0], "end": edges[-1], "edges": list(edges), "most": most_rows}
    async with database.reporting() as connection:
        await connection.execute(_ONE_SNAPSHOT)
        now = (await connection.execute(_NOW)).scalar_one()
        ended = (await connection.execute(_ended(by), period | visible)).all()
        return StoredUse(now, ended, (await connection.execute(_RUNNING, visible)).all())
