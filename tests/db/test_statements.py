import gc
import importlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psycopg
import pytest

from slotwise.db.bulk import Writes
from slotwise.db.schema.pushqueue import dead_letter
from slotwise.db.statements import Query, Statement, columns_sql

ROOT = Path(__file__).parents[2]


class Pair(NamedTuple):
    left: int
    right: str


@dataclass
class Letter:
    error: str
    created_at: float


def declared_statements():
    for folder in ROOT / "service", ROOT / "workers":
        for path in folder.rglob("*.py"):
            if "slotwise.db." in path.read_text():
                importlib.import_module(".".join(path.relative_to(folder).with_suffix("").parts))
    gc.collect()
    return [thing for thing in gc.get_objects() if type(thing) in (Statement, Query)]


def prepare(connection, statement):
    """Raises unless PostgreSQL accepts the statement, and its columns fit its row type."""
    numbers = itertools.count(1)
    sql = re.sub("%[%sb]", lambda m: "%" if m[0] == "%%" else f"${next(numbers)}", statement.sql)
    prepared = connection.pgconn.prepare(b"", sql.encode())
    assert not prepared.error_message, f"{prepared.error_message.decode()}in: {sql}"
    if isinstance(statement, Query):
        result = connection.pgconn.describe_prepared(b"")
        statement.match_columns([result.fname(n).decode() for n in range(result.nfields)])


def test_every_statement_fits_the_schema_and_its_row_type(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        for statement in declared_statements():
            prepare(connection, statement)
        with pytest.raises(AssertionError, match="no_such_column"):
            prepare(connection, Statement("SELECT no_such_column FROM task"))
        with pytest.raises(TypeError, match="the query gives"):
            prepare(connection, Query(Pair, "SELECT 1 AS left, 'a' AS wrong"))


async def test_columns_and_parameters_are_matched_by_name(database):
    query = Query(Pair, "SELECT %(text)s || %(text)s AS right, %(number)s::int AS left")
    for _ in range(2):
        (pair,) = await database.fetch(query, number=1, text="a")
        assert (pair.left, pair.right) == (1, "aa")
    assert await database.fetch(Query(int, "SELECT generate_series(1, 2)")) == [1, 2]
    assert await database.execute(Statement("SELECT generate_series(1, 3)")) == 3
    with pytest.raises(TypeError, match="expected"):
        await database.fetch(query, number=1, txet="a")


async def test_statements_with_the_same_names_are_written_together(database):
    insert = Statement(
        "INSERT INTO dead_letter (kind, urgency, pool, error, created_at) "
        "VALUES ('cancel', 0, '', %(error)s, to_timestamp(%(at)s))"
    )
    writes = Writes()
    writes.add(insert, error="a", at=1.5)
    writes.add(insert, at=2.5, error="b")
    await writes.run(database)
    read = Query(Letter, f"SELECT {columns_sql(dead_letter, Letter)} FROM dead_letter ORDER BY 1")
    assert await database.fetch(read) == [Letter("a", 1.5), Letter("b", 2.5)]
