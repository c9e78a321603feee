"""What the database can tell about the health of a farm."""

from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import text

from slotwise.db.database import Database
from slotwise.pushqueue.store.bundles import ITEM_COUNT
from slotwise.v1.admin_pb2 import Backend


class PushQueueTotals(NamedTuple):
    items: int
    age: timedelta
    """How long the oldest item has waited. Notices are left out, as they hold up no task."""
    dead_letters: int
    failing: int


class OldSnapshot(NamedTuple):
    pid: int
    behind: int
    """How many transactions have begun since it was taken."""
    open_for: timedelta | None


_BACKENDS = text("SELECT pool, address, epoch, expires_at > now() AS alive FROM leader ORDER BY 1")
_PUSH_QUEUE = text(f"""
    SELECT coalesce(sum(items), 0) AS items,
        greatest(now() - min(created_at) FILTER (WHERE channel IS NULL), interval '0') AS age,
        (SELECT count(*) FROM dead_letter) AS dead_letters,
        coalesce(sum(items) FILTER (WHERE tries > 3 AND created_at < now() - interval '10 s'), 0)
            AS failing
    FROM push_queue, LATERAL (SELECT {ITEM_COUNT} AS items) AS counted""")
# An open snapshot keeps dead rows in the queue's tables, and every scan must step over them.
_OLD_SNAPSHOT = text("""
    SELECT pid, greatest(age(backend_xmin), age(backend_xid)) AS behind,
        now() - xact_start AS open_for
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type IS DISTINCT FROM 'autovacuum worker'
        AND greatest(age(backend_xmin), age(backend_xid)) > 200
        AND coalesce(xact_start < now() - interval '5 s', true)
    ORDER BY behind DESC LIMIT 1""")


async def backends(database: Database) -> list[Backend]:
    return [Backend(**row._asdict()) for row in await database.report(_BACKENDS)]


async def push_queue_totals(database: Database) -> PushQueueTotals:
    (row,) = await database.report(_PUSH_QUEUE)
    return PushQueueTotals(**row._asdict())


async def old_snapshot(database: Database) -> OldSnapshot | None:
    """The oldest snapshot that a process holds open, if it is old enough to slow the farm."""
    rows = await database.report(_OLD_SNAPSHOT)
    return OldSnapshot(**rows[0]._asdict()) if rows else None
