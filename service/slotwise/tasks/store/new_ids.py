"""Ids for new tasks, and the time of their creation."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from slotwise.db.database import Database
from slotwise.db.statements import Query

Known = dict[str, tuple[int, str | None]]
"""For each request key that is in use, the id of the task that has it and its fingerprint."""


class NewIds(NamedTuple):
    now: float
    numbers: list[int]
    known: Known


_ALLOT = Query(
    NewIds,
    """SELECT date_part('epoch', now()) AS now,
        ARRAY(SELECT nextval('task_id_seq') FROM generate_series(1, %(count)s::int)) AS numbers,
        (SELECT coalesce(json_object_agg(replace(request_key::text, '-', ''),
                    json_build_array(id, replace(fingerprint::text, '-', ''))), '{}')
         FROM task WHERE request_key = ANY(%(request_keys)s::uuid[])) AS known""",
)

_BUSY_CALLERS = 3
_SPARE_FOR_EACH_CALLER = 16
_SPARE_SECONDS = 0.05
"""How long spare ids stay usable, and so how far two processes' ids can be out of order."""


class IdAllocator:
    """The source of ids. When it is busy it takes some ahead, which halves the round trips."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._spare: list[int] = []
        self._taken_at = 0.0
        self._database_time = 0.0

    def take_spare(self, count: int) -> NewIds | None:
        """Ids that were taken ahead. The unique index must then catch repeated request keys."""
        age = time.monotonic() - self._taken_at
        if count > len(self._spare) or age > _SPARE_SECONDS:
            return None
        numbers, self._spare = self._spare[:count], self._spare[count:]
        return NewIds(self._database_time + age, numbers, {})

    async def known(self, request_keys: Sequence[str]) -> Known:
        return (await self._fetch(0, request_keys)).known

    async def allot(self, count: int, request_keys: Sequence[str], callers: int) -> NewIds:
        spare = callers * _SPARE_FOR_EACH_CALLER if callers >= _BUSY_CALLERS else 0
        now, numbers, known = await self._fetch(count + spare, request_keys)
        self._spare, self._database_time, self._taken_at = numbers[count:], now, time.monotonic()
        return NewIds(now, numbers[:count], known)

    async def _fetch(self, count: int, request_keys: Sequence[str]) -> NewIds:
        keys = f"{{{','.join(request_keys)}}}"
        return (await self._database.fetch(_ALLOT, count=count, request_keys=keys))[0]
