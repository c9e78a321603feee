"""The dashboard's SQL: sign-ins, workflows, and the recent past of a pool or a bot."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Float, Integer, func, literal_column, select

from slotwise.common.ids import INDEX_BITS, INDEX_MASK
from slotwise.db.database import Database
from slotwise.db.schema.tasks import ended_attempt, task
from slotwise.db.schema.web import pool_sample
from slotwise.db.statements import Query, Statement
from slotwise.v1.task_pb2 import Attempt

MAX_SIGN_INS_PER_TOKEN = 1000
MAX_POINTS = 240
RECENT_ATTEMPTS = 500


class Link(NamedTuple):
    """The task numbered `after`, or an element of it, waits for the one numbered `before`."""

    before: int
    after: int
    condition: str


ADD_SIGN_IN = Statement(f"""
    WITH expired AS (DELETE FROM web_session WHERE expires_at < now()),
    surplus AS (
        DELETE FROM web_session WHERE key_sha256 IN (
            SELECT key_sha256 FROM web_session WHERE token_id = %(token_id)s AND expires_at >= now()
            ORDER BY expires_at DESC OFFSET {MAX_SIGN_INS_PER_TOKEN - 1}
        )
    )
    INSERT INTO web_session (key_sha256, is_ticket, token_id, sealed_token, expires_at)
    VALUES (%(name)s, %(is_ticket)s, %(token_id)s, %(sealed)s, now() + %(lifetime)s)""")
_LIVE = "FROM web_session WHERE key_sha256 = %(name)s AND expires_at > now()"
REDEEM_TICKET = Query(bytes, f"DELETE {_LIVE} AND is_ticket RETURNING sealed_token")
READ_SIGN_IN = Query(bytes, f"SELECT sealed_token {_LIVE} AND NOT is_ticket")
DELETE_SIGN_IN = Statement("DELETE FROM web_session WHERE key_sha256 = %(name)s")
POOL_NAMES = Query(str, "SELECT name FROM pool")
NEIGHBOURS = Query(
    Link,
    " UNION ".join(
        f"""SELECT on_key >> {INDEX_BITS} AS before, task_key >> {INDEX_BITS} AS after, condition
        FROM unnest(%(numbers)s::bigint[]) AS number, LATERAL (
            SELECT * FROM dependency
            WHERE {end} BETWEEN number << {INDEX_BITS} AND (number << {INDEX_BITS}) + {INDEX_MASK}
            LIMIT %(most)s) AS link"""
        for end in ("task_key", "on_key")
    ),
)


class Point(NamedTuple):
    seconds_ago: float
    """The age of its last sample."""
    first_seconds_ago: float
    utilization: float
    pending: float
    oldest_wait_seconds: float


async def read_history(database: Database, pool: str, span_seconds: float) -> list[Point]:
    """Gives the oldest first. A point for several samples shows their peak backlog and wait."""
    sample = pool_sample.c
    seconds = func.date_part("epoch", sample.sampled_at, type_=Float)
    query = (
        select(
            func.date_part("epoch", func.now() - func.max(sample.sampled_at)).label("seconds_ago"),
            func.date_part("epoch", func.now() - func.min(sample.sampled_at)).label(
                "first_seconds_ago"
            ),
            (func.sum(sample.slots_used) / func.greatest(func.sum(sample.slots), 1)).label(
                "utilization"
            ),
            func.max(sample.pending).label("pending"),
            func.max(sample.oldest_wait_seconds).label("oldest_wait_seconds"),
        )
        .where(sample.pool == pool)
        .where(sample.sampled_at > func.now() - timedelta(seconds=span_seconds))
        .group_by(func.floor(seconds / (span_seconds / MAX_POINTS)))
    )
    rows = (row._asdict() for row in await database.report(query))
    return sorted((Point(**{name: float(row[name]) for name in row}) for row in rows), reverse=True)


async def read_recent_attempts(
    database: Database, pool: str, bot: str, namespaces: Collection[str]
) -> list[tuple[int, Attempt]]:
    """The attempts that ended on a bot in the last day, newest first, with their tasks' keys."""
    attempt = ended_attempt
    number = attempt.c.key.op(">>")(literal_column(str(INDEX_BITS), Integer))
    query = (
        select(attempt.c.key, attempt.c.detail)
        .join_from(attempt, task, task.c.id == number)
        .where(attempt.c.ended_at > func.now() - timedelta(days=1))
        .where(attempt.c.bots.bool_op("@>")([bot]), task.c.pool == pool)
        .order_by(attempt.c.ended_at.desc())
        .limit(RECENT_ATTEMPTS)
    )
    if namespaces:
        query = query.where(task.c.namespace.in_(namespaces))
    return [(row.key, Attempt.FromString(row.detail)) for row in await database.report(query)]
