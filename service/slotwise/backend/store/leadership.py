"""The row that says which backend leads a pool, and until when."""

from datetime import datetime
from typing import NamedTuple

import psycopg

from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.db.notifications import Channel
from slotwise.db.statements import Query, Statement


class LeaderRow(NamedTuple):
    epoch: int
    address: str
    expires_at: datetime
    expired: bool


class Takeover(NamedTuple):
    epoch: int
    database_ms: int


_CLOCK_MS = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint AS database_ms"
_EXPIRY = "clock_timestamp() + make_interval(secs => %(timeout)s)"
_ANNOUNCE = f"pg_notify('{Channel.POOLS}', '')::text"
_OF_TERM = "pool = %(pool)s AND epoch = %(epoch)s"

_CREATE = Statement("""
WITH new_pool AS (INSERT INTO pool (name) VALUES (%(pool)s) ON CONFLICT DO NOTHING)
INSERT INTO leader (pool, epoch, address, expires_at) VALUES (%(pool)s, 0, '', 'epoch')
ON CONFLICT DO NOTHING
""")
_READ = Query(
    LeaderRow,
    """
    SELECT epoch, address, expires_at, expires_at <= now() AS expired
    FROM leader WHERE pool = %(pool)s
    """,
)
_TAKE = Query(
    Takeover,
    f"""
    WITH taken AS (
        UPDATE leader SET epoch = epoch + 1, address = %(address)s, expires_at = {_EXPIRY}
        WHERE {_OF_TERM} AND expires_at = %(expires_at)s RETURNING epoch, {_CLOCK_MS}, {_ANNOUNCE}
    ) SELECT epoch, database_ms FROM taken
    """,
)
# A renewal that is still on its way must not undo a resignation.
_RENEW = Query(
    int,
    f"""
    UPDATE leader SET expires_at = {_EXPIRY}
    WHERE {_OF_TERM} AND expires_at > 'epoch' RETURNING {_CLOCK_MS}
    """,
)
_RESIGN = Statement(
    f"UPDATE leader SET expires_at = 'epoch' WHERE {_OF_TERM} RETURNING {_ANNOUNCE}"
)

# Under another epoch this inserts NULLs, which fails the whole statement. The share lock makes a
# takeover wait for a commit under way. The server commits a lone statement without hearing from
# the client again, so a frozen leader holds no lock.
_FENCE = Statement(f"""
INSERT INTO leader (pool) SELECT NULL
WHERE NOT EXISTS (SELECT FROM leader WHERE {_OF_TERM} FOR SHARE)
""")


async def read(database: Database, pool: str) -> LeaderRow:
    """The pool's leader. A new pool is first created, with a term that has expired."""
    while not (rows := await database.fetch(_READ, pool=pool)):
        await database.execute(_CREATE, pool=pool)
    return rows[0]


async def take_over(
    database: Database, pool: str, seen: LeaderRow, address: str, timeout: float
) -> Takeover | None:
    """Starts the next term, unless the row has changed since it was `seen`."""
    term = {"pool": pool, "epoch": seen.epoch, "expires_at": seen.expires_at}
    taken = await database.fetch(_TAKE, address=address, timeout=timeout, **term)
    return taken[0] if taken else None


async def renew(database: Database, pool: str, epoch: int, timeout: float) -> int | None:
    """Extends the term and returns the database's time, or None if the term is over."""
    times_ms = await database.fetch(_RENEW, pool=pool, epoch=epoch, timeout=timeout)
    return times_ms[0] if times_ms else None


async def resign(database: Database, pool: str, epoch: int) -> None:
    await database.execute(_RESIGN, pool=pool, epoch=epoch)


async def commit(database: Database, pool: str, epoch: int, writes: Writes) -> bool:
    """Commits the writes if `epoch` is still the pool's, and says whether it was."""
    writes.add(_FENCE, pool=pool, epoch=epoch)
    try:
        await writes.run(database)
    except psycopg.errors.NotNullViolation as error:
        if error.diag.table_name == "leader":
            return False
        raise
    return True
