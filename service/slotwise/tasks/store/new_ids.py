"""Ids for new tasks, and the time of their creation."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from slotwise.db.database import Database

Known = dict[str, tuple[int, str | None]]
"""By request key: the task that has it, and that task's fingerprint."""

_ALLOT = """
    SELECT date_part('epoch', now()),
        ARRAY(SELECT nextval('task_id_seq') FROM generate_series(1, %s::int)),
        (SELECT json_object_agg(replace(request_key::text, '-', ''),
                                json_build_array(id, replace(fingerprint::text, '-', '')))
         FROM task WHERE request_key = ANY(%s::uuid[]))"""

_BUSY_CALLERS = 3
_SPARE_FOR_EACH_CALLER = 16
_SPARE_SECONDS = 0.05
"""Also the most by which ids from different processes can be out of order."""


class NewIds(NamedTuple):
    now: float
    numbers: list[int]
    known: Known


class IdAllocator:
    """While many callers share each commit, it takes ids ahead, which halves the round trips."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._spare: list[int] = []
        self._taken_at = 0.0
        self._database_time = 0.0

    def take_spare(self, count: int) -> NewIds | None:
        """It has not looked for repeated request keys, and leaves them to the unique index."""
        age = time.monotonic() - self._taken_at
        if count > len(self._spare) or age > _SPARE_SECONDS:
            return None
        numbers, self._spare = self._spare[:count], self._spare[count:]
        return NewIds(self._database_time + age, numbers, {})

    async def known(self, request_keys: Sequence[str]) -> Known:
        ((_, _, known),) = await self._database.rows(_ALLOT, 0, f"{{{','.join(request_keys)}}}")
        return known or {}

    async def allot(self, count: int, request_keys: Sequence[str], callers: int) -> NewIds:
        spare = callers * _SPARE_FOR_EACH_CALLER if callers >= _BUSY_CALLERS else 0
        keys = f"{{{','.join(request_keys)}}}"
        ((now, numbers, known),) = await self._database.rows(_ALLOT, count + spare, keys)
        self._spare, self._database_time, self._taken_at = numbers[count:], now, time.monotonic()
        return NewIds(now, numbers[:count], known or {})
