"""Enqueues, claims, results and expiries go by what the API last saw, which may be stale."""

import time

import pytest

from slotwise.api.main import listening
from slotwise.api.services import Services
from slotwise.api.settings import ApiSettings
from slotwise.common.channels import open_async_channel
from slotwise.common.ids import parse_task_id
from slotwise.db import clock
from slotwise.db.pipeline import Pipeline
from slotwise.tasks.store import new_ids
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.store.unlocked import CommitResult, UnlockedChange
from slotwise.tasks.transitions.locking import change_in_one_trip
from tests.api.support import Service, chunk, refused, task
from tests.support import sql
from tests.support.queueing import queued


@pytest.fixture
async def other(service):
    """A second API on the same database, with a cache of its own."""
    database = service.pipeline.database
    settings = ApiSettings(database_url=database.url, listen="127.0.0.1:0")
    async with (
        listening(settings, Services(settings, database)) as port,
        open_async_channel(f"127.0.0.1:{port}") as channel,
    ):
        second = Service(service.pipeline, service.pipeline.admin_secret)
        second.channel = channel
        yield second


@pytest.fixture
def trips_of(monkeypatch):
    """Gives a call's answer, and how many round trips about tasks' rows it took."""
    monkeypatch.setattr(clock, "_TRUSTED_SECONDS", 3600)
    trips, round_trip = [], Pipeline.round_trip

    def counted(self, statements):
        about = ("task_to_run", "array_delta", "BEGIN", "COMMIT", "clock_timestamp")
        if any(word in text for text, _ in statements for word in about):
            trips.append(statements)
        return round_trip(self, statements)

    async def trips_of(call):
        trips.clear()
        return await call, len(trips)

    monkeypatch.setattr(Pipeline, "round_trip", counted)
    return trips_of


async def test_a_claim_a_result_and_an_expiry_take_one_round_trip_each(trips_of, service, other):
    ids = [await service.submit() for _ in range(3)]
    first, second, third = [await service.reservation(one) for one in ids]

    claim, trips = await trips_of(service.claim(first))
    assert (claim.attempt, trips) == (1, 1)
    assert await trips_of(service.report(claim.ref, chunks=[chunk(0, b"hi")])) == (True, 1)
    assert await trips_of(service.expire(second)) == (True, 1)
    # An API that has not seen a task reads it once.
    claim, trips = await trips_of(other.claim(third))
    assert (claim.attempt, trips) == (1, 2)
    assert await trips_of(other.report(claim.ref)) == (True, 1)

    assert await service.states(*ids) == ["SUCCEEDED", "EXPIRED", "SUCCEEDED"]
    task = await service.get(ids[0])
    times = (task.create_time, task.start_time, task.end_time)
    moments = [one.ToMicroseconds() for one in times]
    assert moments == sorted(moments)


async def test_an_enqueue_takes_one_round_trip_and_a_wrong_guess_changes_no_answer(
    trips_of, service, other, monkeypatch
):
    monkeypatch.setattr(new_ids, "_MAX_LAG_SECONDS", 600)
    allotted, allot = [], new_ids.IdAllocator.allot
    monkeypatch.setattr(new_ids.IdAllocator, "allot", lambda *a: allotted.append(a) or allot(*a))

    async def enqueue(api, request_id):
        """The id, and whether it had to be asked for."""
        allotted.clear()
        return (await api.EnqueueTask(task=task(), request_id=request_id)).id, bool(allotted)

    assert await enqueue(service, "a") == ("1", True)
    assert await trips_of(enqueue(service, "b")) == (("2", False), 1)
    assert await enqueue(other, "c") == ("3", True)
    assert await enqueue(service, "d") == ("4", True)
    assert await enqueue(service, "e") == ("5", True)
    assert await enqueue(service, "f") == ("6", False)
    # The database's clock is an hour from where this API expects it.
    for number, step in (7, 3600), (8, -3600):
        with monkeypatch.context() as patch:
            patch.setattr(clock.DatabaseClock, "now", lambda _, step=step: time.time() + step)
            assert await enqueue(service, str(step)) == (str(number), True)
    assert await enqueue(service, "b") == ("2", True)
    with refused("INVALID_ARGUMENT", "request_id"):
        await service.EnqueueTask(task=task(name="other"), request_id="a")

    assert await service.ids() == list("87654321")
    assert len(await queued(service.pipeline.database)) == 8


async def test_a_stale_row_neither_wins_nor_refuses_nor_leaves_a_trace(service, other):
    claimed, cancelled, expired, running, lost = ids = [await service.submit() for _ in range(5)]
    held = {one: await service.reservation(one) for one in ids}
    token = "t" * 16
    await other.start(claimed)
    await other.CancelTask(id=cancelled)
    assert await other.expire(held[expired])
    ref = await other.start(running)
    lost_ref = (await service.claim(held[lost], token)).ref
    assert await other.report(lost_ref, "BOT_DIED")

    assert not await service.expire(held[claimed])
    for one in (claimed, cancelled, expired):
        assert (await service.claim(held[one])).code
    # This API last saw the one pending, and the other running.
    assert await service.report(ref)
    assert (await service.claim(held[lost], token)).code
    assert not await other.append(ref, chunk(0, b"too late"))

    assert await service.states(*ids) == [
        "RUNNING",
        "CANCELLED",
        "EXPIRED",
        "SUCCEEDED",
        "BOT_DIED",
    ]
    assert await service.output(running) == b""


async def test_elements_leave_their_arrays_row_alone_and_its_counts_stay_exact(
    trips_of, service, other
):
    array = await service.submit(array="1-4")
    starter = await service.submit(after=[{"id": array, "condition": "STARTED"}])
    held = [await service.reservation(f"{array}[{index}]") for index in range(1, 5)]

    def version():
        query = "SELECT xmin::text FROM task_to_run WHERE array_counts IS NOT NULL"
        return service.pipeline.database.rows(query)

    before = await version()
    first, trips = await trips_of(service.claim(held[0]))
    assert (first.attempt, trips) == (1, 1)
    assert await service.ids(states=["RUNNING"]) == [array]
    assert await service.ids(states=["PENDING"]) == []
    assert await other.report(first.ref, "FAILED")
    assert await service.ids(states=["RUNNING"]) == []
    assert await service.ids(states=["PENDING"]) == [array]
    assert await service.ids(states=["FAILED"], or_any_element=True) == [array]
    # The other API has read the rest of the elements along with the first.
    second, trips = await trips_of(other.claim(held[1]))
    assert (second.attempt, trips) == (1, 1)
    third = await service.claim(held[2])
    assert await service.counts(array) == {"FAILED": 1, "RUNNING": 2, "PENDING": 1}
    assert await service.states(array, starter) == ["RUNNING", "WAITING"]
    last = await service.claim(held[3])
    assert await service.states(starter) == ["PENDING"]
    assert await other.report(second.ref) and await service.report(third.ref)
    assert await version() == before

    assert await service.report(last.ref)
    assert await service.state(array) == "FAILED"
    assert await service.counts(array) == {"FAILED": 1, "SUCCEEDED": 3}


async def test_a_change_to_an_array_alone_stops_the_claim_of_a_cached_element(service):
    for setting in ("""held = true, changes = '{"held": 1}'""", "cancel_requested = true"):
        array = await service.submit(array="1-1")
        reservation = await service.reservation(f"{array}[1]")
        await service.pipeline.database.run(
            f"UPDATE task_to_run SET {setting} WHERE key = %s", parse_task_id(array)
        )
        assert (await service.claim(reservation)).code
        await service.CancelTask(id=array)


async def test_two_commits_never_share_the_end_of_an_array_nor_wait_for_each_other(service):
    database, array = service.pipeline.database, await service.submit(array="1-3")
    head, store = parse_task_id(array), TaskStore(database, cached_rows=2)

    async def end(key):
        change = await UnlockedChange.begin(store, [key])
        change.finish(change.rows[key], TaskState.CANCELLED)
        return await change.commit()

    async with database.transaction() as session:
        # As a commit does that is about to end the last element.
        await sql.run(session, "SELECT FROM task_to_run WHERE key = %s FOR SHARE", head)
        await sql.run(session, "SELECT FROM task_to_run WHERE key = %s FOR UPDATE", head + 4)
        assert await end(head + 2) is CommitResult.STORED
        assert await end(head + 3) is CommitResult.NEEDS_LOCKS
    assert await service.counts(array) == {"CANCELLED": 1, "PENDING": 2}
    assert len(store.cache.rows) <= 2


async def test_a_row_that_is_stale_at_every_try_is_locked_at_last(service, monkeypatch):
    database = service.pipeline.database
    key, store = parse_task_id(await service.submit()), TaskStore(database, cached_rows=10)
    commit, results = UnlockedChange.commit, []

    async def overtaken(change):
        await database.run("UPDATE task_to_run SET backoffs = backoffs + 1")
        results.append(await commit(change))
        return results[-1]

    def count(change):
        change.rows[key].backoffs += 10

    monkeypatch.setattr(UnlockedChange, "commit", overtaken)
    await change_in_one_trip(store, [key], count)

    assert set(results) == {CommitResult.STALE}
    assert (await store.read([key]))[key].backoffs == len(results) + 10


async def test_a_version_from_another_server_is_stale(service):
    database = service.pipeline.database
    key, store = parse_task_id(await service.submit()), TaskStore(database, cached_rows=10)
    assert await (await UnlockedChange.begin(store, [key])).commit() is CommitResult.STORED
    version, contents = store.cache.rows[key]
    ((transaction, started),) = await database.rows(
        "SELECT xmin::text::bigint, pg_postmaster_start_time() FROM task_to_run"
    )
    started_microseconds = int(started.timestamp()) * 10**6 + started.microsecond
    assert divmod(version % 2**64, 2**32) == (started_microseconds % 2**32, transaction)

    store.cache.rows[key] = version ^ 2**32, contents
    store.clock._trusted_until = float("inf")
    assert await (await UnlockedChange.begin(store, [key])).commit() is CommitResult.STALE
