"""A connection that breaks gives its caller an error, and leaves nothing in the log."""

import asyncio

import pytest
from sqlalchemy import text

from slotwise.db.database import OUTAGE_ERRORS
from slotwise.db.statements import Query


async def test_a_report_that_is_cut_off_between_two_pages_logs_no_traceback(database, caplog):
    with pytest.raises(OUTAGE_ERRORS):
        async with database.reporting() as connection:
            pid = await connection.scalar(text("SELECT pg_backend_pid()"))
            async with connection.stream(text("SELECT generate_series(1, 10)")):
                await database.report(text(f"SELECT pg_terminate_backend({pid}, 60000)"))
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_cancel_in_the_middle_of_sending_is_only_a_cancel(database, caplog):
    length = Query(int, "SELECT length(%(data)b::bytea)")
    await database.fetch(length, data=b"")
    sending = asyncio.create_task(database.fetch(length, data=bytes(2**20)))
    await asyncio.sleep(0)
    sending.cancel()
    await asyncio.wait([sending])
    assert sending.cancelled()
    assert "TypeError" not in caplog.text
    assert await database.fetch(length, data=b"abc") == [3]
