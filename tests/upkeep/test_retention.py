import asyncio
import hashlib
from itertools import pairwise
from types import SimpleNamespace

import grpc
import pytest

from slotwise.common.ids import parse_task_id
from slotwise.db.bulk import integers
from slotwise.dispatch import retention
from slotwise.tasks.store import reuse
from slotwise.tasks.store.invariants import check
from slotwise.tasks.store.retention import LOCK_OLD_TASKS, PURGE, PURGE_ROWS
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Attempt, Dependency, OutputChunk
from tests.support.queueing import rows_read
from tests.support.waiting import eventually

DAY = 86400
TABLES = ("task", "task_result", "attempt", "output", "dependency", "task_file", "purge")


async def count(database, *tables):
    return sum([(await database.rows(f"SELECT count(*) FROM {one}"))[0][0] for one in tables])


async def let_days_pass(database, days):
    for table, column in [
        ("task", "created_at"),
        ("task_result", "ended_at"),
        ("dead_letter", "created_at"),
        ("file", "touched_at"),
    ]:
        await database.run(f"UPDATE {table} SET {column} = {column} - interval '{days} days'")


async def one_pass(database, after_each_step=None):
    for chore in retention.chores(TaskStore(database), 90 * DAY):
        position, rest_seconds = 0, 0
        while rest_seconds < chore.interval_seconds:
            position, rest_seconds = await chore.step(position)
            if after_each_step:
                await after_each_step()


async def run(pipeline, task_id):
    await pipeline.drain()
    attempt = await pipeline.claim(pipeline.backend.of(task_id)[-1])
    await pipeline.report(attempt, chunks=[OutputChunk(stream=OutputChunk.STDOUT, data=b"hi")])
    await pipeline.drain()
    return task_id


async def kept(database):
    return [str(row[0]) for row in await database.rows("SELECT id FROM task ORDER BY id")]


async def store_file(database, name, size_bytes=1):
    sha256 = hashlib.sha256(name.encode()).hexdigest()
    await database.run("INSERT INTO file (sha256, size_bytes) VALUES (%s, %s)", sha256, size_bytes)
    return sha256


async def test_an_old_task_goes_with_all_that_it_left(pipeline):
    database = pipeline.database
    first = await run(pipeline, await pipeline.submit())
    await run(pipeline, await pipeline.submit(after=[Dependency(id=first)]))
    sha256 = await store_file(database, "input")
    await database.run("INSERT INTO task_file VALUES (%s, %s)", int(first), sha256)
    await let_days_pass(database, 89)
    await one_pass(database)
    assert await count(database, *TABLES, "file") == 9

    await let_days_pass(database, 2)
    await one_pass(database)

    assert await count(database, *TABLES, "file") == 0
    with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
        await pipeline.get(first)


@pytest.mark.parametrize(("array", "suffix"), [("", ""), ("1", "[1]")])
async def test_only_the_last_attempt_is_in_the_result_and_both_stay_billed(pipeline, array, suffix):
    database = pipeline.database
    task_id = await pipeline.submit(array=array, retries=1) + suffix
    await pipeline.drain()
    await pipeline.report(await pipeline.claim(pipeline.backend.of(task_id)[-1]), Attempt.FAILED)
    await run(pipeline, task_id)
    assert await database.rows("SELECT number FROM attempt") == [(1,)]
    assert await database.rows("SELECT number FROM ended_attempt ORDER BY 1") == [(1,), (2,)]

    await let_days_pass(database, 100)
    await one_pass(database)

    assert await count(database, "ended_attempt") == 0
    assert await database.rows("SELECT sum(attempts) FROM past_use") == [(2,)]


async def test_age_counts_from_the_end_and_survivors_hide_nothing(pipeline):
    database = pipeline.database
    await database.run(
        "INSERT INTO task (id, user_name, pool, namespace, created_at, spec) "
        "SELECT nextval('task_id_seq'), 'ada', 'default', 'default', now(), '' "
        f"FROM generate_series(1, {retention.PAGE_SIZE + 1})"
    )
    unfinished, ended_lately = await pipeline.submit(), await pipeline.submit()
    old = await run(pipeline, await pipeline.submit())
    await let_days_pass(database, 100)
    await run(pipeline, ended_lately)

    await one_pass(database)

    assert {unfinished, ended_lately, old} & set(await kept(database)) == {unfinished, ended_lately}


@pytest.mark.parametrize("suffix", ["", "[1]"])
async def test_a_task_is_kept_while_a_live_one_depends_on_it(pipeline, suffix):
    database = pipeline.database
    awaited = await pipeline.submit(array="1")
    await run(pipeline, f"{awaited}[1]")
    dependant = await pipeline.submit(after=[Dependency(id=awaited + suffix)], hold=True)
    await let_days_pass(database, 100)

    await one_pass(database)
    assert await kept(database) == [awaited, dependant]

    await pipeline.call("CancelTask", dependant)
    await one_pass(database)
    assert await kept(database) == [dependant]


async def test_a_dependant_admitted_just_as_its_task_was_deleted_does_not_wait_for_ever(pipeline):
    database = pipeline.database
    awaited = await run(pipeline, await pipeline.submit())
    dependant = await pipeline.submit(after=[Dependency(id=awaited, condition="FAILURE")])
    await database.run("DELETE FROM task WHERE id = %s", int(awaited))
    await database.run("DELETE FROM task_result WHERE key = %s::bigint", parse_task_id(awaited))

    await pipeline.drain()

    assert await pipeline.state(dependant) == "SKIPPED"


async def test_a_task_that_is_being_reused_is_passed_over(pipeline):
    database = pipeline.database
    source, _ = [await run(pipeline, await pipeline.submit()) for _ in range(2)]
    await database.run("INSERT INTO reuse VALUES (%s::bigint, 'same')", parse_task_id(source))
    await let_days_pass(database, 100)

    async with database.transaction() as reusing:
        assert await reuse.find_successes(SimpleNamespace(connection=reusing), ["same"])
        await asyncio.wait_for(one_pass(database), 60)

    assert await kept(database) == [source]


async def test_a_big_array_goes_in_small_steps_with_the_invariants_holding(pipeline):
    database = pipeline.database
    array = await pipeline.submit(array=f"1-{2 * PURGE_ROWS + 100}")
    await run(pipeline, f"{array}[1]")
    await pipeline.call("CancelTask", array)
    await let_days_pass(database, 100)
    sizes = [await count(database, "task_result")]

    async def look():
        sizes.append(await count(database, "task_result"))
        assert not any((await check(database)).values())

    await one_pass(database, look)

    assert max(a - b for a, b in pairwise(sizes)) == PURGE_ROWS
    assert await count(database, *TABLES) == 0


async def test_no_step_reads_much_more_than_it_may_delete(database):
    statements = [(LOCK_OLD_TASKS.sql, 90.0 * DAY, 0)]
    statements += [(query.sql, integers([1, 2])) for query in PURGE.values()]
    await database.run("ANALYZE")
    for statement in statements:
        await database.run(*statement)
    await database.run(
        "WITH numbers AS (SELECT generate_series(1::bigint, 20000) AS n), "
        "tasks AS (INSERT INTO task (id, user_name, pool, namespace, created_at, spec) "
        "SELECT n, 'ada', 'default', 'default', now(), '' FROM numbers) "
        "INSERT INTO task_result "
        "SELECT (1 << 25) + n, 'SUCCEEDED', 'default', 1, now() FROM numbers"
    )

    idle, *purges = [await rows_read(database, *statement) for statement in statements]

    assert idle <= retention.PAGE_SIZE
    assert PURGE_ROWS <= max(purges) <= 2 * PURGE_ROWS


async def test_a_file_goes_once_it_is_unused_and_untouched_for_a_day(database):
    named = await store_file(database, "named")
    await database.run("INSERT INTO task_file VALUES (1, %s)", named)
    for number in range(5):
        await store_file(database, f"unused {number}", size_bytes=40 * 2**20)
    await let_days_pass(database, 2)
    fresh = await store_file(database, "fresh")
    await database.run("INSERT INTO upload (written_at) VALUES (now() - interval '1 day')")

    await one_pass(database)

    assert {row[0] for row in await database.rows("SELECT sha256 FROM file")} == {named, fresh}
    assert await count(database, "upload") == 0


async def test_a_running_worker_deletes_old_tasks_and_dead_letters(pipeline):
    database = pipeline.database
    bury = "INSERT INTO dead_letter (kind, urgency, pool, error) VALUES ('enqueue', 0, 'p', %s)"
    await run(pipeline, await pipeline.submit())
    await database.run(bury, "old")
    await let_days_pass(database, 3)
    await database.run(bury, "new")

    async def only_the_new_letter_is_left():
        return await count(database, *TABLES, "dead_letter") == 1

    async with pipeline.working(retention=2 * DAY):
        await eventually(only_the_new_letter_is_left)
    assert await database.rows("SELECT error FROM dead_letter") == [("new",)]
