import re

import pytest

from slotwise.client import SlotwiseError
from slotwise.client.retries import is_transient
from slotwise.v1.pools_pb2 import ListBotsRequest
from tests.support.waiting import wait_until

TREE = """
queues:
  company: {}
  a: {parent: company, quota: {slots: 4}}
  b: {parent: company, quota: {slots: 2}, reclaim: true}
"""


def test_reclaim_gives_the_victim_its_grace_records_who_evicted_it_and_queues_it_again(desk):
    desk.configure(TREE)
    log = "log.$SLOTWISE_TASK_ID"
    script = (
        f"trap 'sleep 0.5; echo saved >> {log}; exit 0' TERM; echo started >> {log}; "
        "until [ -e go ]; do sleep 0.1; done"
    )
    bulk = [desk.submit(script, queue="a", grace="1m") for _ in range(6)]
    wait_until(lambda: len(list(desk.folder.glob("log.*"))) == 6)
    lines = [re.split(r"(?<=\S)  +", line) for line in desk.farm.cli("queues").stdout.splitlines()]
    assert lines[1][0] == "company"
    assert lines[2] == ["  a", "open", "slots=4", "slots=6", "slots=2", "6", "0", "-"]

    mine = desk.submit("cat log.* > seen", queue="b")

    desk.until_succeeded(mine)
    assert (desk.folder / "seen").read_text().count("saved") == 1
    desk.open()
    (victim,) = [task.id for task in desk.until_succeeded(*bulk) if len(task.attempts) > 1]
    evicted, again = desk.farm.json("show", victim)["attempts"]
    assert (evicted["state"], again["state"]) == ("EVICTED", "SUCCEEDED")
    assert (evicted["eviction"]["cause"], evicted["eviction"]["for_task"]) == ("RECLAIMED", mine)
    assert (desk.folder / f"log.{victim}").read_text().split() == ["started", "saved", "started"]


def test_a_stopped_queue_starts_nothing_until_it_resumes_or_the_task_moves(desk):
    desk.configure(TREE)
    running = desk.blocker(queue="a")
    desk.until_running(running)

    desk.farm.cli("queues", "stop", "a")

    stays, moves = desk.submit("true", queue="a"), desk.submit("true", queue="a")
    desk.until_pending_for(stays, "QUEUE_STOPPED")
    desk.until_pending_for(moves, "QUEUE_STOPPED")
    queue = next(one for one in desk.farm.json("queues") if one["name"] == "a")
    assert (queue["stopped"], queue["running"], queue["pending"]) == (True, 1, 2)

    desk.farm.cli("move", moves, "--queue", "b")
    assert desk.until_succeeded(moves)[0].queue == "b"
    assert desk.state(stays) == "PENDING"

    desk.farm.cli("queues", "resume", "a")
    desk.until_succeeded(stays)
    assert desk.state(running) == "RUNNING"


def test_resuming_a_queue_below_a_stopped_one_says_that_it_still_waits(desk):
    desk.configure(TREE)
    desk.farm.cli("queues", "stop", "company")
    assert "above it is stopped" in desk.farm.cli("queues", "resume", "a").stderr
    assert "stopped" not in desk.farm.cli("queues", "resume", "company").stderr


def test_a_subcommand_acts_on_the_pool_that_is_named_before_it(desk):
    elsewhere = {"SLOTWISE_POOL": "elsewhere"}
    desk.farm.cli("queues", "--pool", "default", "stop", "default", env=elsewhere)
    assert desk.farm.json("queues")[0]["stopped"]
    desk.farm.cli("queues", "resume", "default", "--pool", "default", env=elsewhere)


def test_a_drained_bot_finishes_its_work_and_takes_no_more_until_undrained(desk):
    running = desk.blocker(dimensions="id=bot1")
    desk.until_running(running)

    assert desk.farm.json("drain", "bot1")["state"] == "DRAINING"

    waiting = desk.submit("true", dimensions="id=bot1", wait_for_capacity=True)
    rows = [line.split()[:4] for line in desk.farm.cli("bots").stdout.splitlines()[1:3]]
    assert rows == [["bot1", "DRAINING", "1", "1/2"], ["bot2", "IDLE", "0", "0/2"]]
    desk.open()
    desk.until_succeeded(running)
    wait_until(lambda: desk.farm.json("bots")[0]["state"] == "DRAINED")
    assert desk.state(waiting) == "PENDING"
    desk.farm.cli("undrain", "bot1")
    desk.until_succeeded(waiting)


def test_a_task_that_exits_0_in_a_forced_drain_is_evicted_and_runs_again_before_dependants(desk):
    script = (
        "trap 'echo stopped >> log; exit 0' TERM; echo started >> log; "
        '[ "$SLOTWISE_ATTEMPT" = 1 ] && while :; do sleep 0.1; done; echo finished >> log'
    )
    task = desk.submit(script)
    dependant = desk.submit("echo dependant >> log", after=task)
    wait_until((desk.folder / "log").exists)
    bot = desk.client.get(task).attempts[0].bot

    desk.farm.cli("drain", bot, "--deadline", "0s")

    desk.until_succeeded(task, dependant)
    desk.farm.cli("undrain", bot)
    first, second = desk.farm.json("show", task)["attempts"]
    assert (first["state"], first["exit_code"]) == ("EVICTED", 0)
    assert first["eviction"]["cause"] == "DRAINED" and second["bot"] != bot
    expected = ["started", "stopped", "started", "finished", "dependant"]
    assert (desk.folder / "log").read_text().split() == expected


def test_a_mistyped_pool_is_refused_and_not_waited_for(desk):
    with pytest.raises(SlotwiseError, match="has ever served the pool 'defualt'") as refusal:
        desk.client.pools.ListBots(ListBotsRequest(pool="defualt"))
    assert not is_transient(refusal.value)


def test_a_quota_of_zero_is_not_shown_as_no_quota(desk):
    desk.configure("queues: {closed: {quota: {slots: 0}}, default: {}}")
    rows = [line.split() for line in desk.farm.cli("queues").stdout.splitlines()[1:]]
    assert {row[0]: row[2] for row in rows} == {"closed": "slots=0", "default": "-"}
