"""A connection that breaks gives its caller an error, and leaves nothing in the log."""

import pytest
from sqlalchemy import text

from slotwise.db.database import OUTAGE_ERRORS


async def test_a_report_that_is_cut_off_between_two_pages_logs_no_traceback(database, caplog):
    with pytest.raises(OUTAGE_ERRORS):
        async with database.reporting() as connection:
            pid = await connection.scalar(text("SELECT pg_backend_pid()"))
            async with connection.stream(text("SELECT generate_series(1, 10)")):
                await database.report(text(f"SELECT pg_terminate_backend({pid}, 60000)"))
    assert not [record for record in caplog.records if record.exc_info]
