"""In schema 0001, each row of the push queue was one item."""

from pathlib import Path

import psycopg

from slotwise.db.database import Database
from slotwise.db.migrate import migrate
from slotwise.pushqueue.store.leases import Settlement, exchange
from tests.support.databases import scratch_database

QUEUE_AGAIN = """
    INSERT INTO public.push_queue (kind, urgency, pool, task_key, reservation_id, body)
    SELECT 'enqueue', 200, pool, key, reservation_id, reservation_id::bytea FROM public.task_to_run
    WHERE state = 'PENDING' AND array_counts IS NULL RETURNING task_key, reservation_id, body
"""


async def test_a_worker_takes_the_items_that_were_waiting(postgres_url):
    with scratch_database(postgres_url) as (_, url):
        with psycopg.connect(url) as connection:
            connection.execute(Path(__file__).with_name("schema-0001.sql").read_bytes())
            stored = connection.execute(QUEUE_AGAIN).fetchall()
        migrate(url)
        database = Database(url)
        items = await exchange(database, Settlement(), batch_size=100)
        await database.close()

    assert stored
    assert [(one.task_key, one.reservation_id, one.body) for one in items if one.reapable] == stored
