"""What the task service reads about pools: their farm files, leaders and queues in use."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, literal, select

from slotwise.common.ids import INDEX_BITS
from slotwise.db.database import Database, SqlConnection
from slotwise.db.schema.tasks import task, task_to_run
from slotwise.db.statements import Query
from slotwise.v1.admin_pb2 import Backend


class PoolRow(NamedTuple):
    farm_text: str
    known_resources: list[str]


class QueueInUse(NamedTuple):
    namespace: str
    queue: str
    """The name that the user gave."""
    example_id: int


def _live_backend(pool: str, address: str, epoch: int) -> Backend:
    return Backend(pool=pool, address=address, epoch=epoch, alive=True)


_POOL = Query(PoolRow, "SELECT farm_text, known_resources FROM pool WHERE name = %(pool)s")
_LEADER = Query(
    _live_backend,
    "SELECT pool, address, epoch FROM leader WHERE pool = %(pool)s AND expires_at > now()",
)


async def read_pool(on: Database | SqlConnection, pool: str) -> PoolRow | None:
    return next(iter(await on.fetch(_POOL, pool=pool)), None)


async def find_leader(database: Database, pool: str) -> Backend | None:
    return next(iter(await database.fetch(_LEADER, pool=pool)), None)


async def queues_in_use(database: Database, pool: str) -> Sequence[QueueInUse]:
    """Each queue name that an unfinished task of the pool was given."""
    given = func.coalesce(task_to_run.c.queue_alias, task_to_run.c.queue)
    query = (
        select(task.c.namespace, given.label("queue"), func.min(task.c.id).label("example_id"))
        .join_from(task_to_run, task, task.c.id == task_to_run.c.key.op(">>")(literal(INDEX_BITS)))
        .where(task_to_run.c.pool == pool)
        .group_by(task.c.namespace, given)
    )
    return [QueueInUse(**row._asdict()) for row in await database.report(query)]
