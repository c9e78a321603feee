"""Sessions, long polls, acknowledgements, and what happens when a bot goes quiet."""

import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import code_pb2

from slotwise.remoteworkers import bots_pb2
from slotwise.v1.scheduling_pb2 import Revocation
from tests.backend.harness import PARENT, HandBot, code_of, reservation, seconds
from tests.support.waiting import eventually

LICENCE = {"request": "rusage[license=1]"}
ONE_LICENCE = "resources: {license: {shared: 1}}"
SESSION_SECONDS = 100
# A session lapses only when a test skips ahead, and no other timeout comes first.
SKIPPED_SESSIONS = {"session_timeout": SESSION_SECONDS, "ack_timeout": 3600, "online_window": 3600}


async def polling(backend, name="b1"):
    await eventually(lambda: backend.look(lambda state: state.bots[name].poll))


async def test_a_session_is_named_by_the_server(backend):
    bot = await backend.join(poll=False)
    reply = await bot.open()
    assert reply.name.startswith(f"{PARENT}/botSessions/")
    assert (reply.bot_id, reply.worker) == ("b1", bot.message.worker)
    assert reply.expire_time.seconds


async def test_a_poll_returns_when_a_lease_arrives(backend):
    bot = await backend.join()
    poll = bot.update()
    await polling(backend)
    await backend.create("r")
    assert [(one.id, one.state) for one in (await poll).leases] == [("r", bots_pb2.PENDING)]


async def test_an_idle_poll_returns_before_its_deadline_and_touches_no_table(backend):
    bot = await backend.join()
    stored = await backend.count("recording_chunk")
    versions = await backend.database.rows("SELECT xmin::text FROM bot")
    assert not (await bot.update(timeout=10)).leases
    assert await backend.count("recording_chunk") == stored
    assert await backend.database.rows("SELECT xmin::text FROM bot") == versions


async def test_a_newer_update_ends_the_older_and_gets_the_news(backend):
    bot = await backend.join()
    older = bot.update()
    await polling(backend)
    newer = bot.update()
    assert not (await older).leases
    await backend.create("r")
    assert (await newer).leases[0].id == "r"


async def test_a_held_update_commits_its_completion_and_waits_for_news(backend):
    bot = await backend.join(slots=2)
    for one in ("done", "running"):
        await backend.create(one)
        await bot.take(one)
    bot.held["done"].state = bots_pb2.COMPLETED
    poll = bot.update(hold=True)
    await backend.ended("done")
    assert not poll.done()
    await backend.create("next")
    running, offered = (await poll).leases
    assert running == bots_pb2.Lease(id="running", state=bots_pb2.ACTIVE)
    assert offered.payload.value == b"next"


async def test_a_bot_that_states_no_capacity_has_one_slot(backend):
    bot = await backend.join()
    await backend.create_many([reservation("a"), reservation("b")])
    assert list(await bot.check_in()) == ["a"]


async def test_a_lease_carries_its_own_devices(backend):
    bot = await backend.join(slots=4, gpu=2)
    await backend.create_many(
        [reservation(one, demand={"request": "rusage[gpu=1]"}) for one in "abc"]
    )
    hosts = [lease.placement.allocation.hosts[0] for lease in (await bot.check_in()).values()]
    assert sorted(list(host.devices["gpu"].numbers) for host in hosts) == [[0], [1]]


async def test_bulky_leases_are_spread_over_replies_that_any_client_can_take(backend):
    bot = await backend.join(slots=20)
    payload = Any(value=bytes(250_000))
    await backend.create_many([reservation(f"r{n}", payload=payload) for n in range(20)])
    while len(bot.held) < 20:
        reply = await bot.update(hold=True)
        assert reply.ByteSize() < 4 * 2**20
        bot.held = {one.id: bots_pb2.Lease(id=one.id, state="ACTIVE") for one in reply.leases}


async def test_a_lease_whose_reply_was_lost_is_sent_again(backend):
    bot = await backend.join()
    await backend.create("r")
    assert (await bot.update()).leases == (await bot.update()).leases
    await bot.take("r")


async def test_a_revocation_whose_reply_was_lost_is_sent_again(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")
    await backend.cancel("r")
    for _ in range(2):
        assert (await bot.update()).leases[0].state == bots_pb2.CANCELLED


async def test_a_cancelled_lease_that_the_bot_never_got_is_freed_by_its_next_update(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.wait_for("r")
    assert await backend.cancel("r") == "CANCELLING"
    await bot.revocation("r")
    assert await bot.check_in() == {}
    assert await backend.state("r") == "CANCELLED"


async def test_a_missed_acknowledgement_aborts_and_the_bot_gets_no_more_until_it_polls(launch):
    backend = await launch(ack_timeout=0.3)
    bot = await backend.join(slots=2)
    await backend.create("r")
    ended = await backend.ended("r")
    assert (ended.status.code, await backend.reconciled()) == (code_pb2.ABORTED, ["r"])
    assert "did not acknowledge" in ended.status.message
    await backend.create("next")
    assert await backend.state("next") == "PENDING"
    assert "next" in await bot.check_in()


async def test_a_lease_that_the_bot_stops_listing_is_aborted_and_freed(launch):
    backend = await launch(ack_timeout=2)
    bot = await backend.join()
    await backend.create("r")
    await bot.report("r")
    bot.held.clear()
    bot.keep_alive()
    assert (await backend.ended("r")).status.code == code_pb2.ABORTED
    await eventually(lambda: backend.look(lambda state: not state.reservations))


async def test_one_stale_update_does_not_cost_a_lease(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")
    bot.held.clear()
    assert (await bot.check_in())["r"].state == bots_pb2.ACTIVE
    await bot.complete("r")
    assert (await backend.get("r")).status.code == code_pb2.OK


async def test_a_lease_that_the_backend_does_not_know_comes_back_abandoned(backend):
    bot = await backend.join()
    bot.held["stray"] = bots_pb2.Lease(id="stray", state=bots_pb2.ACTIVE)
    assert (await bot.revocation("stray")).cause == Revocation.ABANDONED


async def test_a_bot_that_has_stopped_polling_gets_no_lease(launch):
    backend = await launch(poll_gap=0.05)
    bot = await backend.join()
    await eventually(lambda: backend.look(lambda state: not state.bots["b1"].accepting))
    await backend.create("r")
    assert await backend.state("r") == "PENDING"
    await bot.take("r")


async def test_a_bot_that_hangs_up_gets_no_lease(backend):
    bot = await backend.join()
    poll = bot.update()
    await polling(backend)
    poll.cancel()
    await eventually(lambda: backend.look(lambda state: not state.bots["b1"].accepting))
    await backend.create("r")
    assert await backend.state("r") == "PENDING"


async def test_only_an_ok_bot_gets_leases_and_one_in_maintenance_is_still_online(launch):
    backend = await launch(online_window=0)
    bot = await backend.join()
    for status in (bots_pb2.UNHEALTHY, bots_pb2.HOST_REBOOTING, bots_pb2.INITIALIZING):
        bot.message.status = status
        await bot.update()
        await eventually(lambda: backend.look(lambda state: not state.bots["b1"].lately_online))
        assert await code_of(backend.create("r")) == "FAILED_PRECONDITION"
    bot.message.status = bots_pb2.MAINTENANCE
    await bot.update()
    await backend.create("r")
    assert await bot.check_in() == {}
    bot.message.status = bots_pb2.OK
    assert (await bot.update()).leases[0].id == "r"


async def test_a_silent_bot_is_lost_and_its_queue_waits_for_its_return(launch):
    backend = await launch(**SKIPPED_SESSIONS)
    bot = await backend.join()
    await backend.create_many([reservation("running"), reservation("queued")])
    await bot.report("running")
    await backend.skip(SESSION_SECONDS + 1)
    ended = await backend.ended("running")
    assert (ended.status.code, ended.HasField("eviction")) == (code_pb2.ABORTED, False)
    assert await code_of(bot.complete("running")) == "FAILED_PRECONDITION"
    await backend.create("during-the-reboot")
    assert await backend.state("queued") == "PENDING"
    await bot.open()
    await bot.take("queued")


async def test_a_bot_stops_counting_as_online_and_is_then_forgotten(launch):
    backend = await launch(session_timeout=100, online_window=200, bot_retention=300)
    await backend.join(poll=False)
    await backend.create("accepted", match_timeout=seconds(10**6))
    for _ in range(4):
        await backend.skip(101)
    await eventually(lambda: backend.look(lambda state: not state.bots))
    assert await code_of(backend.create("late")) == "FAILED_PRECONDITION"
    assert (await backend.state("accepted"), await backend.count("bot")) == ("PENDING", 0)


async def lose_a_holder(backend, farm=ONE_LICENCE, demand=LICENCE):
    await backend.apply(farm)
    lost = await backend.join("lost")
    await backend.create("first", demand=demand)
    await lost.report("first")
    other = await backend.join("other")
    await backend.create("second", demand=demand)
    for _ in range(2):
        await backend.skip(SESSION_SECONDS // 2 + 1)
        await other.check_in()
    assert (await backend.ended("first")).status.code == code_pb2.ABORTED
    return lost, other


async def test_a_lost_bots_licences_stay_held_across_a_restart_until_it_comes_back(launch):
    backend = await launch(**SKIPPED_SESSIONS)
    lost, other = await lose_a_holder(backend)
    assert await backend.reason("second") == "SHARED_RESOURCE"
    await backend.restart()
    await other.check_in()
    assert (await backend.state("second"), await backend.licences_used()) == ("PENDING", 1)
    await lost.open()
    assert "second" in await other.check_in()
    assert await backend.reconciled() == ["first"]


async def test_a_lost_bots_licences_are_freed_after_the_stated_time(launch):
    backend = await launch(**SKIPPED_SESSIONS, licence_hold=0.2)
    _, other = await lose_a_holder(backend)
    await other.wait_for("second")


async def test_removing_a_lost_bot_frees_its_licence_and_outlasts_a_restart(launch):
    backend = await launch(**SKIPPED_SESSIONS, licence_hold=3600)
    lost, other = await lose_a_holder(backend)
    assert (await backend.pools("RemoveBots", bots=["*"])).removed == [lost.name]
    await other.wait_for("second")
    await backend.restart()
    assert lost.name not in await backend.bot_states()


async def test_a_bot_that_restarts_ends_its_old_session_and_frees_all_it_held(backend):
    await backend.apply(ONE_LICENCE)
    old = await backend.join()
    await backend.create("r", demand=LICENCE)
    await old.take("r")
    poll = old.update()
    await polling(backend)
    new = HandBot(backend, "b1", {}, {})
    assert (await new.open()).replaced_another
    assert await code_of(poll) == "FAILED_PRECONDITION"
    assert await code_of(old.complete("r")) == "FAILED_PRECONDITION"
    assert (await backend.get("r")).status.code == code_pb2.ABORTED
    assert await backend.licences_used() == 0


async def test_an_unknown_session_is_not_found(backend):
    bot = await backend.join()
    for bot.session in ("", f"{PARENT}/botSessions/zz", f"{PARENT}/botSessions/ff-0"):
        assert await code_of(bot.update()) == "NOT_FOUND"


async def test_a_name_belongs_to_its_token_until_the_bot_says_goodbye(backend):
    bot = await backend.join()
    rival = HandBot(backend, "b1", {}, {})
    rival.token, rival.session = "other-bot", bot.session
    assert await code_of(rival.open()) == "PERMISSION_DENIED"
    assert await code_of(rival.update()) == "PERMISSION_DENIED"
    await backend.create("r")
    await bot.take("r")
    bot.message.status = bots_pb2.BOT_TERMINATING
    await bot.update()
    assert await code_of(rival.open()) == "PERMISSION_DENIED"
    await bot.complete("r")
    assert not (await rival.open()).replaced_another
    assert (await backend.get("r")).status.code == code_pb2.OK


async def test_a_bot_cannot_complete_anothers_lease(backend):
    await backend.join("a")
    await backend.create("r")
    await (await backend.join("b")).complete("r")
    assert await backend.state("r") == "ASSIGNED"


async def test_an_update_changes_only_what_its_mask_names(backend):
    bot = await backend.join(slots=1)
    bot.message.status = bots_pb2.MAINTENANCE
    bot.message.worker.capacities["slots"] = 4
    request = bots_pb2.UpdateBotSessionRequest(
        name=bot.session, bot_session=bot.message, update_mask={"paths": ["worker"]}
    )
    reply = await backend.call(backend.bots.UpdateBotSession, request, "bot")
    assert (reply.status, reply.worker.capacities["slots"]) == (bots_pb2.OK, 4)


async def test_a_bad_description_is_refused_and_stores_nothing(backend):
    for name, labels, capacities in (
        ("", {}, {}),
        ("a\0b", {}, {}),
        ("b" * 256, {}, {}),
        ("b", {}, {"slots": -1}),
        ("b", {}, {"mem": 2**62}),
        ("b", {}, {"gpu": 10**6}),
        ("b", {}, {"a\0": 1}),
        ("b", {"note": "x" * 300_000}, {}),
    ):
        assert (
            await code_of(HandBot(backend, name, labels, capacities).open()) == "INVALID_ARGUMENT"
        )
    assert await backend.count("bot") == 0


CAPS = {
    "LIMIT": ("limits: {one: {max: {tasks: 1}}}", {}),
    "LIMIT on slots": ("limits: {one: {per: user, max: {slots: 1}}}", {}),
    "LIMIT on hosts": ("limits: {one: {hosts: [lost, other], max: {tasks: 1}}}", {}),
    "QUOTA": ("queues: {default: {quota: {slots: 1}}}", {}),
    "ARRAY_THROTTLE": ("", {"array_id": "7", "array_throttle": 1}),
}


@pytest.mark.parametrize("cap", CAPS)
async def test_a_lost_bots_task_counts_against_its_cap_until_the_bot_comes_back(launch, cap):
    backend = await launch(**SKIPPED_SESSIONS)
    lost, other = await lose_a_holder(backend, *CAPS[cap])
    assert await backend.reason("second") == cap.split()[0]
    listed = await backend.pools("ListPendingReasons", reservation_ids=["second"])
    # The scheduler names no holders of a limit on some hosts.
    assert cap == "LIMIT on hosts" or "lost its bot lost" in listed.reasons["second"].message
    await backend.restart()
    assert await other.check_in() == {}
    await lost.open()
    assert "second" in await other.check_in()


async def test_a_lost_bots_task_under_no_cap_is_forgotten_at_once(launch):
    backend = await launch(**SKIPPED_SESSIONS)
    await lose_a_holder(backend, "", {})
    assert await backend.look(lambda state: list(state.reservations)) == ["second"]


async def test_a_plain_bot_that_answers_a_cancel_with_cancelled_frees_its_slot(backend):
    bot = await backend.join()
    await backend.create_many([reservation("first"), reservation("second")])
    await bot.take("first")
    assert await backend.cancel("first") == "CANCELLING"
    await bot.revocation("first")
    bot.held["first"].state = bots_pb2.CANCELLED
    assert [lease.id for lease in (await bot.update()).leases] == ["second"]
    assert await backend.state("first") == "CANCELLED"
    # If that reply is lost the bot says it again, and must not be told to cancel once more.
    assert list(await bot.check_in()) == ["second"]


async def test_a_bot_that_holds_its_updates_keeps_the_slot_while_it_stops_a_command(backend):
    bot = await backend.join()
    await backend.create_many([reservation("first"), reservation("second")])
    await bot.take("first")
    await backend.cancel("first")
    bot.held["first"].state = bots_pb2.CANCELLED
    assert [lease.id for lease in (await bot.update(hold=True, timeout=10)).leases] == ["first"]
    assert await backend.state("second") == "PENDING"
