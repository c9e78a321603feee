"""Configuring a pool, looking into it, and who may do which."""

import asyncio
import traceback
import urllib.request
from datetime import UTC, datetime
from unittest.mock import Mock

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import code_pb2

from slotwise.backend.reservations import scheduling
from slotwise.db.notifications import Channel, Listener
from slotwise.farmfile.load import load_farm
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.placement import SpanPlans
from slotwise.v1 import batch_reservations_pb2, pools_pb2
from slotwise.v1.scheduling_pb2 import Eviction
from tests.backend.harness import code_of, free_address, refusal, reservation, seconds
from tests.support.waiting import eventually

FOR_EVER = seconds(10**8)
LICENCE = {"request": "rusage[license=1]"}


def licences(count):
    return f"resources: {{license: {{shared: {count}}}}}"


async def test_a_farm_file_is_shown_as_a_difference_and_applies_with_no_restart(backend):
    bot = await backend.join(slots=4)
    dry = await backend.pools("ApplyFarm", text=licences(1), validate_only=True)
    assert (list(dry.changes), dry.version) == (["+ resources.license: {shared: 1}"], 0)
    assert (await backend.apply(licences(1))).version == 1
    assert (await backend.apply(licences(1))).version == 1
    await backend.create_many([reservation(one, demand=LICENCE) for one in "ab"])
    assert list(await bot.check_in()) == ["a"]
    await backend.apply(licences(2))
    assert list(await bot.check_in()) == ["a", "b"]
    await backend.restart()
    assert await backend.pools("GetFarm") == pools_pb2.FarmFile(text=licences(2), version=2)


async def test_the_other_roles_are_told_of_each_new_resource_and_farm_file(backend):
    heard = []
    listener = Listener(backend.settings.database_url)
    listener.subscribe(Channel.POOLS, lambda: heard.append(1))
    listening = asyncio.create_task(listener.run())
    await eventually(lambda: len(heard) == 1)
    await backend.join(fpga=1)
    await eventually(lambda: len(heard) == 2)
    await backend.apply(licences(1))
    await eventually(lambda: len(heard) == 3)
    listening.cancel()
    await backend.apply("")
    ((known,),) = await backend.database.rows("SELECT known_resources FROM pool")
    assert {"fpga", "license", "slots"} <= set(known)


async def test_a_bad_farm_file_is_refused_with_its_cause_and_changes_nothing(backend):
    for text, cause in (
        ("\nqueues: {a: {parent: b}}", "line 2"),
        ("scheduler: {plugins: [nothing]}", "no plugin 'nothing'"),
        ("# \0", "line 1"),
    ):
        error = await refusal(backend.apply(text))
        assert error.code().name == "INVALID_ARGUMENT"
        assert cause in error.details()
    assert (await backend.pools("GetFarm")).version == 0


async def test_a_queue_or_namespace_with_work_cannot_be_removed(backend):
    await backend.apply("{queues: {q: {}}, namespaces: {n: {}}}")
    demand = {"queue": "q", "namespace": "n", "task_id": "7"}
    await backend.create("r", demand=demand, match_timeout=FOR_EVER)
    for text, gone in (("namespaces: {n: {}}", "queue 'q'"), ("queues: {q: {}}", "namespace 'n'")):
        error = await refusal(backend.apply(text))
        assert error.code().name == "FAILED_PRECONDITION"
        assert f"the {gone} still has tasks, such as 7" in error.details()
    await backend.cancel("r")
    await backend.apply("")


async def test_a_lowered_count_stops_new_starts_and_lasts_until_a_file_is_applied(backend):
    await backend.apply(licences(2))
    bot = await backend.join(slots=4)
    await backend.create_many([reservation(one, demand=LICENCE) for one in "abc"])
    await backend.pools("SetSharedCount", resource="license", count=1)
    await backend.apply((await backend.pools("GetFarm")).text + "\nqueues: {q: {}}")
    await backend.pools("SetSharedCount", resource="license", count=0)
    await backend.restart()
    assert [lease.id for lease in (await bot.complete("a")).leases] == ["b"]
    assert (await backend.pools("GetFarm")).text.startswith(licences(0))
    await backend.apply(licences(3))
    await backend.restart()
    assert list(await bot.check_in()) == ["b", "c"]
    await backend.pools("SetSharedCount", resource="license", count=0)
    assert await code_of(backend.pools("SetSharedCount", resource="licence")) == "NOT_FOUND"
    negative = backend.pools("SetSharedCount", resource="license", count=-1)
    assert await code_of(negative) == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "text",
    [
        "resources: {a: &both {shared: 4}, b: *both}",
        "resources: {a: {shared: &n 4}, b: {shared: *n}}",
        "resources: {b: &base {shared: 4}, a: {<<: *base}}",
        '\ufeff{"resources": {"a": {"shared": "4"}, "b": {"shared": 4}}}',
    ],
)
async def test_the_file_in_force_has_the_count_that_was_set_however_it_was_written(backend, text):
    await backend.apply(text)
    await backend.pools("SetSharedCount", resource="a", count=12)
    shown = (await backend.pools("GetFarm")).text
    assert {name: one.shared for name, one in load_farm(shown).resources.items()} == {
        "a": 12,
        "b": 4,
    }
    assert not (await backend.apply(shown)).changes


async def test_a_device_that_cannot_be_numbered_is_refused(backend):
    await backend.join(disk=5000, fpga=4)
    for name, cause in (("tmp", "amount of space"), ("swap", "swp"), ("disk", "'b1' has 5,000")):
        error = await refusal(backend.apply(f"resources: {{{name}: {{device: true}}}}"))
        assert cause in error.details()
    assert (await backend.apply("resources: {fpga: {device: true}}")).version == 1


async def test_a_hosts_memory_cannot_be_shared(backend):
    for name in ("mem", "swap"):
        error = await refusal(backend.apply(f"resources: {{{name}: {{shared: 2}}}}"))
        assert "belongs to a host" in error.details()


async def test_a_listing_names_the_offline_bot_that_a_task_waits_for(backend):
    await backend.join("other")
    mac = await backend.join("mac", {"os": "mac"}, poll=False)
    await backend.create("r", {"os": "mac"})
    mac.message.status = bots_pb2.BOT_TERMINATING
    await mac.check_in()
    listed = await backend.pools("ListPendingReasons", reservation_ids=["r"])
    explained = await backend.pools("ExplainWait", reservation_id="r")
    for why in (listed.reasons["r"], explained):
        assert why.message.startswith("the bot mac, which has the dimensions")


async def test_a_stored_file_that_calls_tmp_a_device_shuts_out_no_bot(backend):
    await backend.stop()
    stored = "resources: {tmp: {device: true}}"
    await backend.database.rows("UPDATE pool SET farm_text = %s RETURNING name", stored)
    await backend.start()
    bot = await backend.join(tmp=2**39)
    await backend.create("r", demand={"request": f"rusage[tmp={2**38}]"})
    assert not (await bot.take("r")).placement.allocation.hosts[0].devices


async def test_a_stopped_queue_stays_stopped_until_it_is_resumed_or_removed(backend):
    await backend.apply("queues: {q: {}}")
    bot = await backend.join(slots=2)
    for queue in ("default", "q"):
        await backend.pools("StopQueue", queue=queue)
    await backend.apply("")
    await backend.apply("queues: {q: {}}")
    await backend.restart()
    await backend.create_many([reservation("held"), reservation("free", demand={"queue": "q"})])
    assert list(await bot.check_in()) == ["free"]
    assert await backend.reason("held") == "QUEUE_STOPPED"
    await backend.pools("ResumeQueue", queue="default")
    assert "held" in await bot.check_in()
    assert await code_of(backend.pools("StopQueue", queue="none")) == "NOT_FOUND"


async def test_a_drain_lets_work_finish_and_outlasts_restarts_of_both_sides(backend):
    bot = await backend.join(slots=2)
    await backend.create("running")
    await bot.take("running")
    assert (await backend.pools("DrainBot", bot="b1")).state == pools_pb2.Bot.DRAINING
    await backend.create("next")
    assert not (await bot.complete("running")).leases
    await backend.restart()
    await bot.open()
    assert (await bot.check_in(), await backend.bot_states()) == ({}, {"b1": "DRAINED"})
    await backend.pools("UndrainBot", bot="b1")
    await bot.take("next")
    assert "did you mean 'b1'" in (await refusal(backend.pools("DrainBot", bot="b11"))).details()


async def test_a_drains_deadline_evicts_even_after_a_restart(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")
    await backend.pools("DrainBot", bot="b1", deadline=seconds(0.4))
    await backend.restart()
    assert (await bot.revocation("r")).eviction.cause == Eviction.DRAINED
    await bot.complete("r")
    ended = await backend.get("r")
    assert (ended.status.code, ended.eviction.cause) == (code_pb2.ABORTED, Eviction.DRAINED)


@pytest.mark.parametrize(
    ("farm", "victim", "winner", "cause"),
    [
        ("queues: {default: {preempt: true}}", {}, {}, Eviction.PREEMPTED),
        (
            "queues: {t: {}, a: {parent: t, quota: {slots: 1}, reclaim: true}, b: {parent: t}}",
            {"queue": "b"},
            {"queue": "a"},
            Eviction.RECLAIMED,
        ),
    ],
    ids=["preempt", "reclaim"],
)
async def test_a_victim_keeps_its_room_until_it_exits_and_learns_for_whom(
    launch, farm, victim, winner, cause
):
    backend = await launch(regroup_timeout=600)
    await backend.apply(farm)
    bot = await backend.join()
    await backend.create("victim", priority=100, demand=victim)
    await bot.take("victim")
    await backend.create("winner", priority=50, demand=winner | {"task_id": "9"})
    await backend.restart()
    eviction = (await bot.revocation("victim")).eviction
    assert (eviction.cause, eviction.for_task) == (cause, "9")
    assert await backend.reason("winner") == "AWAITING_EVICTION"
    assert [lease.id for lease in (await bot.complete("victim")).leases] == ["winner"]
    ended = await backend.get("victim")
    assert (ended.status.code, ended.eviction) == (code_pb2.ABORTED, eviction)


async def test_bots_are_listed_in_pages_with_their_state_and_use(backend):
    await backend.join("busy", {"os": "Linux"}, slots=2, mem=100)
    await backend.create("r", demand={"request": "rusage[mem=30]"})
    await backend.join("idle")
    for name, status in (("sick", bots_pb2.UNHEALTHY), ("gone", bots_pb2.BOT_TERMINATING)):
        bot = await backend.join(name)
        bot.message.status, bot.message.status_message = status, "disk\x1b full"
        await bot.update()
    first = await backend.pools("ListBots", page_size=3)
    rest = await backend.pools("ListBots", page_size=3, page_token=first.next_page_token)
    busy, _, _, sick = *first.bots, *rest.bots
    assert not rest.next_page_token
    assert (busy.used, list(busy.dimensions)) == ({"slots": 1, "mem": 30}, ["os=Linux"])
    assert sick.message == "disk? full"
    assert await backend.bot_states() == {
        "busy": "BUSY",
        "gone": "OFFLINE",
        "idle": "IDLE",
        "sick": "UNHEALTHY",
    }


async def test_a_demand_that_no_host_could_hold_is_told_so(backend):
    await backend.join(labels={"os": "Linux"}, mem=1024)
    for fields, reason in (
        ({"demand": {"request": "rusage[mem=1G]"}, "dimensions": ["os=Mac|Linux", "id=b1"]}, ""),
        ({"demand": {"request": "rusage[mem=2G]"}}, "TOO_BIG"),
        ({"dimensions": ["id=b2"]}, "NO_HOST_MATCHES"),
    ):
        assert (await backend.pools("CheckDemand", "user", **fields)).obstacle.reason == reason
    assert await code_of(backend.pools("CheckDemand", dimensions=["os"])) == "INVALID_ARGUMENT"
    assert await code_of(backend.pools("CheckDemand", "confined")) == "PERMISSION_DENIED"
    assert await code_of(backend.pools("CheckDemand", pool="other")) == "NOT_FOUND"


TWO_TEAMS = """
resources: {license: {shared: 1}}
limits: {each: {per: user, max: {slots: 5}}, team: {per: namespace, max: {slots: 5}}}
namespaces: {chip-a: {labels: {team: a}}, chip-b: {labels: {team: b}}}
queues: {theirs: {namespaces: "team=b"}}
"""


async def two_teams(backend):
    """Task 1 of chip-b holds the licence, which 2 of chip-b and 3 of chip-a wait for."""
    await backend.apply(TWO_TEAMS)
    bot = await backend.join(slots=4)
    theirs = {"namespace": "chip-b", "user": "stranger", "queue": "theirs"}
    for task, demand in (("1", theirs), ("2", theirs), ("3", {"namespace": "chip-a"})):
        await backend.create(f"r{task}", demand=LICENCE | demand | {"task_id": task})
    return bot


async def test_usage_and_a_present_wait_are_given_with_their_numbers(backend):
    await two_teams(backend)
    usage = await backend.pools("GetPoolUsage", "viewer")
    assert [(one.name, one.pending, one.running) for one in usage.queues] == [
        ("default", 1, 0),
        ("theirs", 1, 1),
    ]
    assert (usage.shared[0].used, usage.used, usage.capacity) == (1, {"slots": 1}, {"slots": 4})
    assert {"stranger", "chip-b"} <= {limit.scope for limit in usage.limits}
    why = await backend.pools("ExplainWait", "user", task_id="2", reservation_id="r2")
    assert (why.reason, why.queue, why.place_in_queue) == ("SHARED_RESOURCE", "theirs", 1)
    assert list(why.holders) == list(why.timeline[0].holders) == ["1"]


async def test_a_confined_token_learns_nothing_of_tasks_in_other_namespaces(backend):
    await two_teams(backend)
    now = datetime.now(UTC) + seconds(1)

    def explain(task):
        asked = {"task_id": task, "reservation_id": f"r{task}", "trace_time": now}
        return backend.pools("ExplainWait", "confined", **asked)

    own = await explain("3")
    assert own.reason == "SHARED_RESOURCE" and "task 3" in own.trace
    assert not own.holders and not own.timeline[0].holders
    assert await explain("2") == await explain("404")
    reasons = await backend.pools("ListPendingReasons", "confined", reservation_ids=["r2", "r3"])
    assert list(reasons.reasons) == ["r3"]
    usage = await backend.pools("GetPoolUsage", "confined")
    assert not {"stranger", "chip-b"} & {limit.scope for limit in usage.limits}
    assert [(one.pending, one.running) for one in usage.queues] == [(1, 0), (0, 0)]


async def test_metrics_show_the_backlog_and_the_bots(launch):
    address = free_address()
    backend = await launch()
    await backend.join()
    await backend.create_many([reservation("a"), reservation("b")])
    backend.settings.metrics_listen = address
    await backend.restart()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        return opener.open(f"http://{address}/metrics").read().decode()

    await eventually(lambda: 'slotwise_queue_pending{pool="default",queue="default"} 1' in scrape())
    for line in (
        'slotwise_bots{pool="default",state="busy"} 1',
        'slotwise_backend_leader{pool="default"} 1',
        "slotwise_queue_oldest_wait_seconds{",
        "slotwise_scheduler_session_seconds_count",
        "slotwise_backend_commit_seconds_count",
    ):
        assert line in scrape()


READERS = {"user", "viewer"}
ALLOWED = {
    **dict.fromkeys(["CreateBotSession", "UpdateBotSession"], frozenset({"bot"})),
    **{f"{verb}Reservation": {"worker"} for verb in ("Create", "Get", "Cancel")},
    **{f"Batch{verb}Reservations": {"worker"} for verb in ("Create", "Get", "Cancel", "Retime")},
    **dict.fromkeys(["GetFarm", "ListBots", "GetPoolUsage", "ListPendingReasons"], READERS),
    "ListWork": READERS,
    **dict.fromkeys(["ExplainWait", "CheckDemand"], READERS),
    **dict.fromkeys(["ApplyFarm", "SetSharedCount", "DrainBot", "UndrainBot"], frozenset()),
    **dict.fromkeys(["BatchDrainBots", "BatchUndrainBots", "RemoveBots"], frozenset()),
    "GetUnmetDemand": {"viewer"},
    **dict.fromkeys(["StopQueue", "ResumeQueue", "ExportRecording"], frozenset()),
}


async def test_each_call_is_open_to_exactly_its_roles_and_admins(backend):
    async def is_allowed(method, token):
        kind = (
            backend.channel.unary_stream if method.server_streaming else backend.channel.unary_unary
        )
        stub = kind(f"/{method.containing_service.full_name}/{method.name}")
        call = backend.call(stub, GetMessageClass(method.input_type)().SerializeToString(), token)
        if method.server_streaming:
            call = asyncio.ensure_future(drain(call))
        (result,) = await asyncio.gather(call, return_exceptions=True)
        code = result.code() if isinstance(result, grpc.RpcError) else grpc.StatusCode.OK
        assert code != grpc.StatusCode.INTERNAL
        return code not in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED)

    async def drain(call):
        return [message async for message in call]

    tokens = ("admin", "worker", "bot", "user", "viewer", "no-such-token")
    found = {
        method.name: {token for token in tokens if await is_allowed(method, token)}
        for module in (bots_pb2, reservations_pb2, batch_reservations_pb2, pools_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    }
    assert found == {name: {"admin", *roles} for name, roles in ALLOWED.items()}


@pytest.mark.parametrize(
    "broken", [(Search, "place"), (SpanPlans, "plans")], ids=["core", "built-in"]
)
async def test_the_schedulers_own_error_is_logged_once_and_reported_as_ours(
    backend, monkeypatch, broken
):
    def fail(*_):
        raise KeyError("injected")

    bots = [await backend.join(name, slots=1) for name in "ab"]
    logged = []
    monkeypatch.setattr(scheduling, "log", Mock(error=lambda _, **fields: logged.append(fields)))
    with monkeypatch.context() as patch:
        patch.setattr(*broken, fail)
        await backend.create("r", demand={"task_id": "7", "min_slots": 2})
        await backend.join("c", slots=0)
        assert await backend.reason("r") == "INTERNAL"
        why = await backend.pools("ExplainWait", reservation_id="r")
        assert why.reason == "INTERNAL" and "fault in Slotwise's scheduler" in why.message
    (entry,) = logged
    assert entry["task"] == "7"
    assert 'raise KeyError("injected")' in "".join(traceback.format_exception(entry["exc_info"]))
    await backend.join("d", slots=0)
    assert "r" in await bots[0].check_in()


async def test_a_listing_gives_the_same_numbers_as_why(backend):
    await backend.apply(licences(2))
    bot = await backend.join(slots=4)
    await backend.create_many([reservation(one, demand=LICENCE) for one in "ab"])
    await backend.create("r", demand={"request": "rusage[license=2]"})
    await bot.take("a")
    await bot.complete("a")

    listed = (await backend.pools("ListPendingReasons", reservation_ids=["r"])).reasons["r"]
    why = await backend.pools("ExplainWait", reservation_id="r")
    assert listed.message == why.message == "shared license: 1 of 2 in use, needs 2"
