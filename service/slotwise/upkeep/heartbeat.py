"""The sign that some worker runs: a chore that does nothing, and falls overdue without one."""

from slotwise.db.database import Database
from slotwise.upkeep.chores import Chore, Progress

_INTERVAL_SECONDS = 2.0
_IS_RECENT = "SELECT FROM chore WHERE name = %s AND due_at > now() - interval '5 s'"


async def _beat(_position: int) -> Progress:
    return Progress(0, _INTERVAL_SECONDS)


HEARTBEAT = Chore("show that a worker runs", _beat, _INTERVAL_SECONDS)


async def has_worker(database: Database) -> bool:
    return bool(await database.rows(_IS_RECENT, HEARTBEAT.name))
