"""Tasks pass through while a snapshot is open: `python -m tests.faults.old_snapshot`."""

import argparse
import math
import time

import psycopg

from slotwise.client import TaskSpec
from tests.faults.database import running_servers
from tests.support.farm import running_farm
from tests.support.waiting import wait_until

FEWEST_TASKS = 2500
"""Fewer would leave too few dead rows for vacuum to bother with."""
_STEPS = 10


def pass_tasks(farm, count):
    """Returns how many a second."""
    client, began = farm.client(), time.monotonic()
    array = client.wait(client.submit(TaskSpec(["true"], cwd="/", array=f"1-{count}")))
    assert dict(array.array_counts).get("SUCCEEDED") == count, array.array_counts
    return count / (time.monotonic() - began)


def snapshot_warnings(farm):
    return [line for line in farm.cli("status").stderr.splitlines() if "snapshot" in line]


def dead_rows(farm):
    query = "SELECT n_dead_tup FROM pg_stat_user_tables WHERE relname = 'task_to_run'"
    return farm.sql(query)[0][0]


def hold_a_snapshot(farm, tasks):
    """Requires every task to succeed, `status` to name the cause, and both to clear unaided."""
    step = math.ceil(tasks / _STEPS)
    print(f"before: {pass_tasks(farm, step):,.0f} tasks a second")
    with psycopg.connect(farm.database_url) as holder:
        holder.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        holder.execute("SELECT count(*) FROM task_to_run")
        for done in range(step, tasks + step, step):
            rate = pass_tasks(farm, step)
            print(f"held for {done:,} tasks: {rate:,.0f} a second, {dead_rows(farm):,} dead rows")

        def warned():
            # The warning counts transactions, and a few big batches make few.
            farm.client().wait_all([farm.client().submit(["true"]) for _ in range(20)])
            return snapshot_warnings(farm)

        (warning,) = wait_until(warned)
        assert f"process {holder.info.backend_pid} " in warning
        print(warning.strip())
        wait_until(lambda: dead_rows(farm) >= FEWEST_TASKS)
        piled_up = dead_rows(farm)
    released = time.monotonic()
    wait_until(lambda: dead_rows(farm) < piled_up / 2, timeout=120)
    print(f"vacuumed {time.monotonic() - released:.0f} s after its release")
    assert not snapshot_warnings(farm)
    print(f"after: {pass_tasks(farm, step):,.0f} tasks a second")
    farm.cli("check")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.old_snapshot")
    parser.add_argument("--tasks", type=int, default=200_000, help="by default %(default)s")
    tasks = parser.parse_args().tasks
    if tasks < FEWEST_TASKS:
        parser.error(f"--tasks must be {FEWEST_TASKS} or more")
    with running_servers() as (postgres, _), running_farm(postgres.url, bots=2) as farm:
        hold_a_snapshot(farm, tasks)


if __name__ == "__main__":
    main()
