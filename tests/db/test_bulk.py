import psycopg
import pytest

from slotwise.db.bulk import Writes, insert_sql
from slotwise.db.notifications import Channel
from slotwise.db.schema.pushqueue import dead_letter
from slotwise.db.statements import Query, Statement
from tests.support import sql


async def test_any_bytes_and_text_arrive_as_they_were(database):
    bodies = [b"", bytes(range(256)), None, b"\0" * 100_000, b""]
    errors = ["", "'\"\\%s", "\n\t", "żółć \U0001f600", "{}"]
    rows = [
        {"kind": "k", "urgency": n, "pool": "p", "body": body, "error": error}
        for n, (body, error) in enumerate(zip(bodies, errors, strict=True))
    ]
    writes = Writes()
    writes.add_rows(Statement(insert_sql(dead_letter, rows[0])), rows)
    await writes.run(database)
    stored = await database.rows("SELECT body, error FROM dead_letter ORDER BY urgency")
    assert stored == list(zip(bodies, errors, strict=True))


async def test_a_guard_lets_all_be_written_or_nothing(database):
    guard = Query(bool, "SELECT %(holds)s::boolean AS holds")
    rows = [{"kind": "k", "urgency": 0, "pool": "p", "error": "e"}]
    writes = Writes()
    writes.add_rows(Statement(insert_sql(dead_letter, rows[0])), rows)
    writes.notify(Channel.OUTPUT)
    for holds in (False, True):
        assert await writes.run_if(database, guard, holds=holds) is holds
        assert await database.rows("SELECT count(*) FROM dead_letter") == [(int(holds),)]

    writes.add(Statement("DELETE FROM dead_letter"))
    with pytest.raises(TypeError, match="no guard can stop"):
        await writes.run_if(database, guard, holds=False)


async def test_a_transaction_commits_with_its_last_statement_or_not_at_all(database):
    await database.run("CREATE TABLE t (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    async def insert(first, last):
        async with database.transaction() as session:
            await sql.run(session, f"INSERT INTO t VALUES ({first})")
            session.commit_with_next()
            await sql.run(session, f"INSERT INTO t VALUES ({last})")

    for last in ("1 / 0", "no_such_column", "1"):
        with pytest.raises(psycopg.Error):
            await insert(1, last)
    # This fails only as it commits.
    with pytest.raises(psycopg.errors.UniqueViolation):
        await database.run("INSERT INTO t VALUES (5), (5)")
    await insert(2, 3)
    assert await database.rows("SELECT n FROM t ORDER BY n") == [(2,), (3,)]
