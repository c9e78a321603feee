"""Reading and amending attempts that have ended."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import func, literal, select

from slotwise.common.ids import INDEX_BITS
from slotwise.db.database import Database, SqlConnection
from slotwise.db.schema.tasks import attempt, deleted_attempt, task
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.rows import seconds_of
from slotwise.v1.admin_pb2 import Usage
from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt


class UnreportedAttempt(NamedTuple):
    """An attempt that the farm gave up on, with the members whose results may yet come."""

    attempt: Attempt
    unreported: Claims


def _unreported_attempt(detail: bytes, unreported: bytes) -> UnreportedAttempt:
    return UnreportedAttempt(Attempt.FromString(detail), Claims.FromString(unreported))


_LOCK = Query(
    _unreported_attempt,
    """SELECT detail, unreported FROM attempt
    WHERE key = %(key)s::bigint AND unreported IS NOT NULL ORDER BY number FOR UPDATE""",
)
_UPDATE = Statement("""UPDATE attempt
    SET detail = %(detail)s, unreported = %(unreported)s, ended_at = to_timestamp(%(ended_at)s)
    WHERE key = %(key)s::bigint AND number = %(number)s""")


async def lock_unreported(on: SqlConnection | Database, key: int) -> list[UnreportedAttempt]:
    return await on.fetch(_LOCK, key=key)


async def amend(on: SqlConnection, key: int, ended: Attempt, unreported: Claims) -> None:
    rest = unreported.SerializeToString() if unreported.members else None
    detail = ended.SerializeToString()
    ended_at = seconds_of(ended.end_time)
    await on.execute(
        _UPDATE, detail=detail, unreported=rest, ended_at=ended_at, key=key, number=ended.number
    )


async def read_usage(database: Database, period: timedelta, namespaces: Collection[str]) -> Usage:
    """The slot-hours and attempts of each user in each queue. No `namespaces` means all."""
    start = func.now() - period
    names = ("user_name", "queue", "slots", "started_at", "ended_at")
    kept, deleted = (
        select(*(table.c[name] for name in names)).where(table.c.ended_at > start)
        for table in (attempt, deleted_attempt)
    )
    if namespaces:
        its_task = task.c.id == attempt.c.key.op(">>")(literal(INDEX_BITS))
        kept = kept.join_from(attempt, task, its_task).where(task.c.namespace.in_(namespaces))
        deleted = deleted.where(deleted_attempt.c.namespace.in_(namespaces))
    used = kept.union_all(deleted).subquery().c
    ran = func.extract("epoch", used.ended_at - func.greatest(used.started_at, start))
    hours = func.sum(used.slots * func.greatest(ran, 0)) / 3600
    group = (used.user_name, used.queue)
    query = select(*group, hours.label("hours"), func.count().label("attempts"))
    query = query.group_by(*group).order_by(*group)
    usage = Usage()
    for row in await database.report(query):
        usage.rows.add(
            user=row.user_name, queue=row.queue, slot_hours=float(row.hours), attempts=row.attempts
        )
    return usage
