"""A commit's items share rows, and each still meets its own fate."""

from slotwise.common.ids import task_key
from slotwise.dispatch.store import UNFINISHED
from slotwise.pushqueue.items import FORCE, cancel_item, enqueue_item, reconcile_item
from slotwise.pushqueue.store.bundles import to_rows
from slotwise.pushqueue.store.dead_letters import list_dead_letters, requeue_dead_letter
from slotwise.pushqueue.store.leases import Settlement, end_backoffs, exchange
from slotwise.tasks.store.status import push_queue_totals
from tests.api.support import Service, requests, task
from tests.support.pipeline import open_pipeline
from tests.support.queueing import push_items, queued


def enqueue(number, pool="default", priority=100, body=None):
    body = b"\0" * (number % 3) + b"body %d" % number if body is None else body
    return enqueue_item(pool, task_key(number), f"r{number}", priority, False, body)


async def take(database, settlement=None, batch_size=500):
    settlement = settlement or Settlement()
    return await exchange(database, settlement, batch_size=batch_size, lease_seconds=600)


def contents(items):
    return [(item.task_key, item.reservation_id, item.body) for item in items]


def test_only_like_items_of_neighbours_share_a_row_and_it_stays_small():
    unlike = [
        enqueue(2, pool="other"),
        enqueue(3, priority=1),
        enqueue(4) | {"user_name": "ada"},
        enqueue(5) | {"kind": "retime"},
        enqueue(64),
        reconcile_item("default", "r7"),
    ]
    bundle, *rest = to_rows([enqueue(1), *unlike, enqueue(63)])
    assert (bundle["reservation_ids"], rest) == (["r1", "r63"], unlike)

    rows = to_rows([enqueue(number, body=b"x" * 2000) for number in range(9)])
    assert [len(row["task_keys"]) for row in rows] == [3, 3, 3]


async def test_bundled_items_come_out_as_they_went_in_and_leave_together(database):
    cancels = [cancel_item("default", key, f"c{key}", True, force=key == 2) for key in (1, 2, 3)]
    enqueues = [enqueue(number) for number in range(1, 201)]
    await push_items(database, enqueues + cancels)
    assert await database.rows("SELECT count(*) FROM push_queue") == [(5,)]
    assert (await push_queue_totals(database)).items == 203

    items = await take(database)

    assert contents(items[:3]) == [(1, "c1", b""), (2, "c2", FORCE), (3, "c3", b"")]
    assert contents(items[3:]) == [
        (e["task_key"], e["reservation_id"], e["body"]) for e in enqueues
    ]
    settlement = Settlement()
    for item in items:
        settlement.delete(item)
    await take(database, settlement)
    assert await queued(database) == []


async def test_a_batch_locks_no_bundle_that_it_does_not_take(database):
    await push_items(database, [enqueue(number) for number in range(64, 640)])

    assert len(await take(database, batch_size=100)) == 128
    untouched = "SELECT count(*) FROM push_queue WHERE tries = 0 AND xmax = 0"
    assert await database.rows(untouched) == [(7,)]


async def test_items_that_fail_become_rows_and_dead_letters_of_their_own(database):
    await push_items(database, [enqueue(number) | {"user_name": "ada"} for number in range(1, 6)])
    ((created_at,),) = await database.rows("SELECT created_at FROM push_queue")
    done, failed, dead, *_still_leased = await take(database)
    settlement = Settlement()
    settlement.delete(done)
    settlement.back_off(failed, 600)
    settlement.bury(dead, "no")
    assert await take(database, settlement) == await take(database, settlement) == []

    rows = "SELECT reservation_id, user_name, created_at FROM push_queue ORDER BY id"
    assert await database.rows(rows) == [(name, "ada", created_at) for name in ("r2", "r4", "r5")]
    (letter,) = await list_dead_letters(database, 9)
    assert (letter.task_id, letter.error) == ("3", "no")

    await end_backoffs(database)
    await requeue_dead_letter(database, letter.id)
    again = await take(database)
    assert contents(again) == contents([failed, dead])
    assert [item.tries for item in again] == [2, 1]


async def test_the_sweeper_and_the_worker_tell_a_bundles_tasks_apart(database):
    async with open_pipeline(database) as pipeline:
        service = Service(pipeline, pipeline.admin_secret)
        await service.BatchEnqueueTasks(requests=requests(task(array="1-70"), *[task()] * 70))
        replaced = [task_key(1, 66), task_key(66)]
        await database.run(
            "UPDATE task_to_run SET reservation_id = 'new' WHERE key = ANY(%s::bigint[])", replaced
        )

        visited = await database.fetch(UNFINISHED, after=task_key(1), most=500)
        items = await take(database)

    assert len(visited) == len(items) == 140
    assert [one.key for one in visited if not one.has_item] == replaced
    assert sorted(item.task_key for item in items if not item.reapable) == replaced
