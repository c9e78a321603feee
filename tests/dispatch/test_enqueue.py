from datetime import timedelta

import pytest
from grpc import StatusCode

from slotwise.common.channels import TRANSIENT_CODES
from slotwise.common.version import VERSION
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.task_pb2 import Slice
from slotwise.v1.tasks_pb2 import ExpireSliceRequest
from tests.support.pipeline import payload_of

HOUR = timedelta(hours=1)
NOW_OR_NEVER = [Slice(expire=timedelta(microseconds=1))]

# The backend's code, the task's slices, ExpireSlice's reason, the outcome, and the task's state.
REFUSALS = [
    (StatusCode.FAILED_PRECONDITION, [], "NO_RESOURCE", "ignore", "NO_RESOURCE"),
    (StatusCode.RESOURCE_EXHAUSTED, NOW_OR_NEVER, "EXPIRED", "ignore", "EXPIRED"),
    (StatusCode.PERMISSION_DENIED, [], "PERMISSION_DENIED", "fatal", "ERROR"),
    (StatusCode.INVALID_ARGUMENT, [], "INVALID_ARGUMENT", "fatal", "ERROR"),
]
FAILURES = [code for code in StatusCode if code is not StatusCode.OK]


def creates_answer(pipeline, code):
    pipeline.backend.force = lambda verb, name: code if verb == "create" else None


async def test_the_reservation_names_the_try_and_keeps_the_command_secret(pipeline):
    task_id, reservation = await pipeline.place(env={"KEY": "hunter2"})
    to_run, payload = (await pipeline.get(task_id)).task_to_run, payload_of(reservation)

    assert reservation.name == f"pools/default/reservations/{payload.reservation_id}"
    assert reservation.name == to_run.reservation
    assert len(payload.claim_secret) >= 32
    assert payload == TaskPayload(
        reservation_id=payload.reservation_id,
        task_id=task_id,
        slice_index=0,
        task_to_run_shard=to_run.shard,
        task_to_run_id=to_run.id,
        claim_secret=payload.claim_secret,
        debug_info={"service_version": VERSION, "worker_version": VERSION},
    )
    assert b"hunter2" not in reservation.SerializeToString()
    assert b"true" not in reservation.SerializeToString()


async def test_dimensions_become_constraints_in_order(pipeline):
    dimensions = ["os=Linux|Mac", "id=bot-7", "cache=b", "cache=a"]
    _, reservation = await pipeline.place(priority=7, slices=[Slice(dimensions=dimensions)])

    assert [(one.key, list(one.allowed_values)) for one in reservation.constraints] == [
        ("label:os", ["Linux", "Mac"]),
        ("label:cache", ["b"]),
        ("label:cache", ["a"]),
    ]
    assert (reservation.priority, reservation.requested_bot_id) == (7, "bot-7")


@pytest.mark.parametrize("waits", [True, False])
async def test_timeouts_count_from_the_moment_of_sending(pipeline, waits):
    task_id = await pipeline.submit(
        time_limit=2 * HOUR,
        grace=timedelta(seconds=5),
        slices=[Slice(expire=3 * HOUR, wait_for_capacity=waits)],
    )
    await pipeline.database.run("UPDATE task_to_run SET expires_at = expires_at - interval '2h'")
    await pipeline.drain()
    (reservation,) = pipeline.backend.of(task_id)
    expiry = (await pipeline.get(task_id)).task_to_run.expire_time.ToDatetime()

    assert 0.9 * HOUR < reservation.queuing_timeout.ToTimedelta() < HOUR
    longest = 2 * HOUR + timedelta(seconds=35)
    assert reservation.execution_timeout.ToTimedelta() == longest
    assert abs(reservation.expire_time.ToDatetime() - expiry - longest) < timedelta(milliseconds=1)
    assert reservation.HasField("match_timeout") == waits
    assert not waits or reservation.match_timeout == reservation.queuing_timeout


async def test_an_overdue_slice_is_sent_with_an_explicit_zero(pipeline):
    _, reservation = await pipeline.place(slices=NOW_OR_NEVER)

    assert reservation.HasField("queuing_timeout")
    assert reservation.queuing_timeout.ToNanoseconds() == 0


async def test_fields_that_depend_on_a_missing_expiry_or_limit_are_unset(pipeline):
    async def timeouts(**fields):
        _, reservation = await pipeline.place(**fields)
        names = ("queuing_timeout", "execution_timeout", "expire_time", "match_timeout")
        return [name for name in names if reservation.HasField(name)]

    assert await timeouts() == []
    assert await timeouts(time_limit=HOUR) == ["execution_timeout"]
    assert await timeouts(slices=[Slice(expire=HOUR)]) == ["queuing_timeout"]
    _, patient = await pipeline.place(slices=[Slice(wait_for_capacity=True)])
    assert patient.match_timeout.ToTimedelta() == timedelta(days=3650)


async def test_the_backend_is_not_asked_for_a_slice_that_is_gone_replaced_or_claimed(pipeline):
    _, reservation = await pipeline.place()
    await pipeline.claim(reservation)
    await pipeline.database.run(
        "INSERT INTO push_queue (kind, urgency, pool, task_key, reservation_id) "
        "SELECT 'enqueue', 0, pool, key, reservation_id FROM task_to_run"
    )
    await pipeline.call("CancelTask", await pipeline.submit())
    await pipeline.call("HoldTask", await pipeline.submit())
    await pipeline.database.run("DELETE FROM push_queue WHERE kind = 'cancel'")
    pipeline.backend.calls.clear()

    assert await pipeline.step() == ["ok"] * 3
    assert pipeline.backend.calls == []


async def test_a_create_whose_reply_was_lost_is_ok_the_second_time(either_pipeline):
    pipeline = either_pipeline
    task_id = await pipeline.submit()
    await pipeline.database.run("CREATE TABLE copy AS SELECT * FROM push_queue")
    assert await pipeline.step() == ["ok"]
    columns = "kind, urgency, pool, task_key, reservation_id, body"
    await pipeline.database.run(f"INSERT INTO push_queue ({columns}) SELECT {columns} FROM copy")

    assert await pipeline.step() == ["ok"]
    assert [verb for verb, _ in pipeline.backend.calls] == ["create", "create"]
    assert len(pipeline.backend.of(task_id)) == 1
    assert pipeline.relay.requests == []


async def test_transient_and_unclassified_codes_are_tried_again(either_pipeline):
    pipeline = either_pipeline
    await pipeline.submit()
    await pipeline.submit(slices=[Slice(expire=HOUR)])
    others = [StatusCode.RESOURCE_EXHAUSTED, StatusCode.ABORTED, StatusCode.UNAUTHENTICATED]
    for code in [*TRANSIENT_CODES, *others]:
        creates_answer(pipeline, code)
        assert await pipeline.step() == ["transient"] * 2, code

    creates_answer(pipeline, None)
    assert await pipeline.step() == ["ok"] * 2
    assert pipeline.relay.requests == []


async def test_no_failure_of_a_whole_batch_call_ends_a_task(pipeline):
    await pipeline.submit(slices=NOW_OR_NEVER)
    for code in FAILURES:
        pipeline.backend.fail_calls_with = code
        assert await pipeline.step() == ["transient"], code
    assert pipeline.relay.requests == []


@pytest.mark.parametrize(("code", "slices", "reason", "outcome", "state"), REFUSALS)
async def test_a_refusal_expires_the_slice(either_pipeline, code, slices, reason, outcome, state):
    pipeline = either_pipeline
    creates_answer(pipeline, code)
    task_id = await pipeline.submit(slices=slices)
    to_run = (await pipeline.get(task_id)).task_to_run

    assert await pipeline.step() == [outcome]
    assert pipeline.relay.requests == [
        ExpireSliceRequest(
            task_id=task_id,
            task_to_run_shard=to_run.shard,
            task_to_run_id=to_run.id,
            reason=reason,
            details=f"{code.name}: as scripted",
        )
    ]
    assert await pipeline.state(task_id) == state


@pytest.mark.parametrize(("code", "slices", "reason", "outcome", "state"), REFUSALS)
async def test_a_refusal_is_tried_again_until_expiring_works(
    pipeline, code, slices, reason, outcome, state
):
    creates_answer(pipeline, code)
    task_id = await pipeline.submit(slices=slices)
    for how in ("fail_calls_with", "fail_items_with"):
        for failure in FAILURES:
            setattr(pipeline.relay, how, failure)
            assert await pipeline.step() == ["transient"], (how, failure)
        setattr(pipeline.relay, how, None)

    assert await pipeline.step() == [outcome]
    assert await pipeline.state(task_id) == state


async def test_a_task_whose_first_slice_matches_no_bot_is_queued_with_its_second(pipeline):
    refusals = iter([StatusCode.FAILED_PRECONDITION])
    pipeline.backend.force = lambda verb, name: next(refusals, None)

    _, reservation = await pipeline.place(slices=[Slice(dimensions=["cache=warm"]), Slice()])

    assert payload_of(reservation).slice_index == 1


async def test_bad_items_do_not_hold_up_their_batch(either_pipeline):
    pipeline = either_pipeline
    ids = [await pipeline.submit() for _ in range(6)]
    codes = {ids[1]: StatusCode.INTERNAL, ids[2]: StatusCode.INVALID_ARGUMENT}
    pipeline.backend.force = lambda verb, name: codes.get(name.split("/")[-1].split("-")[0])
    await pipeline.database.run("UPDATE push_queue SET body = '\\xff' WHERE id = 4")
    await pipeline.database.run("UPDATE push_queue SET kind = 'from the future' WHERE id = 5")

    assert await pipeline.step() == ["ok", "transient", "fatal", "fatal", "transient", "ok"]
    assert [task_id for task_id in ids if pipeline.backend.of(task_id)] == [ids[0], ids[5]]


@pytest.mark.parametrize(("expire", "was_late"), [(HOUR, True), (timedelta(0), False)])
async def test_an_expiry_says_if_the_deadline_passed_before_the_task_was_sent(
    pipeline, expire, was_late
):
    task_id = await pipeline.submit(slices=[Slice(expire=expire)])
    await pipeline.database.run("UPDATE task_to_run SET expires_at = now() - interval '1s'")
    creates_answer(pipeline, StatusCode.RESOURCE_EXHAUSTED)
    await pipeline.drain()

    message = (await pipeline.get(task_id)).message
    assert await pipeline.state(task_id) == "EXPIRED"
    assert ("deadline had passed when a worker sent it" in message) == was_late
    assert ("RESOURCE_EXHAUSTED" in message) != was_late
