"""Background jobs that the workers take turns at, so that more workers don't mean more of them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.server import store

log = structlog.get_logger()

_MAX_SLEEP_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_HEARTBEAT_SECONDS = 2.0


class Progress(NamedTuple):
    position: int
    """Where the next step starts, whichever worker takes it."""
    rest_seconds: float


@dataclass(frozen=True, slots=True)
class Chore:
    name: str
    step: Callable[[int], Awaitable[Progress]]
    """A bounded piece of work. Two may overlap if one overruns its turn, so it is idempotent."""
    interval_seconds: float
    """The longest rest that a step asks for, and the length of a turn."""


async def take_turn(database: Database, chore: Chore) -> float | None:
    """Does one step and returns the rest after it, or None if no step is due."""
    seconds = float(chore.interval_seconds)
    turn = await database.fetch(store.BEGIN_CHORE_STEP, name=chore.name, seconds=seconds)
    if not turn:
        return None
    position, rest_seconds = await chore.step(turn[0])
    await database.execute(
        store.END_CHORE_STEP, name=chore.name, position=position, seconds=float(rest_seconds)
    )
    return rest_seconds


async def keep_doing(database: Database, chore: Chore) -> None:
    while True:
        rest_seconds: float | None = _RETRY_SECONDS
        try:
            rest_seconds = await take_turn(database, chore)
        except OUTAGE_ERRORS as error:
            log.debug("a chore could not reach the database", chore=chore.name, error=str(error))
        except Exception:
            log.exception("a chore failed", chore=chore.name)
        if rest_seconds is None:
            rest_seconds = chore.interval_seconds
        await asyncio.sleep(min(rest_seconds, _MAX_SLEEP_SECONDS))


async def _beat(_position: int) -> Progress:
    return Progress(0, _HEARTBEAT_SECONDS)


HEARTBEAT = Chore("show that a worker runs", _beat, _HEARTBEAT_SECONDS)
"""A chore that does nothing, and falls overdue when no worker runs."""


async def has_worker(database: Database) -> bool:
    return bool(await database.execute(store.CHORE_IS_RECENT, name=HEARTBEAT.name))
