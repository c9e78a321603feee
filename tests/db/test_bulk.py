from slotwise.db.bulk import Writes, insert_sql
from slotwise.db.schema.pushqueue import dead_letter
from slotwise.db.statements import Statement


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
