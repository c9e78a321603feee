"""Reading and amending attempts that have ended."""

from typing import NamedTuple

from slotwise.db.database import Database, SqlConnection
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.rates import Rates, rates_of
from slotwise.tasks.store.rows import seconds_of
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
_UPDATE = Statement(f"""UPDATE attempt
    SET detail = %(detail)s, unreported = %(unreported)s, ended_at = to_timestamp(%(ended_at)s),
        {", ".join(f"{name} = %({name})s::float8" for name in Rates._fields)}
    WHERE key = %(key)s::bigint AND number = %(number)s""")


async def lock_unreported(on: SqlConnection | Database, key: int) -> list[UnreportedAttempt]:
    return await on.fetch(_LOCK, key=key)


async def amend(on: SqlConnection, key: int, ended: Attempt, unreported: Claims) -> None:
    rest = unreported.SerializeToString() if unreported.members else None
    detail = ended.SerializeToString()
    ended_at = seconds_of(ended.end_time)
    await on.execute(
        _UPDATE,
        detail=detail,
        unreported=rest,
        ended_at=ended_at,
        key=key,
        number=ended.number,
        **rates_of(ended)._asdict(),
    )
