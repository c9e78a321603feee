from datetime import timedelta

from grpc import StatusCode

from slotwise.dispatch import sweeper
from slotwise.remoteworkers.reservations_pb2 import RESERVATION_CANCELLED
from slotwise.v1.task_pb2 import Slice
from tests.support.queueing import queued, rows_read

HOUR = timedelta(hours=1)


async def test_slices_past_their_expiry_are_expired_even_with_no_backend(pipeline):
    first = Slice(dimensions=["os=Plan9"], expire=HOUR)
    lone = await pipeline.submit(slices=[first])
    with_second = await pipeline.submit(slices=[first, Slice()])
    later = await pipeline.submit(slices=[Slice(expire=3 * HOUR)])
    await pipeline.database.run("UPDATE task_to_run SET expires_at = expires_at - interval '2h'")

    await pipeline.worker.sweeper.expire_overdue()

    assert await pipeline.state(lone) == "EXPIRED"
    assert (await pipeline.get(with_second)).task_to_run.slice_index == 1
    assert (await pipeline.get(later)).task_to_run.id == 1


async def test_a_slice_that_is_only_just_overdue_still_gets_its_chance(pipeline, monkeypatch):
    monkeypatch.setattr(sweeper, "EXPIRY_GRACE_SECONDS", 600)
    task_id = await pipeline.submit(slices=[Slice(expire=timedelta(microseconds=1))])

    await pipeline.worker.sweeper.expire_overdue()

    assert await pipeline.state(task_id) == "PENDING"


async def test_an_ending_that_was_never_reported_is_reconciled(either_pipeline):
    pipeline = either_pipeline
    pending, unmatched = await pipeline.place()
    running, abandoned = await pipeline.place()
    await pipeline.claim(abandoned)
    pipeline.end(unmatched, StatusCode.FAILED_PRECONDITION)
    pipeline.end(abandoned, StatusCode.ABORTED)

    await pipeline.sweep()

    assert await pipeline.state(pending) == "NO_RESOURCE"
    assert await pipeline.state(running) == "BOT_DIED"


async def test_a_pending_task_with_nothing_behind_it_is_resubmitted(pipeline):
    placed = [await pipeline.place() for _ in range(4)]
    missing, cancelled, odd, healthy = (reservation for _, reservation in placed)
    del pipeline.backend.reservations[missing.name]
    pipeline.end(cancelled, state=RESERVATION_CANCELLED)
    pipeline.end(odd, StatusCode.DATA_LOSS)

    await pipeline.sweep()
    await pipeline.drain()

    for task_id, old in placed:
        new = pipeline.backend.of(task_id)[-1]
        assert (new.name == old.name) == (old is healthy)
        assert new.demand.queue_time == old.demand.queue_time
        assert await pipeline.claim(new)


async def test_a_running_task_whose_reservation_is_missing_is_not_started_twice(pipeline):
    task_id, reservation = await pipeline.place()
    await pipeline.claim(reservation)
    pipeline.backend.reservations.clear()

    await pipeline.sweep()

    assert await pipeline.state(task_id) == "BOT_DIED"


async def test_a_task_whose_enqueue_is_queued_or_in_flight_is_left_alone(pipeline):
    ids = [await pipeline.submit(), await pipeline.submit()]
    await pipeline.database.run("UPDATE push_queue SET available_at = now() + '1h' WHERE id = 1")
    await pipeline.submit(hold=True)

    await pipeline.sweep()

    assert pipeline.backend.calls == []
    assert [(await pipeline.get(task_id)).task_to_run.id for task_id in ids] == [1, 1]


async def test_a_failure_to_ask_or_to_expire_is_not_taken_for_a_lost_reservation(pipeline):
    task_id, reservation = await pipeline.place()
    pipeline.end(reservation, StatusCode.DEADLINE_EXCEEDED)
    pipeline.relay.fail_calls_with = StatusCode.INTERNAL
    await pipeline.sweep()
    pipeline.backend.force = lambda verb, name: StatusCode.INTERNAL
    await pipeline.sweep()
    pipeline.backend.fail_calls_with = StatusCode.NOT_FOUND
    await pipeline.sweep()

    assert (await pipeline.get(task_id)).task_to_run.reservation == reservation.name


async def test_more_healthy_tasks_than_a_page_hide_no_dead_one(pipeline):
    await pipeline.submit(array=f"1-{sweeper.PAGE_SIZE + 20}")
    task_id, reservation = await pipeline.place()
    await pipeline.claim(reservation)
    pipeline.end(reservation, StatusCode.ABORTED)

    await pipeline.sweep()

    assert await pipeline.state(task_id) == "BOT_DIED"
    assert await queued(pipeline.database) == []


async def test_a_task_that_the_sweeper_crashes_on_hides_no_other(pipeline):
    placed = [await pipeline.place() for _ in range(3)]
    for _, reservation in placed:
        await pipeline.claim(reservation)
    pipeline.backend.reservations.clear()
    await pipeline.database.run(
        "UPDATE task_to_run SET claims = '\\xff' WHERE key = (SELECT min(key) FROM task_to_run)"
    )

    await pipeline.sweep()

    assert [await pipeline.state(task_id) for task_id, _ in placed[1:]] == ["BOT_DIED"] * 2


async def test_a_lost_cancel_of_a_running_task_is_sent_again(pipeline):
    (task_id, stopping), (_, other) = await pipeline.place(), await pipeline.place()
    await pipeline.claim(stopping)
    await pipeline.claim(other)
    await pipeline.call("CancelTask", task_id)
    await pipeline.database.run("DELETE FROM push_queue")

    await pipeline.sweep()

    assert [name for verb, name in pipeline.backend.calls if verb == "cancel"] == [stopping.name]


async def test_a_step_reads_a_page_however_many_tasks_there_are(pipeline):
    database = pipeline.database
    await database.run("ANALYZE")
    statements = [(sweeper.UNFINISHED.sql, 0, 20), (sweeper.OVERDUE.sql, 5.0, 20)]
    for statement in statements:
        await database.run(*statement)
    await pipeline.submit(array="1-500", slices=[Slice(expire=HOUR)])

    for statement in statements:
        assert await rows_read(database, *statement) <= 45
