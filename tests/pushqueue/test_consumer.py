import asyncio
from contextlib import asynccontextmanager

import psycopg
import pytest

from slotwise.db.notifications import Channel, Listener
from slotwise.pushqueue import consumer
from slotwise.pushqueue.consumer import Consumer, backoff_seconds
from slotwise.pushqueue.items import Kind, dependency_item, reconcile_item
from slotwise.pushqueue.outcomes import DONE, Outcome, Verdict
from slotwise.pushqueue.store.dead_letters import list_dead_letters
from slotwise.pushqueue.store.leases import Settlement, exchange
from tests.support.queueing import push_items, queued
from tests.support.waiting import eventually

NEVER = 3600
DOWN = Verdict(Outcome.TRANSIENT, "UNAVAILABLE", backend_down=True)


@asynccontextmanager
async def consuming(database, judge, lease_seconds=3 * NEVER, listen=True):
    """Yields the list of items handled so far."""
    seen = []

    async def handle(items):
        seen.extend(items)
        return [await judge(item) for item in items]

    listener, stop, connected = Listener(database.url), asyncio.Event(), asyncio.Event()
    running = asyncio.create_task(Consumer(database, listener, handle, lease_seconds).run(stop))
    listener.subscribe(Channel.POOLS, connected.set)
    if listen:
        listening = asyncio.create_task(listener.run())
        running.add_done_callback(lambda _: listening.cancel())
        await connected.wait()
    try:
        yield seen
    finally:
        stop.set()
        await running


async def succeed(item):
    return DONE


async def hang(item):
    await asyncio.Event().wait()


async def push(database, *names, pool="default"):
    await push_items(database, [reconcile_item(pool, name) for name in names])


async def until_queued(database, expected):
    async def matches():
        return [name for _, name in await queued(database)] == expected

    await eventually(matches)


@pytest.fixture(autouse=True)
def short_shutdown(monkeypatch):
    monkeypatch.setattr(consumer, "_SHUTDOWN_GRACE_SECONDS", 0.05)


async def test_each_item_of_a_batch_meets_its_own_outcome(database):
    async def judge(item):
        return Verdict(Outcome(item.reservation_id), "ABORTED", "because")

    await push(database, "ok", "transient", "ignore", "fatal")
    async with consuming(database, judge) as seen:
        await eventually(lambda: len(seen) >= 6)

    assert [item.reservation_id for item in seen[4:6]] == ["transient", "transient"]
    assert await queued(database) == [("reconcile", "transient")]
    assert [one.error for one in await list_dead_letters(database, 9)] == ["ABORTED: because"]


def test_backoff_doubles_with_jitter_up_to_a_cap():
    for failures, most in [(1, 0.2), (2, 0.4), (5, 3.2), (9, 30), (10**6, 30)]:
        delays = {backoff_seconds(failures) for _ in range(20)}
        assert len(delays) > 1
        assert all(most / 2 <= delay <= most for delay in delays)


async def test_a_notification_wakes_an_idle_worker(database, monkeypatch):
    monkeypatch.setattr(consumer, "POLL_SECONDS", NEVER)
    async with consuming(database, succeed):
        for name in "abc":
            await push(database, name)
            await until_queued(database, [])


async def test_the_poll_covers_a_missed_notification(database, monkeypatch):
    monkeypatch.setattr(consumer, "POLL_SECONDS", 0.05)
    async with consuming(database, succeed, listen=False):
        for name in "abc":
            await push(database, name)
            await until_queued(database, [])


async def test_a_frozen_backend_holds_up_only_its_own_pool(database):
    async def judge(item):
        return await (hang if item.reservation_id == "stuck" else succeed)(item)

    await push(database, "stuck", pool="frozen")
    async with consuming(database, judge) as seen:
        await eventually(lambda: seen)
        await push(database, "other pool")
        await push_items(database, [dependency_item(Kind.RESOLVE, "frozen", 1)])
        await until_queued(database, ["stuck"])


async def test_a_backlog_rests_while_its_backend_is_down_and_leaves_when_it_returns(
    database, monkeypatch
):
    monkeypatch.setattr(consumer, "backoff_seconds", lambda *_: NEVER)
    monkeypatch.setattr(consumer, "BATCH_SIZE", 2)
    verdicts = {"down": DOWN, "up": DONE}

    async def judge(item):
        return verdicts[item.pool]

    async with consuming(database, judge) as seen:
        await push(database, *"abcdef", pool="down")
        for _ in range(3):
            await push(database, "healthy", pool="up")
            await until_queued(database, list("abcdef"))
        assert [item.reservation_id for item in seen if item.pool == "down"] == ["a", "b"]

        verdicts["down"] = DONE
        await database.run(f"NOTIFY {Channel.POOLS}")
        await until_queued(database, [])


async def test_a_slow_handler_keeps_its_lease(database):
    async def lease_end():
        return (await database.rows("SELECT available_at FROM push_queue"))[0][0]

    await push(database, "slow")
    async with consuming(database, hang, lease_seconds=0.6) as seen:
        await eventually(lambda: seen)
        first = await lease_end()

        async def renewed():
            return await lease_end() > first

        await eventually(renewed)
        assert await database.rows("SELECT tries FROM push_queue") == [(1,)]


async def test_a_dead_workers_items_go_to_another_after_the_lease(database):
    await push(database, "orphan")
    await exchange(database, Settlement(), batch_size=9, lease_seconds=0.2)

    async with consuming(database, succeed, lease_seconds=0.3) as seen:
        await until_queued(database, [])

    assert [item.tries for item in seen] == [2]


async def test_stopping_gives_back_what_is_unfinished(database):
    await push(database, "unfinished")
    async with consuming(database, hang) as seen:
        await eventually(lambda: seen)

    assert len(await exchange(database, Settlement(), batch_size=9)) == 1


async def test_work_goes_on_after_every_connection_is_cut(database, monkeypatch):
    monkeypatch.setattr(consumer, "POLL_SECONDS", NEVER)
    async with consuming(database, succeed) as seen:
        await push(database, "before")
        await until_queued(database, [])
        with psycopg.connect(database.url, autocommit=True) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )
            connection.execute(
                "INSERT INTO push_queue (kind, urgency, pool) VALUES ('reconcile', 0, 'default')"
            )
        await eventually(lambda: len(seen) == 2)


def test_only_a_stream_of_small_batches_is_made_to_wait():
    assert max(map(consumer.gather_seconds, (0, 1, consumer.BATCH_SIZE))) == 0
    assert 0 < consumer.gather_seconds(2) < consumer.gather_seconds(100) <= 0.1
