"""Keeping the push queue moving when the database's clock steps back."""

from functools import partial

from slotwise.db.database import Database
from slotwise.pushqueue.store.leases import follow_clock
from slotwise.server.chores import Chore, Progress

_INTERVAL_SECONDS = 5.0


def clock_watch(database: Database) -> Chore:
    return Chore("watch the clock", partial(_compare_with, database), _INTERVAL_SECONDS)


async def _compare_with(database: Database, last_seen: int) -> Progress:
    return Progress(await follow_clock(database, last_seen), _INTERVAL_SECONDS)
