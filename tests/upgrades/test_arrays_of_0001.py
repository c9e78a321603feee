"""Schema 0001 could leave an array half changed, and kept only the name given for a queue."""

from pathlib import Path

import psycopg

from slotwise.common.ids import parse_task_id
from slotwise.db.migrate import migrate
from tests.support.databases import scratch_database
from tests.support.farm import running_farm
from tests.support.waiting import wait_until
from tests.upgrades.test_upgrades import SETTINGS

ARRAY, LEFT_BEHIND, CHANGED_ALONE = map(parse_task_id, ("5", "5[1]", "5[2]"))

# The array was released, and moved to priority 150. Only then was 5[2] held and moved again.
HALF_CHANGED = f"""
    UPDATE public.task_to_run SET priority = 150, state = 'WAITING',
        queued_at = queued_at + '1 min', array_counts = '{{"WAITING": 2}}' WHERE key = {ARRAY};
    UPDATE public.task_to_run SET state = 'WAITING', held = true, reservation_id = NULL,
        secret = NULL WHERE key IN ({LEFT_BEHIND}, {CHANGED_ALONE});
    UPDATE public.task_to_run SET priority = 120, queued_at = queued_at + '2 min'
    WHERE key = {CHANGED_ALONE};
    UPDATE public.pool SET farm_text = farm_text
        || 'namespaces: {{default: {{queues: {{default: batch}}}}}}'
"""


def test_a_change_that_was_cut_off_is_finished_and_real_queues_are_found(postgres_url):
    with scratch_database(postgres_url) as (_, url):
        with psycopg.connect(url) as connection:
            connection.execute(Path(__file__).with_name("schema-0001.sql").read_bytes())
            connection.execute(HALF_CHANGED)
        migrate(url)

        with running_farm(url, bots=0, settings=SETTINGS) as farm:
            wait_until(lambda: not farm.sql("SELECT FROM push_queue"))
            rows = farm.sql(
                "SELECT held, priority, queue FROM task_to_run WHERE key IN (%s, %s) ORDER BY key",
                LEFT_BEHIND,
                CHANGED_ALONE,
            )
            assert rows == [(False, 150, "batch"), (True, 120, "batch")]
            farm.cli("check")
