"""The rows that a leader reads: all of its pool's when its term starts, and later some by id."""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from slotwise.backend.store.changes import PublishedPool
from slotwise.backend.store.lookup import by_keys_sql
from slotwise.db.database import Database
from slotwise.db.schema import backend as tables
from slotwise.db.statements import Query, RowT, columns_sql

_PAGE_ROWS = 2000


class ReservationRow(NamedTuple):
    id: str
    body: bytes
    created_ms: int
    sequence: int
    not_before_ms: int
    started_ms: int | None
    placement: bytes | None
    progress: str | None
    requirement: str | None


class BotRow(NamedTuple):
    name: str
    session: str | None
    token_id: int
    description: bytes
    last_seen_ms: int
    lately_online: bool
    draining: bool
    drain_deadline_ms: int | None
    maintenance: str | None


class ValueRow(NamedTuple):
    kind: str
    key: str
    value: str


class _KeyedBody(NamedTuple):
    key: str
    body: bytes


class _EndedRow(NamedTuple):
    id: str
    was_created: bool


class _WholeRow(NamedTuple):
    id: str
    body: bytes | None
    outcome: bytes | None


def _pool_row(farm_text: str, farm_version: int, known_resources: list[str]) -> PublishedPool:
    return PublishedPool(farm_text, farm_version, frozenset(known_resources))


_POOL = Query(
    _pool_row, "SELECT farm_text, farm_version, known_resources FROM pool WHERE name = %(pool)s"
)
_VALUES = Query(ValueRow, "SELECT kind, key, value FROM scheduler_state WHERE pool = %(pool)s")
_BOTS = Query(BotRow, f"SELECT {columns_sql(tables.bot, BotRow)} FROM bot WHERE pool = %(pool)s")
_PAGE = Query(
    ReservationRow,
    f"""
    SELECT {columns_sql(tables.reservation, ReservationRow)} FROM reservation
    WHERE pool = %(pool)s AND id > %(after)s ORDER BY id LIMIT {_PAGE_ROWS}
    """,
)
_REQUIREMENTS = Query(_KeyedBody, by_keys_sql("digest AS key, body", "requirement", "digest"))
_BODIES = Query(_KeyedBody, by_keys_sql("id AS key, body", "reservation"))
_ENDED = Query(_EndedRow, by_keys_sql("id, body IS NOT NULL AS was_created", "ended_reservation"))
_ENDED_IDS = Query(
    str, "SELECT id FROM ended_reservation WHERE pool = %(pool)s LIMIT %(most)s::integer"
)
# Two serialized messages that are joined parse as one message with the fields of both.
_WHOLE_BODY = """
body || coalesce((
    SELECT shared.body FROM requirement AS shared
    WHERE shared.pool = r.pool AND shared.digest = r.requirement
), '') AS body
"""
_STORED = Query(
    _WholeRow,
    f"{by_keys_sql(f'id, {_WHOLE_BODY}, NULL::bytea AS outcome', 'reservation AS r')} "
    f"UNION ALL {by_keys_sql(f'id, {_WHOLE_BODY}, outcome', 'ended_reservation AS r')}",
)


class PoolReader:
    """The queries on one pool's rows."""

    def __init__(self, database: Database, pool: str) -> None:
        self._database = database
        self._pool = pool

    async def pool_row(self) -> PublishedPool:
        (row,) = await self._database.fetch(_POOL, pool=self._pool)
        return row

    async def values(self) -> list[ValueRow]:
        return await self._database.fetch(_VALUES, pool=self._pool)

    async def bots(self) -> list[BotRow]:
        return await self._database.fetch(_BOTS, pool=self._pool)

    async def reservation_pages(self) -> AsyncIterator[list[ReservationRow]]:
        after = ""
        while rows := await self._database.fetch(_PAGE, pool=self._pool, after=after):
            yield rows
            after = rows[-1].id

    async def requirements(self, digests: Iterable[str]) -> dict[str, bytes]:
        """The body of each requirement, by its digest."""
        return {row.key: row.body for row in await self._by_keys(_REQUIREMENTS, [*digests])}

    async def bodies(self, ids: Sequence[str]) -> dict[str, bytes]:
        """The body of each live reservation, without its requirement."""
        return {row.key: row.body for row in await self._by_keys(_BODIES, ids)}

    async def ended_ids(self, most: int) -> list[str]:
        return await self._database.fetch(_ENDED_IDS, pool=self._pool, most=most)

    async def ended(self, ids: Sequence[str]) -> dict[str, bool]:
        """For each id that has ended, whether it was ever created. A tombstone was not."""
        return {row.id: row.was_created for row in await self._by_keys(_ENDED, ids)}

    async def stored(self, ids: Sequence[str]) -> dict[str, tuple[bytes | None, bytes | None]]:
        """Each reservation's whole body, and its outcome if it has ended."""
        rows = await self._by_keys(_STORED, ids)
        # One that has ended and still uses room is in both tables, and its end must win.
        rows.sort(key=lambda row: row.outcome is not None)
        return {row.id: (row.body, row.outcome) for row in rows}

    async def _by_keys(self, query: Query[RowT], keys: Sequence[str]) -> list[RowT]:
        if not keys:
            return []
        return await self._database.fetch(query, pool=self._pool, keys=json.dumps(keys))
