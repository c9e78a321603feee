"""Ids for new tasks, and the time of their creation.

A task's rows hold both, so they are needed before the statement that stores it. To save asking, a
process that has been alone in taking ids guesses them, and that statement checks the guess.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from slotwise.db.bulk import Writes, integers
from slotwise.db.clock import DatabaseClock
from slotwise.db.database import Database
from slotwise.db.statements import Query
from slotwise.tasks.store.row_cache import STAMP

Known = dict[str, tuple[int, str | None]]
"""For each request key that is in use, the id of the task that has it and its fingerprint."""


class NewIds(NamedTuple):
    now: float
    numbers: list[int]
    known: Known


class _Confirmation(NamedTuple):
    holds: bool
    version: int
    now: float


_TAKE = "ARRAY(SELECT nextval('task_id_seq') FROM generate_series(1, %(count)s::int))"
_WITH_REQUEST_KEYS = "FROM task WHERE request_key = ANY(%(request_keys)s::uuid[])"

_ALLOT = Query(
    NewIds,
    f"""SELECT date_part('epoch', now()) AS now, {_TAKE} AS numbers,
        (SELECT coalesce(json_object_agg(replace(request_key::text, '-', ''),
                    json_build_array(id, replace(fingerprint::text, '-', ''))), '{{}}')
         {_WITH_REQUEST_KEYS}) AS known""",
)

# It takes the ids only when all else is as guessed, so a wrong guess seldom leaves a gap.
_CONFIRM = Query(
    _Confirmation,
    f"""SELECT CASE
        WHEN (SELECT last_value FROM task_id_seq) + 1 = (%(numbers)s::bigint[])[1]
            AND date_part('epoch', clock_timestamp()) - %(now)s::float8
                BETWEEN 0 AND %(max_lag)s::float8
            AND (SELECT true {_WITH_REQUEST_KEYS} LIMIT 1) IS NULL
        THEN {_TAKE} = %(numbers)s::bigint[] ELSE false END AS holds, {STAMP}""",
)

_MAX_GUESSED = 100
"""For more tasks, a round trip costs little and a wrong guess much."""
_MAX_LAG_SECONDS = 0.1


class IdAllocator:
    """The source of ids, which are in order across all processes."""

    def __init__(self, database: Database, clock: DatabaseClock) -> None:
        self._database = database
        self._clock = clock
        self._last = 0
        self._is_alone = False
        """Whether no other process took ids between this one's last two takings."""

    def guess(self, count: int) -> NewIds | None:
        """What `allot` would most likely give, if that can be told. See `write_if_right`."""
        if not self._is_alone or not 0 < count <= _MAX_GUESSED:
            return None
        return NewIds(self._clock.now(), [self._last + 1 + n for n in range(count)], {})

    async def write_if_right(
        self, writes: Writes, guess: NewIds, request_keys: Sequence[str]
    ) -> int | None:
        """Takes the ids and runs the writes, and gives their rows' version; or does neither."""
        asked_at = time.monotonic()
        holds, version, now = await writes.run_if(
            self._database,
            _CONFIRM,
            numbers=integers(guess.numbers),
            count=len(guess.numbers),
            now=guess.now,
            max_lag=_MAX_LAG_SECONDS,
            request_keys=_uuids(request_keys),
        )
        self._clock.set(now, asked_at)
        if not holds:
            return None
        self._last = guess.numbers[-1]
        return version

    async def allot(self, count: int, request_keys: Sequence[str]) -> NewIds:
        (ids,) = await self._database.fetch(_ALLOT, count=count, request_keys=_uuids(request_keys))
        if ids.numbers:
            self._is_alone = not self._last or ids.numbers[0] == self._last + 1
            self._last = ids.numbers[-1]
        return ids

    async def known(self, request_keys: Sequence[str]) -> Known:
        return (await self.allot(0, request_keys)).known


def _uuids(request_keys: Sequence[str]) -> str:
    return f"{{{','.join(request_keys)}}}"
