"""Within a lane, one user's backlog holds up no other user."""

from collections import Counter

from slotwise.pushqueue.items import cancel_item, enqueue_item
from slotwise.pushqueue.store.leases import Settlement, exchange
from tests.api.support import Service, requests, task
from tests.support.pipeline import ScriptedBackend, open_pipeline
from tests.support.queueing import push_items


async def push_for(database, user, count, body=b"x"):
    items = [enqueue_item("default", key, user, 100, False, body) for key in range(count)]
    await push_items(database, [item | {"user_name": user} for item in items])


async def taken(database):
    items = await exchange(database, Settlement(), batch_size=128, lease_seconds=60)
    return Counter(item.reservation_id for item in items)


async def test_backlogs_split_a_batch_and_a_few_items_come_on_top(database):
    cancels = [cancel_item("default", key, "hog", running=True) for key in range(1000)]
    await push_items(database, [item | {"user_name": "hog"} for item in cancels])
    assert await taken(database) == {"hog": 128}
    await push_for(database, "ada", 2)
    assert await taken(database) == {"hog": 128, "ada": 2}
    await push_for(database, "bob", 1000)
    assert await taken(database) == {"hog": 64, "bob": 64}


async def test_large_items_come_a_megabyte_at_a_time(database):
    await push_for(database, "hog", 100, b"x" * 2**16)
    await push_for(database, "ada", 1)
    assert await taken(database) == {"hog": 16, "ada": 1}


async def test_a_task_is_dispatched_in_the_first_batch_behind_another_users_backlog(database):
    async with ScriptedBackend().serving() as backend, open_pipeline(database, backend) as pipeline:
        service = Service(pipeline, pipeline.admin_secret)
        await service.BatchEnqueueTasks(requests=requests(task(priority=0)) * 1500)
        late = await (await service.user("ada")).EnqueueTask(task=task())
        await pipeline.step()
        assert backend.of(late.id)
