"""The dashboard's SQL: sign-ins, the names of pools, and a pool's history."""

from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Float, func, select

from slotwise.db.database import Database
from slotwise.db.schema.web import pool_sample
from slotwise.db.statements import Query, Statement

MAX_SIGN_INS_PER_TOKEN = 1000
_MAX_POINTS = 240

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


class Point(NamedTuple):
    seconds_ago: float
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
            (func.sum(sample.slots_used) / func.greatest(func.sum(sample.slots), 1)).label(
                "utilization"
            ),
            func.max(sample.pending).label("pending"),
            func.max(sample.oldest_wait_seconds).label("oldest_wait_seconds"),
        )
        .where(sample.pool == pool)
        .where(sample.sampled_at > func.now() - timedelta(seconds=span_seconds))
        .group_by(func.floor(seconds / (span_seconds / _MAX_POINTS)))
    )
    rows = (row._asdict() for row in await database.report(query))
    return sorted((Point(**{name: float(row[name]) for name in row}) for row in rows), reverse=True)
