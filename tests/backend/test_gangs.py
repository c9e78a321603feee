"""Reservations with a lease on each of several bots."""

from datetime import UTC, datetime

import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import code_pb2

from slotwise.v1.scheduling_pb2 import Eviction, Revocation
from tests.backend.harness import RESULT, seconds

TWO_HOSTS = {"min_slots": 2, "request": "span[ptile=1]"}


async def gang(backend, **demand):
    """Its two bots, in rank order."""
    bots = {name: await backend.join(name) for name in ("a", "b")}
    created = await backend.create("g", demand=TWO_HOSTS | demand)
    return [bots[host.host] for host in created.allocation.hosts]


async def ready_gang(backend, **demand):
    members = await gang(backend, **demand)
    for member in members:
        await member.take("g", gang_ready=True)
    return members


async def test_each_member_gets_a_lease_with_its_rank_and_its_peers(backend):
    members = await gang(backend)
    for rank, member in enumerate(members):
        assert await backend.state("g") == "ASSIGNED"
        placement = (await member.take("g")).placement
        assert placement.rank == rank
        assert [host.host for host in placement.allocation.hosts] == [one.name for one in members]
    assert await backend.state("g") == "ACTIVE"


async def test_a_member_that_finishes_well_gives_back_only_its_share(backend):
    first, second = await ready_gang(backend)
    await second.complete("g", result=Any(value=b"rank 1"), settled=True)
    await backend.restart()
    await second.check_in()
    assert (await backend.create("next")).assigned_bot_id == second.name
    assert not (await first.check_in())["g"].HasField("revocation")
    await first.complete("g")
    ended = await backend.get("g")
    assert (ended.status.code, ended.result) == (code_pb2.OK, RESULT)


@pytest.mark.parametrize("all_settled", [True, False])
async def test_a_gang_leaves_nothing_only_if_every_member_is_settled(backend, all_settled):
    first, second = await ready_gang(backend)
    await second.complete("g", settled=all_settled)
    await backend.restart()
    await first.complete("g", settled=True)
    assert await backend.reconciled() == ([] if all_settled else ["g"])
    assert await backend.count("ended_reservation") == (not all_settled)


@pytest.mark.parametrize(
    ("report", "code"),
    [
        ({"ends_gang": True}, code_pb2.OK),
        ({"status": {"code": code_pb2.INTERNAL}}, code_pb2.INTERNAL),
    ],
    ids=["ends_gang", "fails"],
)
async def test_a_member_that_ends_the_gang_has_the_others_stopped(backend, report, code):
    first, second = await ready_gang(backend)
    await second.complete("g", **report)
    assert (await first.revocation("g")).cause == Revocation.GANG_ENDED
    assert await backend.state("g") == "ACTIVE"
    await first.complete("g", settled=True, result=Any(value=b"stopped"))
    ended = await backend.get("g")
    assert (ended.status.code, ended.result) == (code, RESULT)
    assert await backend.reconciled() == ["g"]


async def test_losing_a_member_of_a_ready_gang_stops_the_others(backend):
    first, second = await ready_gang(backend)
    await backend.restart()
    await second.open()
    assert (await first.revocation("g")).cause == Revocation.PEER_LOST
    await first.complete("g", settled=True)
    ended = await backend.get("g")
    assert (ended.status.code, ended.HasField("eviction")) == (code_pb2.ABORTED, False)
    assert await backend.reconciled() == ["g"]


async def test_a_gang_that_is_not_ready_in_time_is_evicted_without_waiting_for_the_absent(patient):
    await patient.apply("scheduler: {ready_timeout: 100s}")
    first, absent = await gang(patient)
    await first.take("g")
    await patient.skip(200)
    revocation = await first.revocation("g")
    assert revocation.cause == Revocation.EVICTED
    assert revocation.eviction.cause == Eviction.GANG_NOT_READY
    await first.complete("g")
    ended = await patient.get("g")
    assert (ended.status.code, ended.eviction) == (code_pb2.ABORTED, revocation.eviction)
    assert f"no answer from {absent.name}" in ended.status.message
    await patient.create("next", requested_bot_id=absent.name)
    assert await patient.state("next") == "PENDING"
    await absent.take("next")


async def test_a_ready_gang_outlasts_the_ready_timeout(patient):
    await patient.apply("scheduler: {ready_timeout: 100s}")
    first, second = await gang(patient)
    await first.complete("g", gang_ready=True)
    await second.take("g")
    await patient.skip(200)
    await second.complete("g")
    assert (await patient.get("g")).status.code == code_pb2.OK


async def test_losing_a_member_before_the_gang_is_ready_evicts_it(backend):
    first, second = await gang(backend)
    await first.take("g")
    await second.open()
    assert (await first.revocation("g")).eviction.cause == Eviction.GANG_NOT_READY


async def test_a_missed_acknowledgement_evicts_the_gang(launch):
    backend = await launch(ack_timeout=0.2)
    await gang(backend)
    assert (await backend.ended("g")).eviction.cause == Eviction.GANG_NOT_READY


async def test_the_last_allowed_backoff_is_followed_by_a_failure(backend):
    await backend.apply("scheduler: {ready_timeout: 100ms, max_backoffs: 2}")
    await gang(backend, backoffs=2, queue_time=datetime(2020, 1, 1))
    ended = await backend.ended("g")
    assert (ended.status.code, ended.HasField("eviction")) == (code_pb2.FAILED_PRECONDITION, False)
    assert "did not become ready in 3 tries" in ended.status.message


async def test_a_requeued_gang_waits_out_its_backoff_from_its_queue_time(backend):
    await backend.apply("scheduler: {backoff_base: 100s}")
    bot = await backend.join(slots=2)
    began = datetime.now(UTC) - seconds(199.5)
    await backend.create("nearly", demand={"backoffs": 2, "queue_time": began})
    await backend.create("waits", demand={"backoffs": 3, "queue_time": began})
    await bot.take("nearly")
    assert await backend.reason("waits") == "BACKOFF"


async def test_a_cancel_ends_a_gang_when_its_last_member_stops(backend):
    members = await ready_gang(backend)
    await backend.cancel("g")
    for member in members:
        assert await backend.state("g") == "ACTIVE"
        assert (await member.revocation("g")).cause == Revocation.CANCELLED
        await member.complete("g")
    assert await backend.state("g") == "CANCELLED"
