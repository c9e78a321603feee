import pytest
from google.protobuf.any_pb2 import Any
from google.protobuf.duration_pb2 import Duration
from grpc import StatusCode
from structlog.testing import capture_logs

from slotwise.dispatch import reconcile
from slotwise.remoteworkers import reservations_pb2 as states
from slotwise.tasks.transitions.expire import MAX_RESUBMITS
from slotwise.v1.payload_pb2 import TaskPayload, TaskResult
from slotwise.v1.scheduling_pb2 import Eviction, Revocation
from slotwise.v1.task_pb2 import Attempt
from slotwise.v1.tasks_pb2 import ExpireSliceRequest


def packed(message):
    wrapper = Any()
    wrapper.Pack(message)
    return wrapper


BOT_FAILED = {"result": packed(TaskResult(bot_internal_error="disk full"))}
CANCELLED = {"state": states.RESERVATION_CANCELLED}


async def ends(pipeline, reservation, *how, **fields):
    pipeline.end(reservation, *how, **fields)
    await pipeline.announce(reservation)
    return await pipeline.step()


async def test_a_reservation_that_has_not_ended_changes_nothing(pipeline):
    task_id, reservation = await pipeline.place()
    before = await pipeline.get(task_id)
    for state in ("RESERVATION_PENDING", "RESERVATION_ASSIGNED", "RESERVATION_ACTIVE"):
        assert await ends(pipeline, reservation, StatusCode.ABORTED, state=state) == ["ok"]

    assert (await pipeline.get(task_id)).task_to_run == before.task_to_run
    assert pipeline.relay.requests == []


async def test_news_of_a_finished_task_or_an_older_reservation_changes_nothing(pipeline):
    finished, first = await pipeline.place()
    await pipeline.report(await pipeline.claim(first))
    moved_on, older = await pipeline.place()
    await pipeline.call("HoldTask", moved_on)
    await pipeline.call("ReleaseTask", moved_on)
    await pipeline.drain()
    await pipeline.claim(pipeline.backend.of(moved_on)[-1])

    for reservation in (first, older):
        assert await ends(pipeline, reservation, StatusCode.ABORTED) == ["ok"]

    assert pipeline.relay.requests == []
    assert await pipeline.state(finished) == "SUCCEEDED"
    assert await pipeline.state(moved_on) == "RUNNING"


@pytest.mark.parametrize(
    ("cause", "backoffs"), [("GANG_NOT_READY", [0, 1, 2]), ("DRAINED", [0] * 3)]
)
async def test_a_task_evicted_before_it_started_is_queued_again(pipeline, cause, backoffs):
    task_id, _ = await pipeline.place()
    for _ in range(2):
        reservation = pipeline.backend.of(task_id)[-1]
        eviction = Eviction(cause=cause)
        await ends(pipeline, reservation, StatusCode.ABORTED, eviction=eviction, **BOT_FAILED)
        await pipeline.drain()

    assert [one.demand.backoffs for one in pipeline.backend.of(task_id)] == backoffs
    assert pipeline.relay.requests == []
    assert not (await pipeline.get(task_id)).attempts


async def test_a_task_that_only_waited_its_turn_outlasts_any_number_of_lost_bots(pipeline):
    async def lose_its_bot():
        reservation = pipeline.backend.of(task_id)[-1]
        pipeline.end(reservation, StatusCode.ABORTED)
        reservation.status.details.add().Pack(Revocation(cause=Revocation.TAKEN_BACK))
        await pipeline.announce(reservation)
        await pipeline.drain()

    task_id, _ = await pipeline.place()
    for _ in range(MAX_RESUBMITS + 1):
        await lose_its_bot()
    assert await pipeline.state(task_id) == "PENDING"
    assert pipeline.relay.requests == []

    await pipeline.claim(pipeline.backend.of(task_id)[-1])
    await lose_its_bot()
    assert await pipeline.state(task_id) == "BOT_DIED"


async def test_how_a_reservation_ended_decides_why_its_slice_expires(either_pipeline):
    pipeline = either_pipeline
    finished = "the reservation unexpectedly finished on bot-7"
    for code, fields, reason, details in [
        (StatusCode.OK, BOT_FAILED, "BOT_INTERNAL_ERROR", "disk full"),
        (StatusCode.DEADLINE_EXCEEDED, BOT_FAILED, "BOT_INTERNAL_ERROR", "disk full"),
        (StatusCode.CANCELLED, BOT_FAILED | CANCELLED, "BOT_INTERNAL_ERROR", "disk full"),
        (StatusCode.DEADLINE_EXCEEDED, {}, "EXPIRED", "its message"),
        (StatusCode.FAILED_PRECONDITION, {}, "NO_RESOURCE", "its message"),
        (StatusCode.ABORTED, {}, "BOT_INTERNAL_ERROR", "its message"),
        (StatusCode.INTERNAL, {}, "BOT_INTERNAL_ERROR", "its message"),
        (StatusCode.OK, {}, "BOT_INTERNAL_ERROR", finished),
        (StatusCode.OK, {"result": packed(Duration(seconds=1))}, "BOT_INTERNAL_ERROR", finished),
    ]:
        task_id, reservation = await pipeline.place()
        to_run = (await pipeline.get(task_id)).task_to_run
        pipeline.relay.requests.clear()

        outcomes = await ends(
            pipeline, reservation, code, "its message", assigned_bot_id="bot-7", **fields
        )

        assert outcomes == ["ok"]
        assert pipeline.relay.requests == [
            ExpireSliceRequest(
                task_id=task_id,
                task_to_run_shard=to_run.shard,
                task_to_run_id=to_run.id,
                reason=reason,
                details=details,
            )
        ]
        assert (await pipeline.get(task_id)).task_to_run != to_run


@pytest.mark.parametrize(
    ("code", "fields", "warns"),
    [
        (StatusCode.ABORTED, CANCELLED, False),
        (StatusCode.CANCELLED, {}, False),
        (StatusCode.DATA_LOSS, {}, True),
    ],
)
async def test_a_cancelled_or_odd_ending_leaves_the_slice_alone(pipeline, code, fields, warns):
    task_id, reservation = await pipeline.place()
    with capture_logs() as logs:
        assert await ends(pipeline, reservation, code, **fields) == ["ok"]

    assert pipeline.relay.requests == []
    assert (await pipeline.get(task_id)).task_to_run.reservation == reservation.name
    assert [(log["log_level"], log["task_id"]) for log in logs] == [("warning", task_id)] * warns


@pytest.mark.parametrize(("fields", "state"), [(BOT_FAILED, "CANCELLED"), ({}, "BOT_DIED")])
async def test_a_cancel_between_claim_and_start_blames_no_bot_that_answered(
    pipeline, fields, state
):
    task_id, reservation = await pipeline.place()
    await pipeline.claim(reservation)
    await pipeline.call("CancelTask", task_id)
    await pipeline.drain()

    await ends(pipeline, reservation, StatusCode.CANCELLED, **CANCELLED, **fields)

    (attempt,) = (await pipeline.get(task_id)).attempts
    assert Attempt.State.Name(attempt.state) == state
    assert await pipeline.state(task_id) == "CANCELLED"


async def test_a_running_task_whose_reservation_ends_has_lost_its_bot(pipeline):
    task_id, reservation = await pipeline.place()
    attempt = await pipeline.claim(reservation)

    assert await ends(pipeline, reservation, StatusCode.ABORTED, "bot-7 is silent") == ["ok"]

    task = await pipeline.get(task_id)
    assert (await pipeline.state(task_id), task.message) == ("BOT_DIED", "bot-7 is silent")
    assert pipeline.relay.requests == []
    assert not await pipeline.report(attempt)


async def test_a_running_task_whose_reservation_was_evicted_runs_again_without_a_retry(pipeline):
    task_id, reservation = await pipeline.place()
    await pipeline.claim(reservation)
    eviction = Eviction(cause=Eviction.PREEMPTED, for_task="9")

    await ends(pipeline, reservation, StatusCode.ABORTED, eviction=eviction)

    (attempt,) = (await pipeline.get(task_id)).attempts
    assert (attempt.state, attempt.eviction) == (Attempt.EVICTED, eviction)
    assert await pipeline.state(task_id) == "PENDING"


async def test_a_report_that_comes_twice_spends_one_retry(pipeline):
    task_id, reservation = await pipeline.place(retries=1)
    await pipeline.claim(reservation)
    await pipeline.announce(reservation)

    assert await ends(pipeline, reservation, StatusCode.ABORTED) == ["ok", "ok"]
    await pipeline.announce(reservation)
    await pipeline.drain()

    assert len(pipeline.backend.of(task_id)) == 2
    assert await pipeline.state(task_id) == "PENDING"


async def test_a_reservation_that_is_unknown_or_not_for_a_task_is_ignored(pipeline):
    task_id, reservation = await pipeline.place()
    garbled = Any(type_url=reservation.payload.type_url, value=b"\xff")
    for payload in (packed(Duration(seconds=1)), packed(TaskPayload(task_id="x")), garbled):
        reservation.payload.CopyFrom(payload)
        assert await ends(pipeline, reservation, StatusCode.ABORTED) == ["ignore"]
    pipeline.backend.reservations.clear()

    assert await ends(pipeline, reservation) == ["ignore"]
    assert await pipeline.state(task_id) == "PENDING"


async def test_reconciling_is_tried_again_until_the_backend_and_the_api_answer(pipeline):
    task_id, reservation = await pipeline.place()
    pipeline.backend.force = lambda verb, name: StatusCode.INTERNAL
    assert await ends(pipeline, reservation, StatusCode.DEADLINE_EXCEEDED) == ["transient"]

    pipeline.backend.force = lambda verb, name: None
    pipeline.relay.fail_calls_with = StatusCode.NOT_FOUND
    assert await pipeline.step() == ["transient"]

    pipeline.relay.fail_calls_with = None
    assert await pipeline.step() == ["ok"]
    assert await pipeline.state(task_id) == "EXPIRED"


async def test_an_item_that_crashes_its_handler_fails_alone(pipeline, monkeypatch):
    placed = [await pipeline.place() for _ in range(5)]
    for _, reservation in placed:
        await pipeline.claim(reservation)
    placed[3][1].assigned_bot_id = "poison"
    real = reconcile.bot_internal_error
    monkeypatch.setattr(
        reconcile, "bot_internal_error", lambda one: 1 / 0 if one.assigned_bot_id else real(one)
    )
    for _, reservation in placed:
        pipeline.end(reservation, StatusCode.ABORTED)
        await pipeline.announce(reservation)

    assert await pipeline.step() == ["ok", "ok", "ok", "transient", "ok"]
    assert [await pipeline.state(task_id) for task_id, _ in placed] == [
        *("BOT_DIED", "BOT_DIED", "BOT_DIED", "RUNNING", "BOT_DIED")
    ]
