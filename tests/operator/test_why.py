import time
from datetime import UTC, datetime

import pytest

from slotwise.client.specs import TaskSpec
from slotwise.common.errors import InputError
from slotwise.common.moments import parse_past
from slotwise.v1.pools_pb2 import Bot, GetPoolUsageRequest, ListBotsRequest
from slotwise.v1.tasks_pb2 import ExplainTaskRequest, ListTasksRequest
from tests.support.waiting import wait_until


def test_why_explains_a_wait_while_it_lasts_and_after_it_is_over(desk):
    desk.configure("resources: {vcs: {shared: 1}}")
    holder = desk.blocker("licence", request="rusage[vcs=1]", dimensions="id=bot2")
    desk.until_running(holder)
    task = desk.submit("true", request="select[hname==bot1] rusage[vcs=1]")
    desk.until_pending_for(task, "SHARED_RESOURCE")

    now = desk.farm.json("why", task)
    assert (now["reason"], now["holders"], now["place_in_queue"]) == (
        "SHARED_RESOURCE",
        [holder],
        1,
    )
    assert "vcs" in now["message"] and "1 of 1" in now["message"]
    moment = datetime.now(UTC).isoformat()

    desk.farm.cli("queues", "stop", "default")
    desk.until_pending_for(task, "QUEUE_STOPPED")
    desk.open("licence")
    desk.until_succeeded(holder)
    wait_until(lambda: not desk.client.pools.GetPoolUsage(GetPoolUsageRequest()).shared[0].used)
    desk.farm.cli("queues", "resume", "default")
    desk.until_succeeded(task)

    past = desk.farm.json("why", task)
    assert [span["reason"] for span in past["timeline"]] == ["SHARED_RESOURCE", "QUEUE_STOPPED"]
    assert past["timeline"][0]["holders"] == [holder]
    assert not past["trace"]
    head, timeline, trace = desk.farm.cli("why", task, "--at", moment).stdout.split("\n\n", 2)
    assert "no longer waits" in head
    assert f"held by {holder}" in timeline
    assert "vcs" in trace and "stopped" not in trace


def test_why_gives_the_hosts_ruled_out_and_the_reserved_start(desk):
    holder = desk.blocker(slots=2, dimensions="id=bot1", time_limit="1h")
    desk.until_running(holder)
    task = desk.submit("true", slots=2, request="select[hname==bot1]")
    desk.until_pending_for(task, "HOST_RESOURCES")

    first, *rest = desk.farm.cli("why", task).stdout.split("\n\n")[0].splitlines()

    assert first.startswith("HOST_RESOURCES: ")
    fields = [tuple(map(str.strip, line.strip().split("  ", 1))) for line in rest]
    assert any(value.startswith("2 hosts by select") for _, value in fields)
    assert {("Held by", holder), ("Reserved hosts", "bot1")} <= set(fields)
    start = datetime.fromisoformat(dict(fields)["Reserved start"])
    assert 3000 < start.timestamp() - time.time() < 3700


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" Now ", "2030-03-31T10:00Z"),
        ("10m ago", "2030-03-31T09:50Z"),
        ("1h30m", "2030-03-31T08:30Z"),
        ("9:05", "2030-03-31T07:05Z"),
        ("14:05", "2030-03-30T13:05Z"),
        ("09:05:30z", "2030-03-31T09:05:30Z"),
        ("2030-01-17 14:05", "2030-01-17T13:05Z"),
        ("2030-01-17t14:05:30+05:00", "2030-01-17T09:05:30Z"),
    ],
)
def test_a_moment_is_read_as_people_type_it_even_across_a_clock_change(in_berlin, text, meant):
    now = datetime.fromisoformat("2030-03-31T10:00Z").astimezone()
    assert parse_past(text, now) == datetime.fromisoformat(meant)


@pytest.mark.parametrize("text", ["", "1:", "25:00", "yesterday", "1405", "-5m", "0001-01-01"])
def test_what_is_no_moment_is_refused_with_examples(in_berlin, text):
    with pytest.raises(InputError, match="10m ago"):
        parse_past(text, datetime.now(UTC))


def test_why_and_ls_name_the_frozen_bot_that_a_task_was_given_to(make_farm):
    farm = make_farm(settings={"SLOTWISE_POLL_GAP": "1h", "SLOTWISE_ACK_TIMEOUT": "1h"})
    (bot,) = farm.all("bot")
    client = farm.client()
    client.wait(client.submit(TaskSpec(["true"])), timeout=60)
    wait_until(lambda: client.pools.ListBots(ListBotsRequest()).bots[0].state == Bot.IDLE)
    bot.freeze()
    task = client.submit(TaskSpec(["true"]))
    wait_until(lambda: client.get(task).pending_reason.reason == "ASSIGNED")

    listed = client.tasks.ListTasks(ListTasksRequest()).tasks[0]
    for reason in (listed.pending_reason, client.tasks.ExplainTask(ExplainTaskRequest(id=task))):
        assert reason.reason == "ASSIGNED"
        assert f"waits to be started by the bot {bot.name} (last heard" in reason.message
    bot.thaw()
    client.wait(task, timeout=60)
    assert "waits to be started" not in farm.cli("why", task).stdout


def test_why_names_the_offline_bot_that_a_task_asks_for(make_farm):
    farm = make_farm(bots=2)
    gone, _ = farm.all("bot")
    gone.stop()
    task = farm.cli("submit", "-d", f"id={gone.name}", "--wait-for-capacity", "true").stdout.strip()
    wait_until(lambda: farm.client().get(task).pending_reason.reason == "NO_HOST_MATCHES")

    why = farm.json("why", task)["message"]
    assert why.startswith(f"the bot {gone.name}, which has the dimensions that it asks for, is off")
