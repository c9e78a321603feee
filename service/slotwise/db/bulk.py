"""Writing many rows of several tables in one round trip.

Rows travel as one JSON parameter, which is cheaper to build than an array for each column. In a
row, a time is seconds since the epoch, and a missing column has its `default` or is NULL. Bytes
travel end to end in a second parameter, where the server need not parse them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson
from sqlalchemy import Column, ColumnDefault, DateTime, LargeBinary, Table
from sqlalchemy.dialects import postgresql

from slotwise.db.database import Database, SqlConnection
from slotwise.db.notifications import Channel
from slotwise.db.statements import Query, RowT, Statement

_DIALECT = postgresql.dialect()  # type: ignore[no-untyped-call]

IF_GUARD_HOLDS = "true /* unless a guard says no */"
"""A condition that lets `Writes.run_if` stop a statement. Those built on `rows_sql` have it."""

_NOTHING = Query(bool, "SELECT true")


def _wire_form(column: Column[Any]) -> tuple[str, str]:
    """A column's type in the JSON, and the expression that turns that into its own."""
    name = f'"{column.name}"'
    if isinstance(column.type, DateTime):
        return f"{name} float8", f"to_timestamp({name})"
    if isinstance(column.type, LargeBinary):
        return f"{name} bigint", f"substr(blob, ({name} >> 32)::int, ({name} << 32 >> 32)::int)"
    value = name
    if isinstance(column.default, ColumnDefault):
        value = f"coalesce({name}, {column.default.arg!r})"
    return f"{name} {column.type.compile(_DIALECT)}", value


def row_parameters(rows: Sequence[Mapping[str, object]]) -> tuple[str, bytearray]:
    blob = bytearray()

    def place(data: bytes) -> int:
        start = len(blob) + 1
        blob.extend(data)
        return start << 32 | len(data)

    return orjson.dumps(rows, place, orjson.OPT_NON_STR_KEYS).decode(), blob


def rows_sql(columns: Iterable[Column[Any]]) -> str:
    """A SELECT of the rows that are given to `Writes.add_rows`."""
    types, values = (", ".join(parts) for parts in zip(*map(_wire_form, columns), strict=True))
    source = f"json_to_recordset(%(rows)s::json) AS r({types})"
    blob = f"(SELECT %(blob)b::bytea AS blob WHERE {IF_GUARD_HOLDS}) AS bytes"
    return f"SELECT {values} FROM {source}, {blob}"


def insert_sql(table: Table, columns: Iterable[str] | None = None) -> str:
    """An INSERT of these columns, or of all, for `Writes.add_rows`."""
    chosen = list(table.c) if columns is None else [table.c[name] for name in columns]
    names = ", ".join(f'"{column.name}"' for column in chosen)
    return f"INSERT INTO {table.name} ({names}) {rows_sql(chosen)}"


def upsert_sql(table: Table) -> str:
    """An INSERT that replaces whole rows. Unlike an UPDATE with a join, it has no slow plan."""
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    rest = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    return f"{insert_sql(table)} ON CONFLICT ({key}) DO UPDATE SET {rest}"


def integers(values: Iterable[int]) -> str:
    """A value for a `bigint[]` parameter, several times faster than the driver's own list."""
    return f"{{{','.join(map(str, values))}}}"


class Writes:
    """Statements that run as one. None sees another's effect, and no two may touch one row."""

    def __init__(self) -> None:
        self._statements: list[str] = []
        self._parameters: list[object] = []
        self._channels: set[Channel] = set()

    def add(self, statement: Statement, /, **parameters: object) -> None:
        self._statements.append(statement.sql)
        self._parameters += statement.bind(parameters)

    def add_rows(
        self, statement: Statement, rows: Sequence[Mapping[str, object]], /, **parameters: object
    ) -> None:
        """Adds a statement that was built on `rows_sql`, unless there are no rows."""
        if rows:
            encoded, blob = row_parameters(rows)
            self.add(statement, rows=encoded, blob=blob, **parameters)

    def notify(self, channel: Channel) -> None:
        self._channels.add(channel)

    def __bool__(self) -> bool:
        return bool(self._statements or self._channels)

    async def run(self, on: SqlConnection | Database) -> None:
        if self:
            await self.run_with(on, _NOTHING)

    async def run_with(self, on: SqlConnection | Database, query: Query[RowT]) -> RowT:
        """Runs the statements, and gives the one row of a query that has no parameters."""
        sql = _joined(query.sql, tuple(self._statements), frozenset(self._channels), False)
        return (await on.fetch_bound(query, sql, self._parameters))[0]

    async def run_if(self, on: Database, guard: Query[RowT], /, **parameters: object) -> RowT:
        """Gives the one row of `guard`, and runs the statements only if its `holds` is true."""
        sql = _joined(guard.sql, tuple(self._statements), frozenset(self._channels), True)
        return (await on.fetch_bound(guard, sql, guard.bind(parameters) + self._parameters))[0]


@lru_cache(500)
def _joined(query: str, statements: tuple[str, ...], channels: frozenset[str], guards: bool) -> str:
    steps = [f"first AS MATERIALIZED ({query})"]
    for number, sql in enumerate(statements):
        if guards and IF_GUARD_HOLDS not in sql:
            raise TypeError(f"no guard can stop this statement: {sql}")
        condition = "(SELECT holds FROM first)" if guards else "true"
        steps.append(f"w{number} AS ({sql.replace(IF_GUARD_HOLDS, condition)})")
    joined = f"WITH {', '.join(steps)} SELECT * FROM first"
    if not channels:
        return joined
    # The condition is always true. It is there to notify without adding a column.
    wakes = ", ".join(f"pg_notify('{channel}', '')" for channel in sorted(channels))
    wanted = "holds" if guards else "true"
    return f"{joined} WHERE CASE WHEN {wanted} THEN num_nulls({wakes}) >= 0 ELSE true END"
