"""How reservations are created, read and cancelled, and each way that they end."""

import asyncio
from datetime import UTC, datetime

import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import code_pb2

from slotwise.backend.model import records as model
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.v1 import batch_reservations_pb2 as batch_pb2
from slotwise.v1.scheduling_pb2 import Revocation
from tests.backend.harness import PARENT, RESULT, code_of, name_of, refusal, reservation, seconds
from tests.support.waiting import eventually

FOR_EVER = seconds(10**8)


async def test_a_reservation_goes_through_each_state_and_ends_with_the_bots_result(backend):
    bot = await backend.join(poll=False)
    created = await backend.create("r", group_id="g")
    assert created.state == reservations_pb2.RESERVATION_PENDING
    lease = await bot.wait_for("r")
    assert lease.payload == created.payload
    assert await backend.state("r") == "ASSIGNED"
    await bot.report("r")
    assert await backend.state("r") == "ACTIVE"
    assert not (await bot.complete("r")).leases

    ended = await backend.get("r")
    assert ended.state == reservations_pb2.RESERVATION_COMPLETED
    assert (ended.status.code, ended.result, ended.assigned_bot_id) == (code_pb2.OK, RESULT, "b1")
    assert (ended.payload, ended.group_id) == (created.payload, "g")
    assert ended.allocation.hosts[0].resources == {"slots": 1}
    assert await backend.count("reservation") == 0


async def test_a_second_create_is_refused_while_it_lives_and_after_it_ends(backend):
    bot = await backend.join()
    await backend.create("r")
    assert await code_of(backend.create("r")) == "ALREADY_EXISTS"
    await bot.complete("r")
    assert await code_of(backend.create("r")) == "ALREADY_EXISTS"


async def test_a_create_fails_when_no_matching_bot_is_online(backend):
    await backend.join(labels={"os": "Linux"})
    error = await refusal(backend.create("r", {"os": "Mac"}))
    assert (error.code().name, error.details()) == (
        "FAILED_PRECONDITION",
        "no bot with os=Mac is online",
    )
    assert await code_of(backend.create("r", requested_bot_id="b2")) == "FAILED_PRECONDITION"
    assert await code_of(backend.get("r")) == "NOT_FOUND"


async def test_every_constraint_must_hold_and_any_of_its_values_will_do(backend):
    await backend.join("a", {"os": "Linux", "tool": "gcc"}, slots=9)
    await backend.join("b", {"os": "Mac", "tool": "gcc|clang"}, slots=9)
    both = await backend.create("both", {"os": "Linux|Mac", "tool": "clang"})
    named = await backend.create("named", requested_bot_id="a")
    assert (both.assigned_bot_id, named.assigned_bot_id) == ("b", "a")
    neither = backend.create("neither", {"os": "Linux", "tool": "clang"})
    assert await code_of(neither) == "FAILED_PRECONDITION"


async def test_a_zero_queuing_timeout_means_now_or_never(backend):
    await backend.join()
    first = await backend.create("first", queuing_timeout=seconds(0))
    assert first.state == reservations_pb2.RESERVATION_ASSIGNED
    assert await code_of(backend.create("late", queuing_timeout=seconds(0))) == "RESOURCE_EXHAUSTED"
    assert await code_of(backend.get("late")) == "NOT_FOUND"


async def test_a_request_that_no_host_could_hold_is_accepted_and_says_so(backend):
    await backend.join(mem=1024)
    created = await backend.create("r", demand={"request": "rusage[mem=2G]"})
    assert created.state == reservations_pb2.RESERVATION_PENDING
    assert created.pending_reason.reason == "TOO_BIG"


async def test_work_is_ordered_by_priority_then_queue_time_then_task_id(backend):
    bot = await backend.join(poll=False)
    early, late = datetime(2020, 1, 1), datetime(2020, 1, 2)
    await backend.create("plain-zero-is-100")
    await backend.create("after-default", priority=101)
    await backend.create("late", priority=5, demand={"queue_time": late, "task_id": "1"})
    await backend.create("index-10", priority=5, demand={"queue_time": early, "task_id": "2[10]"})
    await backend.create("index-9", priority=5, demand={"queue_time": early, "task_id": "2[9]"})
    await backend.create("our-zero", demand={"user": "u"})
    await backend.create("negative", priority=-1)
    order, reply = [], await bot.update()
    while reply.leases:
        order.append(reply.leases[0].id)
        reply = await bot.complete(order[-1])
    assert order == [
        *("negative", "our-zero", "index-9", "index-10", "late"),
        *("plain-zero-is-100", "after-default"),
    ]


async def test_the_match_timeout_ends_a_wait_with_no_matching_bot(backend):
    await backend.create("r", {"os": "Mac"}, match_timeout=seconds(0.1))
    assert (await backend.ended("r")).status.code == code_pb2.FAILED_PRECONDITION
    assert await backend.reconciled() == ["r"]


async def test_the_match_timeout_counts_only_once_the_busy_bot_has_gone(backend):
    bot = await backend.join()
    await backend.create("busy")
    await backend.create("r", match_timeout=seconds(0.05))
    await backend.create("clock", queuing_timeout=seconds(0.3))
    await backend.ended("clock")
    assert await backend.state("r") == "PENDING"
    bot.message.status = bots_pb2.BOT_TERMINATING
    await bot.complete("busy")
    assert (await backend.ended("r")).status.code == code_pb2.FAILED_PRECONDITION


async def test_a_reservation_that_waits_for_a_bot_runs_when_one_joins(backend):
    await backend.create("r", {"os": "Mac"}, match_timeout=FOR_EVER)
    assert await backend.reason("r") == "NO_HOST_MATCHES"
    await (await backend.join(labels={"os": "Mac"})).take("r")


@pytest.mark.parametrize("limit", ["queuing_timeout", "expire_time"])
async def test_a_wait_that_is_too_long_ends_deadline_exceeded(backend, limit):
    value = seconds(100) if limit == "queuing_timeout" else datetime.now(UTC) + seconds(100)
    await backend.create("r", match_timeout=FOR_EVER, demand={"user": "u"}, **{limit: value})
    await backend.skip(200)
    assert (await backend.ended("r")).status.code == code_pb2.DEADLINE_EXCEEDED


async def test_equal_match_and_queuing_timeouts_end_as_an_expiry(backend):
    await backend.create("r", match_timeout=seconds(0.1), queuing_timeout=seconds(0.1))
    assert (await backend.ended("r")).status.code == code_pb2.DEADLINE_EXCEEDED


async def test_a_run_that_is_too_long_ends_but_keeps_its_room_until_the_bot_stops(patient):
    bot = await patient.join()
    poll = bot.update()
    await patient.create("r", execution_timeout=seconds(100))
    await poll
    await bot.report("r")
    await patient.create("next")
    await patient.skip(200)
    assert (await patient.ended("r")).status.code == code_pb2.DEADLINE_EXCEEDED
    await bot.revocation("r")
    assert await patient.state("next") == "PENDING"
    assert [lease.id for lease in (await bot.complete("r")).leases] == ["next"]
    assert (await patient.get("r")).status.code == code_pb2.DEADLINE_EXCEEDED


async def test_the_expire_time_also_ends_a_run(patient):
    await patient.join()
    await patient.create("r", expire_time=datetime.now(UTC) + seconds(100))
    await patient.skip(200)
    assert (await patient.ended("r")).status.code == code_pb2.DEADLINE_EXCEEDED


async def test_our_own_reservation_outlives_its_backstops_while_the_bot_reports_it(patient):
    bot = await patient.join()
    soon = datetime.now(UTC) + seconds(100)
    await patient.create(
        "r", demand={"user": "u"}, execution_timeout=seconds(100), expire_time=soon
    )
    await bot.take("r")
    await patient.skip(200)
    await bot.complete("r")
    assert (await patient.ended("r")).status.code == code_pb2.OK


async def test_a_cancel_before_a_bot_takes_it_ends_it_with_nothing_to_reconcile(backend):
    await backend.create("r", match_timeout=FOR_EVER)
    assert await backend.cancel("r", "ONLY_IF_PENDING") == "CANCELED"
    ended = await backend.get("r")
    assert ended.state == reservations_pb2.RESERVATION_CANCELLED
    assert (ended.status.code, ended.payload.value) == (code_pb2.CANCELLED, b"r")
    assert await backend.cancel("r") == "TASK_ALREADY_FINISHED"
    assert await backend.reconciled() == []


async def test_a_cancel_reaches_a_full_bot_and_frees_nothing_until_it_completes(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")
    await backend.create("next")
    poll = bot.update()
    assert await backend.cancel("r", "ONLY_IF_PENDING") == "TASK_ALREADY_ASSIGNED"
    assert await backend.cancel("r") == "CANCELLING"
    (lease,) = (await poll).leases
    assert (lease.state, lease.revocation.cause) == (bots_pb2.CANCELLED, Revocation.CANCELLED)
    assert (await backend.state("r"), await backend.state("next")) == ("ACTIVE", "PENDING")
    await bot.complete("r")
    assert (await backend.state("r"), await backend.state("next")) == ("CANCELLED", "ASSIGNED")
    assert (await backend.get("r")).result == RESULT


async def test_a_cancel_ends_at_once_a_lease_that_was_never_sent(backend):
    bot = await backend.join()
    await backend.create("r")
    assert await backend.cancel("r") == "CANCELED"
    assert await bot.check_in() == {}


async def test_a_create_that_comes_after_its_cancel_is_born_cancelled(backend):
    bot = await backend.join()
    assert await code_of(backend.cancel("r")) == "NOT_FOUND"
    assert await code_of(backend.get("r")) == "NOT_FOUND"
    await backend.restart()
    assert (await backend.create("r")).state == reservations_pb2.RESERVATION_CANCELLED
    assert await bot.check_in() == {}
    assert await code_of(backend.create("r")) == "ALREADY_EXISTS"


async def test_racing_creates_and_cancels_leave_nothing_queued(backend):
    ids = [f"r{number}" for number in range(30)]
    calls = [(backend.create(one, match_timeout=FOR_EVER), backend.cancel(one)) for one in ids]
    racing = [call for number, pair in enumerate(calls) for call in pair[:: (-1) ** number]]
    await asyncio.gather(*racing, return_exceptions=True)
    assert {await backend.state(one) for one in ids} == {"CANCELLED"}


@pytest.mark.parametrize(
    ("report", "code"),
    [
        ({"result": None}, code_pb2.INTERNAL),
        ({"result": Any(value=bytes(2**20 + 1))}, code_pb2.INTERNAL),
        ({"status": {"code": code_pb2.DATA_LOSS, "message": "disk"}}, code_pb2.DATA_LOSS),
    ],
    ids=["no result", "huge result", "failed"],
)
async def test_a_bad_completion_sets_the_status(backend, report, code):
    bot = await backend.join()
    await backend.create("r")
    await bot.complete("r", **report)
    assert (await backend.get("r")).status.code == code


async def test_an_end_is_reconciled_unless_the_bot_says_it_is_settled(backend):
    bot = await backend.join(slots=2)
    await backend.create("settled")
    await backend.create("unsettled")
    await bot.complete("settled", settled=True)
    await bot.complete("unsettled")
    await bot.complete("unsettled")
    assert await backend.reconciled() == ["unsettled"]


async def test_a_settled_reservation_leaves_no_row_and_is_not_created_again(backend):
    bot = await backend.join()
    await backend.create("r")
    waiting = asyncio.ensure_future(code_of(backend.get("r", wait_seconds=3600)))
    await eventually(lambda: backend.look(lambda state: list(state.end_watchers)))
    await bot.complete("r", settled=True)

    assert await waiting == "NOT_FOUND"
    assert await code_of(backend.create("r")) == "ALREADY_EXISTS"
    assert await backend.cancel("r") == "TASK_ALREADY_FINISHED"
    assert await backend.count("reservation") == await backend.count("ended_reservation") == 0


async def test_a_new_leader_knows_the_ended_names_and_the_tombstones(backend):
    bot = await backend.join()
    await backend.create("ended")
    await bot.complete("ended")
    await refusal(backend.cancel("early"))
    await backend.restart()

    assert await code_of(backend.create("ended")) == "ALREADY_EXISTS"
    assert (await backend.create("early")).state == reservations_pb2.RESERVATION_CANCELLED


async def test_a_get_waits_for_the_end_and_no_longer_than_it_was_told(backend):
    bot = await backend.join()
    await backend.create("r")
    waiting = asyncio.ensure_future(backend.get("r", wait_seconds=40))
    brief = await backend.get("r", wait_seconds=1)
    assert brief.state == reservations_pb2.RESERVATION_ASSIGNED
    assert not waiting.done()
    await bot.complete("r")
    assert (await waiting).result == RESULT


async def test_ended_reservations_and_tombstones_are_deleted_after_their_time(launch):
    backend = await launch(ended_retention=0.2)
    await backend.create("r", match_timeout=FOR_EVER)
    await backend.create("live", match_timeout=FOR_EVER)
    await backend.cancel("r")
    await refusal(backend.cancel("never"))

    async def deleted():
        return await backend.count("ended_reservation") == 0

    await eventually(deleted)
    assert await code_of(backend.get("r")) == "NOT_FOUND"
    assert await backend.state("live") == "PENDING"


async def test_a_payload_that_was_let_go_from_memory_comes_back_from_the_database(
    backend, monkeypatch
):
    monkeypatch.setattr(model, "_KEPT_BODIES_BYTES", 0)
    await backend.create("runs", match_timeout=FOR_EVER)
    await backend.create("cancelled", match_timeout=FOR_EVER)
    assert await backend.look(lambda state: state.reservations["runs"].body) is None
    await backend.cancel("cancelled")
    assert (await backend.get("cancelled")).payload.value == b"cancelled"
    assert (await (await backend.join()).take("runs")).payload.value == b"runs"


async def test_fields_that_the_backend_owns_are_ignored_in_a_create(backend):
    created = await backend.create(
        "r", match_timeout=FOR_EVER, state="RESERVATION_COMPLETED", result=RESULT
    )
    assert created.state == reservations_pb2.RESERVATION_PENDING
    assert not created.HasField("result")


BAD = {
    "reservation.name": reservation("a/b"),
    "reservation.queuing_timeout": reservation("r", queuing_timeout=seconds(-1)),
    "reservation.match_timeout": reservation("r", match_timeout={"seconds": 2**62}),
    "reservation.expire_time": reservation("r", expire_time={"seconds": 2**62}),
    "reservation.demand.queue_time": reservation("r", demand={"queue_time": {"seconds": -5}}),
    "reservation.demand": reservation("r", demand={"backoffs": -1}),
    "reservation.demand.user": reservation("r", demand={"user": "a\0b"}),
    "reservation.demand.task_id": reservation("r", demand={"task_id": "\x1b[2J"}),
    "reservation.demand.queue": reservation("r", demand={"queue": "nowhere"}),
    "reservation.demand.request": reservation("r", demand={"request": "rusage[mem="}),
    "reservation.demand.time_limit": reservation("r", demand={"time_limit": seconds(-1)}),
    "reservation.constraints": reservations_pb2.Reservation(
        name=name_of("r"), constraints=[{"key": "label:os"}]
    ),
    "reservation": reservation("r", payload=Any(value=bytes(300_000))),
}


async def test_each_bad_item_of_a_batch_fails_alone_and_names_its_field(backend):
    await backend.join()
    slots = reservation("r", demand={"min_slots": -1})
    *bad, good, repeat = await backend.create_many(
        [*BAD.values(), slots, reservation("good"), reservation("good")]
    )
    assert {result.status.code for result in bad} == {code_pb2.INVALID_ARGUMENT}
    assert [result.status.message.partition(":")[0] for result in bad[:-1]] == list(BAD)
    assert (good.HasField("status"), repeat.status.code) == (False, code_pb2.ALREADY_EXISTS)
    assert await backend.count("reservation") == 1


async def test_batch_gets_and_cancels_answer_for_each_item(backend):
    await backend.create("r", match_timeout=FOR_EVER)
    asked = {"parent": PARENT, "names": [name_of("r"), name_of("unknown"), "nonsense"]}
    cancels = await backend.call(
        backend.batches.BatchCancelReservations,
        batch_pb2.BatchCancelReservationsRequest(**asked),
        "worker",
    )
    gets = await backend.call(
        backend.batches.BatchGetReservations,
        batch_pb2.BatchGetReservationsRequest(**asked),
        "worker",
    )
    for reply in (cancels, gets):
        codes = [result.status.code for result in reply.results]
        assert codes == [code_pb2.OK, code_pb2.NOT_FOUND, code_pb2.INVALID_ARGUMENT]
    assert gets.results[0].reservation.state == reservations_pb2.RESERVATION_CANCELLED


async def test_a_call_that_is_wrong_as_a_whole_is_refused(backend):
    elsewhere = reservations_pb2.CreateReservationRequest(parent="pools/other")
    for call in (
        backend.call(backend.reservations.CreateReservation, elsewhere, "worker"),
        backend.create_many([reservations_pb2.Reservation()] * 10_001),
        backend.cancel("r", intent=0),
        backend.get("r", wait_seconds=-1),
    ):
        assert await code_of(call) == "INVALID_ARGUMENT"


async def test_a_backlog_is_refused_with_a_retry_hint_and_bots_are_still_heard(
    backend, monkeypatch
):
    bot = await backend.join()
    monkeypatch.setattr("slotwise.backend.leader.loop.MAX_BACKLOG", -1)
    error = await refusal(backend.create("r"))
    assert error.code().name == "RESOURCE_EXHAUSTED"
    assert b"RetryInfo" in error.trailing_metadata()["grpc-status-details-bin"]
    assert await bot.check_in() == {}
