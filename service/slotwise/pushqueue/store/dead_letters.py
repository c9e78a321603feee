"""Items that failed for good, kept for an operator to read and retry."""

from datetime import datetime
from typing import NamedTuple

from slotwise.common.ids import format_task_id
from slotwise.common.times import to_timestamp
from slotwise.db.database import Database
from slotwise.db.notifications import Channel
from slotwise.db.statements import Query, Statement
from slotwise.pushqueue.store.leases import ITEM_COLUMNS
from slotwise.v1 import admin_pb2

_ABOVE_EVERY_ID = 2**63 - 1


class DeadLetter(NamedTuple):
    id: int
    kind: str
    pool: str
    task_key: int | None
    error: str
    created_at: datetime


_SELECT = f"SELECT {', '.join(DeadLetter._fields)} FROM dead_letter"
_GET = Query(DeadLetter, f"{_SELECT} WHERE id = %(id)s")
_PAGE = Query(DeadLetter, f"{_SELECT} WHERE id < %(before)s ORDER BY id DESC LIMIT %(size)s")
_REQUEUE = Statement(f"""
    WITH revived AS (DELETE FROM dead_letter WHERE id = %(id)s RETURNING *),
    queued AS (INSERT INTO push_queue ({ITEM_COLUMNS}) SELECT {ITEM_COLUMNS} FROM revived)
    SELECT pg_notify('{Channel.PUSH_QUEUE}', '')""")
_DELETE = Statement("DELETE FROM dead_letter WHERE id = %(id)s")
_DELETE_OLD = Statement("""
    DELETE FROM dead_letter
    WHERE id = ANY(ARRAY(SELECT id FROM dead_letter ORDER BY id LIMIT %(most)s))
        AND created_at < now() - make_interval(secs => %(seconds)s)""")


async def list_dead_letters(
    database: Database, page_size: int, before_id: int | None = None
) -> list[admin_pb2.DeadLetter]:
    """Lists the newest first. A `before_id` of None or 0 gives the first page."""
    return [
        admin_pb2.DeadLetter(
            id=letter.id,
            kind=letter.kind,
            pool=letter.pool,
            task_id="" if letter.task_key is None else format_task_id(letter.task_key),
            error=letter.error,
            create_time=to_timestamp(letter.created_at),
        )
        for letter in await database.fetch(
            _PAGE, before=before_id or _ABOVE_EVERY_ID, size=page_size
        )
    ]


async def get_dead_letter(database: Database, letter_id: int) -> DeadLetter | None:
    return next(iter(await database.fetch(_GET, id=letter_id)), None)


async def requeue_dead_letter(database: Database, letter_id: int) -> None:
    """Moves the letter back to the push queue, if it is still there."""
    await database.execute(_REQUEUE, id=letter_id)


async def delete_dead_letter(database: Database, letter_id: int) -> None:
    await database.execute(_DELETE, id=letter_id)


async def delete_old_letters(database: Database, age_seconds: float, most: int) -> int:
    """Returns how many were deleted."""
    return await database.execute(_DELETE_OLD, most=most, seconds=float(age_seconds))
