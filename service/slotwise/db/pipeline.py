"""Sending several prepared statements to PostgreSQL in one round trip.

This uses psycopg's libpq layer. Its cursors parse a long statement anew at every run, and their
pipeline mode costs more CPU than the round trips that it saves.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import OperationalError, error_from_result
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Ready, Wait

from slotwise.db.connections import DriverConnection

Bound = tuple[str, Sequence[object]]
"""SQL with `%s` or `%b` for each parameter, and their values."""

_PLACEHOLDER = re.compile("%[%sb]")
_MAX_PREPARED = 300
"""The server keeps a plan for each, so a connection that has prepared more is replaced."""


@lru_cache(1000)
def _numbered(sql: str) -> tuple[bytes, list[PyFormat]]:
    """The SQL with `$1` and so on for its parameters, and the format of each."""
    formats: list[PyFormat] = []

    def number(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        formats.append(PyFormat(found[0][1]))
        return f"${len(formats)}"

    return _PLACEHOLDER.sub(number, sql).encode(), formats


class Pipeline:
    """A connection in libpq's pipeline mode, which prepares each statement at its first use."""

    def __init__(self, connection: DriverConnection) -> None:
        self.connection = connection
        self._pgconn = connection.pgconn
        self._adapter = Transformer(connection)
        self._prepared: dict[tuple[str, object], bytes] = {}
        self._names_used = 0
        self._pgconn.enter_pipeline_mode()

    @property
    def is_idle(self) -> bool:
        """Whether it is sound, and outside any transaction."""
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    @property
    def is_worn_out(self) -> bool:
        return self._names_used > _MAX_PREPARED

    async def round_trip(self, statements: Sequence[Bound]) -> list[PGresult]:
        """Runs the statements in order, up to the first that fails, and gives their results."""
        adapter, pgconn = self._adapter, self._pgconn
        # Nothing is sent until every value has proved fit to send.
        dumped = []
        for sql, values in statements:
            parameters = adapter.dump_sequence(values, _numbered(sql)[1])
            dumped.append((sql, parameters, adapter.types, adapter.formats))
        steps: list[tuple[tuple[str, object], bytes] | None] = []
        for sql, parameters, types, formats in dumped:
            name = self._prepared.get((sql, types))
            if name is None:
                self._names_used += 1
                name = b"s%d" % self._names_used
                pgconn.send_prepare(name, _numbered(sql)[0], types)
                steps.append(((sql, types), name))
            pgconn.send_query_prepared(name, parameters, formats, Format.BINARY)
            steps.append(None)
        pgconn.pipeline_sync()

        results = []
        for position, result in enumerate(await self.connection.wait(self._results())):
            # A commit that fails adds a result after that of the last statement.
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            if preparation := steps[position]:
                self._prepared[preparation[0]] = preparation[1]
            else:
                results.append(result)
        return results

    def _results(self) -> PQGen[list[PGresult]]:
        pgconn = self._pgconn
        while pgconn.flush():
            # After a cancel, psycopg resumes this with None.
            if ((yield Wait.RW) or 0) & Ready.R:
                pgconn.consume_input()
        results: list[PGresult] = []
        try:
            while True:
                while pgconn.is_busy():
                    if (yield Wait.R):
                        pgconn.consume_input()
                if (result := pgconn.get_result()) is not None:
                    if result.status == ExecStatus.PIPELINE_SYNC:
                        return results
                    results.append(result)
                elif self.connection.closed:
                    raise OperationalError("the connection is lost")
        except OperationalError:
            # A server that ends the session says why first.
            if any(result.status == ExecStatus.FATAL_ERROR for result in results):
                return results
            raise

    def rows_of(self, result: PGresult) -> list[tuple[Any, ...]]:
        self._adapter.set_pgresult(result, format=Format.BINARY)
        try:
            return self._adapter.load_rows(0, result.ntuples, tuple)
        finally:
            self._adapter.set_pgresult(None)
