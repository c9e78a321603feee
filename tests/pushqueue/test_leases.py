import asyncio

import pytest

from slotwise.common.ids import task_key
from slotwise.db.notifications import Channel, Listener
from slotwise.pushqueue.items import (
    Kind,
    cancel_item,
    dependency_item,
    enqueue_item,
    reconcile_item,
)
from slotwise.pushqueue.store import dead_letters
from slotwise.pushqueue.store.leases import Settlement, end_backoffs, exchange
from tests.support import sql
from tests.support.queueing import push_items, queued
from tests.support.waiting import eventually

BODY = b"\x00body" * 1000


def enqueue(name, pool="default", priority=100, in_array=False):
    """An item that is too large to share a row."""
    return enqueue_item(pool, task_key(1), name, priority, in_array, BODY)


async def take(database, settlement=None, batch_size=100, lease_seconds=600, **options):
    return await exchange(
        database,
        settlement or Settlement(),
        batch_size=batch_size,
        lease_seconds=lease_seconds,
        **options,
    )


def names(items):
    return [item.reservation_id for item in items]


async def test_cancels_and_urgent_tasks_go_ahead_of_an_earlier_array(database):
    await push_items(database, [enqueue(f"element-{n}", in_array=True) for n in range(50)])
    await push_items(database, [enqueue("lazy", priority=101), enqueue("single")])
    await push_items(database, [enqueue("urgent", priority=-5), reconcile_item("default", "ended")])
    await push_items(database, [cancel_item("default", 1, "cancel", running=True)])

    assert names(await take(database, batch_size=6)) == [
        *("cancel", "ended", "urgent", "single"),
        *("element-0", "element-1"),
    ]


async def test_each_open_lane_gives_a_batch(database):
    await push_items(database, [enqueue(f"{pool}{n}", pool) for pool in "abc" for n in range(3)])
    await push_items(database, [dependency_item(Kind.WAKE, "b", 1)])

    items = await take(database, batch_size=2, closed_lanes=["b"])

    assert [(item.lane, item.reservation_id) for item in items] == [
        *(("", ""), ("a", "a0"), ("a", "a1"), ("c", "c0"), ("c", "c1"))
    ]


async def test_racing_workers_never_share_an_item(database):
    await push_items(database, [enqueue(str(n)) for n in range(600)])

    async def drain():
        seen = []
        while items := await take(database, batch_size=7):
            seen += names(items)
        return seen

    seen = await asyncio.gather(*(drain() for _ in range(5)))

    assert sorted(int(name) for part in seen for name in part) == list(range(600))


async def test_a_locked_item_is_passed_over_without_waiting(database):
    await push_items(database, [enqueue("locked"), enqueue("free")])
    async with database.transaction() as session:
        await sql.run(session, "SELECT FROM push_queue WHERE reservation_id = 'locked' FOR UPDATE")
        assert names(await take(database)) == ["free"]


async def test_an_item_returns_when_its_lease_ends_and_not_before(database):
    await push_items(database, [enqueue("long"), enqueue("short")])
    await take(database, batch_size=1)
    await take(database, batch_size=1, lease_seconds=0.05)

    (again,) = await eventually(lambda: take(database))

    assert (again.reservation_id, again.tries) == ("short", 2)


async def test_a_worker_that_lost_its_lease_cannot_cut_short_the_next(database):
    await push_items(database, [enqueue("one")])
    (stale,) = await take(database, lease_seconds=0)
    await take(database)

    settlement = Settlement()
    settlement.back_off(stale, 0)

    assert await take(database, settlement) == []


async def test_ending_backoffs_leaves_leases_alone(database):
    await push_items(database, [enqueue("failed"), enqueue("under way")])
    failed, _ = await take(database)
    settlement = Settlement()
    settlement.back_off(failed, 600)
    assert await take(database, settlement) == []

    await end_backoffs(database)

    assert names(await take(database)) == ["failed"]


async def test_a_settlement_written_twice_makes_one_dead_letter(database):
    await push_items(database, [enqueue("done"), enqueue("dead")])
    done, dead = await take(database)
    settlement = Settlement()
    settlement.delete(done)
    settlement.bury(dead, "no \0 way'); --")

    await take(database, settlement)
    await take(database, settlement)

    (letter,) = await dead_letters.list_dead_letters(database, 10, None)
    assert (letter.kind, letter.pool, letter.task_id) == ("enqueue", "default", "1")
    assert letter.error == "no ? way'); --"
    assert await queued(database) == []


@pytest.fixture
async def letters(database):
    await push_items(database, [enqueue(str(n)) for n in range(5)])
    settlement = Settlement()
    for item in await take(database):
        settlement.bury(item, item.reservation_id)
    await take(database, settlement)
    return await dead_letters.list_dead_letters(database, 10, None)


async def test_dead_letters_are_listed_newest_first_in_pages(database, letters):
    page = await dead_letters.list_dead_letters(database, 2, letters[1].id)

    assert [letter.error for letter in letters] == list("43210")
    assert page == letters[2:4]


async def test_a_requeued_dead_letter_is_the_same_item_and_wakes_workers(database, letters):
    wakes = []
    listener = Listener(database.url)
    listener.subscribe(Channel.PUSH_QUEUE, lambda: wakes.append(1))
    listening = asyncio.create_task(listener.run())
    await eventually(lambda: wakes)

    await dead_letters.requeue_dead_letter(database, letters[0].id)
    await dead_letters.requeue_dead_letter(database, letters[0].id)

    await eventually(lambda: len(wakes) > 1)
    listening.cancel()
    (item,) = await take(database)
    assert (item.reservation_id, item.body, item.tries) == ("4", BODY, 1)
    assert await dead_letters.get_dead_letter(database, letters[0].id) is None


async def test_a_deleted_dead_letter_is_gone(database, letters):
    assert (await dead_letters.get_dead_letter(database, letters[0].id)).task_key == task_key(1)

    await dead_letters.delete_dead_letter(database, letters[0].id)

    assert await dead_letters.list_dead_letters(database, 10, None) == letters[1:]
