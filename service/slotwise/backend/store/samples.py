"""Stored samples of a pool's load."""

from typing import NamedTuple

from slotwise.db.database import Database
from slotwise.db.statements import Statement


class LoadSample(NamedTuple):
    slots: int
    slots_used: int
    pending: int
    oldest_wait_seconds: float


_ADD = Statement("""
WITH old AS (
    DELETE FROM pool_sample WHERE pool = %(pool)s AND sampled_at < now() - interval '7 days'
)
INSERT INTO pool_sample (pool, sampled_at, slots, slots_used, pending, oldest_wait_seconds)
VALUES (%(pool)s, now(), %(slots)s, %(slots_used)s, %(pending)s, %(oldest_wait_seconds)s)
ON CONFLICT DO NOTHING
""")


async def add_sample(database: Database, pool: str, sample: LoadSample) -> None:
    """Stores the sample, and deletes those that are over a week old."""
    await database.execute(_ADD, pool=pool, **sample._asdict())
