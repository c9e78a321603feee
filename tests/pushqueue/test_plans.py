"""The hot statements read about as many rows as they change, however long the queue is."""

import json

import pytest

from slotwise.db.bulk import integers
from slotwise.dispatch.store import UNFINISHED
from slotwise.pushqueue.store.leases import EXCHANGE, HURRY, POSTPONE
from tests.support.queueing import rows_read

BACKLOG = 20_000
BATCH = 50


@pytest.mark.parametrize("planned", ["while empty", "after analyze"])
async def test_no_statement_walks_the_backlog(database, planned):
    ids = range(BACKLOG - BATCH, BACKLOG)
    statements = {
        "take": (EXCHANGE.sql, integers(ids), 10.0, BATCH, ["closed"]),
        "postpone": (POSTPONE.sql, json.dumps(dict.fromkeys(ids, (0, 1, True))), integers(ids)),
        "hurry": (HURRY.sql,),
        "sweep": (UNFINISHED.sql, BACKLOG // 2, BATCH),
    }
    await database.run("ALTER TABLE push_queue SET (autovacuum_enabled = false)")
    await database.run("ANALYZE push_queue, task_to_run")
    for statement in statements.values():
        await database.run(*statement)
    await database.run(
        """
        WITH items AS (
            INSERT INTO push_queue (kind, urgency, pool, task_key, reservation_id)
            SELECT 'enqueue', 201, (ARRAY['closed', 'open'])[mod(n, 2) + 1], n, n::text
            FROM generate_series(1, %s::integer) AS n RETURNING *
        )
        INSERT INTO task_to_run (
            key, state, user_name, pool, queue, priority, to_run_id, slice_index, reservation_id,
            attempts, retries_used, resubmits, backoffs, held, blocked, watched, cancel_requested
        )
        SELECT task_key, 'PENDING', 'ada', pool, 'default', 100, 1, 0, reservation_id,
            0, 0, 0, 0, false, false, false, false
        FROM items
        """,
        BACKLOG,
    )
    if planned == "after analyze":
        await database.run("ANALYZE push_queue, task_to_run")

    read = {name: await rows_read(database, *one) for name, one in statements.items()}

    assert BATCH <= read["take"] < 6 * BATCH, read
    assert BATCH <= read["postpone"] < 2 * BATCH, read
    assert BATCH <= read["sweep"] < 4 * BATCH, read
    assert read["hurry"] < 2 * BATCH, read
