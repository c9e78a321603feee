from pathlib import Path

import psycopg
import pytest

from slotwise.db.migrate import migrate
from slotwise.tasks.store.rates import Rates, rates_of
from slotwise.v1.task_pb2 import Attempt
from tests.support.databases import scratch_database


def test_old_attempts_are_billed_for_all_that_they_reserved_and_used(postgres_url):
    attempt = Attempt(peak_memory_bytes=2**30, end_time={"seconds": 100}, cpu_time={"seconds": 50})
    attempt.allocation.hosts.add(resources={"slots": 4, "mem": 4096, "gpu": 2})
    attempt.allocation.shared["vcs"] = 3
    with scratch_database(postgres_url) as (_, url):
        with psycopg.connect(url) as connection:
            connection.execute(Path(__file__).with_name("schema-0001.sql").read_bytes())
            connection.execute(
                "UPDATE public.attempt "
                "SET detail = %s, slots = 4, started_at = ended_at - interval '100 s'",
                [attempt.SerializeToString()],
            )
        migrate(url)
        with psycopg.connect(url) as connection:
            query = f"SELECT namespace, licences, {', '.join(Rates._fields)} FROM attempt"
            rows = connection.execute(query).fetchall()
    assert rows
    for namespace, licences, *rates in rows:
        assert (namespace, licences) == ("default", {"vcs": 3})
        assert rates == pytest.approx(list(rates_of(attempt)))
