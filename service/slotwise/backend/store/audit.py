"""The rows that `slotwise check` examines, read from one snapshot of the database."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Table, func, select, text
from sqlalchemy.ext.asyncio import AsyncConnection

from slotwise.backend.store.reads import BotRow, ReservationRow, ValueRow
from slotwise.db.database import Database
from slotwise.db.schema import backend as tables
from slotwise.db.schema.pools import pool as pools
from slotwise.db.statements import RowT, field_names


@dataclass(slots=True)
class AuditedRows:
    farm_text: str
    bots: list[BotRow]
    placed: list[ReservationRow]
    values: list[ValueRow]
    ended_but_live: set[str]
    recording_gaps: list[int]
    """The positions of the chunks that do not start where the one before ends."""


async def read_pools(database: Database) -> dict[str, AuditedRows]:
    async with database.reporting() as connection:
        await connection.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"))
        found = await connection.execute(select(pools).order_by(pools.c.name))
        return {row.name: await _read(connection, row.name, row.farm_text) for row in found.all()}


async def _read(connection: AsyncConnection, pool: str, farm_text: str) -> AuditedRows:
    async def rows(
        row_type: Callable[..., RowT], table: Table, *only: ColumnElement[bool]
    ) -> list[RowT]:
        query = select(*table.c[tuple(field_names(row_type))]).where(table.c.pool == pool, *only)
        return [row_type(**row._asdict()) for row in await connection.execute(query)]

    live, ended, chunk = tables.reservation.c, tables.ended_reservation.c, tables.recording_chunk.c
    in_both = select(live.id).where(live.pool == pool, ended.pool == pool, live.id == ended.id)
    expected = func.lag(chunk.position + func.length(chunk.data)).over(order_by=chunk.position)
    chunks = select(chunk.position, expected.label("expected")).where(chunk.pool == pool).subquery()
    gaps = select(chunks.c.position).where(chunks.c.position != chunks.c.expected)
    return AuditedRows(
        farm_text,
        bots=await rows(BotRow, tables.bot),
        placed=await rows(ReservationRow, tables.reservation, live.placement.is_not(None)),
        values=await rows(ValueRow, tables.scheduler_state),
        ended_but_live=set(await connection.scalars(in_both)),
        recording_gaps=list(await connection.scalars(gaps)),
    )
