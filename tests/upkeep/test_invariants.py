import asyncio

from slotwise.common.ids import parse_task_id
from slotwise.tasks.store.invariants import MAX_VIOLATIONS, check
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.arrays import apply_to_task
from slotwise.tasks.transitions.hold import release
from slotwise.v1.task_pb2 import Attempt, Dependency, OutputChunk

ONE_STATE = "every task is either unfinished or has a result"
BELONGS = "every row belongs to a task"
NEEDS = "a task has what its state needs"
COUNTS = "an array's counts match its elements"
SUSPENDED = "an array counts its suspended elements"
ARRAY_ENDS = "an array ends with its last element"
CATCH_UP = "an array's elements catch up with it"
SIZE = "an array has as many elements as were asked for"
NUMBERED = "attempts are numbered from 1 without gaps"
RAN = "a task that ran has an attempt"
OUTPUT = "output belongs to an attempt and has no gaps"
MET = "no task is queued before its dependencies are met"
WOKEN = "a blocked task will be woken"

LIVE = "UPDATE task_to_run SET {} WHERE key = $key"
RESULT = "UPDATE task_result SET {} WHERE key = $key"

# The invariant, the task that it should name, and the damage.
BREAKS = [
    (ONE_STATE, "pending", "DELETE FROM task_to_run WHERE key = $key"),
    (ONE_STATE, "pending", "INSERT INTO task_result VALUES ($key, 'ERROR', 'default', 1, now())"),
    (ONE_STATE, "pending", LIVE.format("state = 'FAILED'")),
    (ONE_STATE, "retried", RESULT.format("state = 'RUNNING'")),
    (BELONGS, "retried", "DELETE FROM task WHERE id << 25 = $key"),
    (NEEDS, "pending", LIVE.format("reservation_id = NULL")),
    (NEEDS, "pending", LIVE.format("cancel_requested = true")),
    (NEEDS, "running", LIVE.format("claims = NULL")),
    (NEEDS, "blocked", LIVE.format("blocked = false")),
    (NEEDS, "blocked", LIVE.format("secret = 'x'")),
    (COUNTS, "array", "DELETE FROM task_to_run WHERE key = $key + 2"),
    (COUNTS, "array", "UPDATE task_to_run SET state = 'RUNNING' WHERE key = $key + 2"),
    (NEEDS, "pending", LIVE.format("suspended = 1")),
    (SUSPENDED, "array", LIVE.format("suspended = 1")),
    (CATCH_UP, "element", LIVE.format("time_limit_ms = 7")),
    (ARRAY_ENDS, "array", LIVE.format("""array_counts = '{"FAILED": 3}'""")),
    (ARRAY_ENDS, "ended array", RESULT.format("""array_counts = '{"PENDING": 2}'""")),
    (CATCH_UP, "huge", "DELETE FROM push_queue WHERE kind = 'expand'"),
    (CATCH_UP, "element", "UPDATE task_to_run SET cancel_requested = true WHERE key = $key - 2"),
    (CATCH_UP, "element", LIVE.format("priority = 7")),
    (CATCH_UP, "element", LIVE.format("queue = 'other'")),
    (CATCH_UP, "element", "UPDATE task_to_run SET held = true WHERE key = $key - 2"),
    (CATCH_UP, "left held", "DELETE FROM push_queue WHERE kind = 'align'"),
    (SIZE, "huge", LIVE.format("""array_counts = '{"PENDING": 499, "UNMADE": 7}'""")),
    (NUMBERED, "retried", "DELETE FROM attempt WHERE key = $key AND number = 1"),
    (NUMBERED, "running", LIVE.format("attempts = 2")),
    (RAN, "ended element", RESULT.format("state = 'SUCCEEDED'")),
    (OUTPUT, "retried", "DELETE FROM output WHERE sequence = 0"),
    (OUTPUT, "pending", "INSERT INTO output VALUES ($key, 1, 0, 0, 1, 'x')"),
    (MET, "blocked", LIVE.format("blocked = false")),
    (WOKEN, "blocked", "UPDATE dependency SET met = true WHERE task_key = $key"),
    (WOKEN, "blocked", "UPDATE dependency SET met = false WHERE task_key = $key"),
    (WOKEN, "blocked", "UPDATE task_to_run SET watched = false"),
    (WOKEN, "about to wake", "DELETE FROM push_queue WHERE kind = 'resolve'"),
]


async def violations(database):
    return {name: found for name, found in (await check(database)).items() if found}


async def one_of_everything(pipeline):
    ids = {"pending": await pipeline.submit(), "array": await pipeline.submit(array="1-3")}
    ids["element"] = f"{ids['array']}[1]"
    ids["running"], reservation = await pipeline.place()
    await pipeline.claim(reservation)
    ids["blocked"] = await pipeline.submit(after=[Dependency(id=ids["running"])])
    ids["ended array"] = await pipeline.submit(array="1-2")
    await pipeline.call("CancelTask", ids["ended array"])
    ids["ended element"] = f"{ids['ended array']}[1]"
    ids["retried"] = await pipeline.submit(retries=1)
    ids["about to wake"] = await pipeline.submit(after=[Dependency(id=ids["retried"])])
    chunks = [OutputChunk(stream=OutputChunk.STDOUT, data=b"x", sequence=n) for n in range(2)]
    for state in (Attempt.FAILED, Attempt.SUCCEEDED):
        await pipeline.drain()
        attempt = await pipeline.claim(pipeline.backend.of(ids["retried"])[-1])
        await pipeline.report(attempt, state, chunks)
    held = await pipeline.submit(array="1-2", hold=True)
    ids["left held"] = f"{held}[1]"
    await apply_to_task(TaskStore(pipeline.database), parse_task_id(held), release)
    ids["huge"] = await pipeline.submit(array="1-1000000")
    await pipeline.submit(after=[Dependency(id=f"{ids['huge']}[999999]")])
    return ids


async def test_each_invariant_names_the_task_that_breaks_it(pipeline):
    database = pipeline.database
    ids = await one_of_everything(pipeline)
    assert await violations(database) == {}
    assert {name for name, _, _ in BREAKS} == (await check(database)).keys()
    columns = "kind, urgency, pool, task_key"
    tables = dict.fromkeys(["task", "task_to_run", "task_result", "attempt", "output"], "*")
    tables |= {"dependency": "*", "push_queue": columns}
    for table, kept in tables.items():
        await database.run(f"CREATE TABLE sound_{table} AS SELECT {kept} FROM {table}")

    for name, role, damage in BREAKS:
        await database.run(damage.replace("$key", f"{parse_task_id(ids[role])}::bigint"))

        found = (await check(database))[name]

        assert any(one.startswith(f"task {ids[role]}: ") for one in found), (name, damage, found)
        (table,) = tables.keys() & damage.split()
        target = f"{table} ({columns})" if table == "push_queue" else table
        await database.run(f"DELETE FROM {table}")
        await database.run(f"INSERT INTO {target} SELECT * FROM sound_{table}")
    assert await violations(database) == {}


async def test_only_the_first_violations_are_listed(pipeline):
    await pipeline.submit(array="1-100")
    await pipeline.database.run("UPDATE task_to_run SET secret = NULL")

    assert len((await check(pipeline.database))[NEEDS]) == MAX_VIOLATIONS


async def test_a_busy_farm_raises_no_alarm(pipeline):
    async def churn():
        for _ in range(2):
            first = await pipeline.submit()
            array = await pipeline.submit(array="1-2600", after=[Dependency(id=first)])
            after = [Dependency(id=f"{array}[2600]", condition=Dependency.ANY)]
            last = await pipeline.submit(array="1-600", after=after)
            await pipeline.call("CancelTask", first)
            await pipeline.call("WaitTask", array)
            await pipeline.call("CancelTask", last)

    async with pipeline.working():
        churning = asyncio.create_task(churn())
        while not churning.done():
            assert await violations(pipeline.database) == {}
        await churning
