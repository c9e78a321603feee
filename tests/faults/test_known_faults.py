"""Faults that other schedulers have shipped, each forced once on real processes."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from slotwise.client import Client, TaskSpec, succeeded, task_filter
from slotwise.common.channels import bearer, open_channel
from slotwise.db.notifications import Channel, Listener
from slotwise.v1.pools_pb2 import ListBotsRequest
from slotwise.v1.pools_pb2_grpc import PoolsStub
from slotwise.v1.task_pb2 import Attempt, Task
from tests.bot.support import is_running, numbers_in, sh, until_exists
from tests.faults.network import Harm
from tests.faults.old_snapshot import FEWEST_TASKS, hold_a_snapshot
from tests.faults.recovery import cut_off_from_postgres, frozen, killed, run_one
from tests.faults.rig import running_rig
from tests.support.waiting import eventually, wait_until

SLOTS = 12


@pytest.fixture(scope="module")
def shared_rig():
    settings = {"SLOTWISE_LEADER_TIMEOUT": "3s"}
    with running_rig(backends=2, bots=2, slots=SLOTS, settings=settings) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.farm.wait_ready()
    run_one(shared_rig)
    yield shared_rig
    print(shared_rig.farm.logs())


def submit(rig, folder, script, **options):
    spec = TaskSpec(sh(f"echo $$ >> starts; {script}"), cwd=folder, **options)
    return rig.farm.client().submit(spec)


def attempts_at_the_end(rig, task_id):
    return [attempt.state for attempt in rig.farm.client().wait(task_id, timeout=120).attempts]


def test_a_task_whose_lease_was_lost_on_the_way_runs_once_and_spends_no_retry(rig, tmp_path):
    bot, leader = rig.farm.all("bot")[0], rig.leader()
    on_the_bot = {"dimensions": f"id={bot.name}"}
    attempts_at_the_end(rig, rig.farm.client().submit(TaskSpec(["true"], **on_the_bot)))
    with rig.network.harming(Harm.LOSE_REPLIES, caller=bot, destination=leader.name) as rule:
        task_id = submit(rig, tmp_path, "", **on_the_bot)
        wait_until(lambda: b"slotwise.v1.TaskPayload" in rule.swallowed)
        assert rig.farm.client().get(task_id).state == Task.PENDING
    assert attempts_at_the_end(rig, task_id) == [Attempt.SUCCEEDED]
    assert len(numbers_in(tmp_path / "starts")) == 1


def test_a_submit_whose_reply_was_lost_after_its_commit_makes_one_task(rig):
    def stored():
        return [task.id for task in rig.farm.client().list_tasks(task_filter(name="unheard"))]

    with Client(rig.server, rig.farm.admin_token) as client, ThreadPoolExecutor(1) as thread:
        client.user_name()
        with rig.network.harming(Harm.LOSE_REPLIES, destination="api"):
            reply = thread.submit(client.submit, TaskSpec(["true"], name="unheard"))
            wait_until(stored)
            assert not reply.done()
        assert [reply.result()] == stored()


def test_an_urgent_task_that_always_fails_in_set_up_gives_way(rig, tmp_path, monkeypatch):
    client = rig.farm.client()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input").write_text("right")
    whole_bot = {"slots": SLOTS, "request": "span[hosts=1]"}
    doomed, *others = client.prepare(
        [TaskSpec(["true"], inputs="input", priority=1, **whole_bot)]
        + [TaskSpec(["true"], **whole_bot)] * 10
    )
    rig.farm.sql("UPDATE file_chunk SET data = 'wrong'")
    doomed, *others = client.wait_all(client.submit_many([doomed, *others]), timeout=120)
    assert [attempt.state for attempt in doomed.attempts] == [Attempt.SETUP_FAILED] * 4
    assert doomed.state == Task.BOT_DIED
    assert "cannot fetch the input" in doomed.message
    assert all(map(succeeded, others))


def test_an_old_snapshot_shows_in_status_and_its_harm_clears_by_itself(rig):
    hold_a_snapshot(rig.farm, FEWEST_TASKS)


async def test_notifications_flow_again_after_postgres_crashes_under_idle_bots(rig):
    def listeners():
        query = "SELECT pid FROM pg_stat_activity WHERE query ~ '^(LISTEN|SHOW transaction_read)'"
        return len(rig.farm.sql(query))

    def sessions():
        return rig.farm.sql("SELECT session FROM bot ORDER BY name")

    # With no poll behind it, unlike those of the roles.
    listener, woken = Listener(rig.postgres.url), asyncio.Event()
    listener.subscribe(Channel.OUTPUT, woken.set)
    async with asyncio.timeout(120), asyncio.TaskGroup() as group:
        listening = group.create_task(listener.run())
        await woken.wait()
        everyone, before = 1 + sum(role.kind != "bot" for role in rig.farm.roles), sessions()
        await eventually(lambda: listeners() == everyone)
        woken.clear()
        rig.postgres.crash()
        rig.postgres.start()
        await woken.wait()
        await eventually(lambda: listeners() == everyone)
        woken.clear()
        rig.farm.sql(f"NOTIFY {Channel.OUTPUT}")
        await woken.wait()
        listening.cancel()
    run_one(rig)
    assert sessions() == before


def test_a_command_ends_while_postgres_is_down_and_loses_no_output(rig, tmp_path):
    task_id = submit(rig, tmp_path, f"echo before; {until_exists('go')}; seq 100000")
    (pid,) = wait_until(lambda: numbers_in(tmp_path / "starts"))
    rig.postgres.crash()
    (tmp_path / "go").touch()
    wait_until(lambda: not is_running(pid))
    rig.postgres.start()
    assert attempts_at_the_end(rig, task_id) == [Attempt.SUCCEEDED]
    lines = rig.farm.client().read_output(task_id)[0].split()
    assert lines == [b"before", *(b"%d" % number for number in range(1, 100_001))]


@pytest.mark.parametrize("fault", [killed, frozen, cut_off_from_postgres])
def test_bots_and_workers_find_the_standby_and_no_command_notices(rig, tmp_path, fault):
    task_id = submit(rig, tmp_path, until_exists("go"))
    wait_until(lambda: numbers_in(tmp_path / "starts"))
    leader = rig.leader()
    with fault(rig, leader):
        run_one(rig)
        assert rig.leader() is not leader
    (tmp_path / "go").touch()
    assert attempts_at_the_end(rig, task_id) == [Attempt.SUCCEEDED]
    rig.farm.cli("check")


def test_every_role_exits_cleanly_on_sigterm_even_if_nothing_answers(rig):
    with rig.network.harming(Harm.STALL):
        for role in rig.farm.roles:
            role.send(signal.SIGTERM)
        assert {role.name: role.process.wait(90) for role in rig.farm.roles} == {
            role.name: 0 for role in rig.farm.roles
        }
    for role in rig.farm.roles:
        role.start()


def test_a_question_that_is_with_a_frozen_leader_ends_when_another_takes_over(rig):
    pools, request = rig.farm.client().pools, ListBotsRequest()
    pools.ListBots(request)
    leader = rig.leader()
    with open_channel(rig.farm.server) as channel, frozen(rig, leader):
        metadata = bearer(rig.farm.admin_token)
        stuck = PoolsStub(channel).ListBots.future(request, metadata=metadata, timeout=60)
        wait_until(lambda: rig.leader() not in (leader, None))
        pools.ListBots(request)
        # On a very slow machine, it only ever meets the new leader.
        assert stuck.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.OK)
