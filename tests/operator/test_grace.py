"""No grace outlasts its queue's cap, or a forced cancel."""

import pytest

from slotwise.client import SlotwiseError, Task
from slotwise.client.specs import SliceSpec
from tests.support.time_limits import run_out_of_time
from tests.support.waiting import wait_until

FARM = """
queues:
  brief: {max_grace: 1s}
  patient: {max_grace: 36500d}
"""
DEAF = "trap 'touch term' TERM; touch began; while :; do sleep 0.1; done"
KILLED = 137


def deaf(desk, **options):
    """A running task that outlives SIGTERM."""
    task_id = desk.submit(DEAF, **options)
    wait_until((desk.folder / "began").exists)
    return task_id


def ending(desk, task_id):
    task = desk.client.wait(task_id, timeout=60)
    return Task.State.Name(task.state), task.attempts[-1].exit_code


@pytest.mark.parametrize("grace", ["601s", "365d", "36500d"])
def test_a_grace_over_the_cap_is_refused(desk, grace):
    with pytest.raises(SlotwiseError, match="max_grace of the queue 'default' is 10m"):
        desk.submit("true", grace=grace, time_limit="5s")


def test_the_default_grace_keeps_to_a_lower_cap(desk):
    desk.configure(FARM)
    assert desk.client.get(desk.submit("true", queue="brief")).grace.seconds == 1


def test_a_moved_task_gets_the_grace_that_its_new_queue_allows(desk):
    desk.configure(FARM)
    task_id = desk.submit(DEAF, queue="patient", grace="365d", hold=True)

    assert "a grace of 1s" in desk.farm.cli("move", task_id, "--queue", "brief").stderr
    desk.client.release(task_id)
    wait_until((desk.folder / "began").exists)
    run_out_of_time(desk.client, task_id)
    assert ending(desk, task_id) == ("TIMED_OUT", KILLED)


def test_a_task_stored_under_a_higher_cap_and_its_retry_keep_to_the_present_one(desk):
    desk.configure(FARM)
    task_id = desk.submit(DEAF, queue="patient", grace="365d", time_limit="1s", hold=True)
    desk.configure(FARM.replace("36500d", "0s"))
    desk.client.release(task_id)
    assert ending(desk, task_id)[0] == "TIMED_OUT"
    (again,) = desk.client.retry(task_id).tasks
    assert (again.grace.seconds, ending(desk, again.id)[0]) == (0, "TIMED_OUT")


def test_a_task_with_the_longest_of_every_duration_runs(desk):
    desk.configure(FARM)
    longest = "36500d"
    slices = [SliceSpec(expire=longest, wait_for_capacity=True)]
    task_id = desk.submit("true", queue="patient", grace=longest, time_limit=longest, slices=slices)
    assert ending(desk, task_id) == ("SUCCEEDED", 0)


@pytest.mark.parametrize("array", [None, "1"])
@pytest.mark.parametrize("begun_by", [None, "cancel", "time limit"])
def test_a_forced_cancel_leaves_no_grace(desk, begun_by, array):
    task_id = deaf(desk, grace="10m", array=array)
    running = f"{task_id}[1]" if array else task_id
    if begun_by == "time limit":
        run_out_of_time(desk.client, running)
    if begun_by == "cancel":
        desk.client.cancel(task_id)
    if begun_by:
        wait_until((desk.folder / "term").exists)

    desk.farm.cli("cancel", "--force", task_id)

    expected = "TIMED_OUT" if begun_by == "time limit" else "CANCELLED"
    assert ending(desk, running)[0] == expected


def test_a_forced_cancel_by_filter_reaches_tasks_that_are_being_cancelled(desk):
    task_id = deaf(desk, grace="10m", tags=["deaf"])
    assert desk.farm.json("cancel", "--tag", "deaf") == {"cancelled": 1}
    wait_until((desk.folder / "term").exists)
    assert desk.farm.json("cancel", "--tag", "deaf", "--force") == {"cancelled": 1}
    assert ending(desk, task_id) == ("CANCELLED", KILLED)
