"""Signals, suspension, new time limits, requeueing and live use, on tasks that run."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from google.protobuf.empty_pb2 import Empty

from slotwise.client import SlotwiseError, Task, TaskSpec, task_filter
from slotwise.terminal.describe import array_progress
from slotwise.v1.pools_pb2 import DrainBotRequest, UndrainBotRequest
from slotwise.v1.scheduling_pb2 import Eviction
from slotwise.v1.task_pb2 import Attempt
from slotwise.v1.tasks_pb2 import ExplainTaskRequest, SignalTaskRequest
from tests.support.http import fetch
from tests.support.waiting import wait_until

# A first process and its child, in a session of its own. Each notes its id and its signals.
FAMILY = """
import os, signal, sys, time
who = "first" if os.fork() else "child"
if who == "child":
    os.setsid()
def note(kind, text):
    with open(f"{who}.{kind}", "a") as file:
        file.write(f"{text}\\n")
def caught(number, _):
    note("signals", signal.Signals(number).name[3:])
    if number in (signal.SIGTERM, signal.SIGHUP):
        os._exit(0)
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, caught)
note("pids", os.getpid())
while True:
    time.sleep(0.2)
"""
BOTH_HOSTS = {"slots": 2, "request": "span[ptile=1]", "launch": "all"}


def noted(folder, name):
    return (folder / name).read_text().split() if (folder / name).exists() else []


def processes(folder, count=1):
    def pids():
        found = noted(folder, "first.pids") + noted(folder, "child.pids")
        return len(found) == 2 * count and found

    return [psutil.Process(int(pid)) for pid in wait_until(pids)]


def family(desk, count=1, **options):
    """A task whose `count` families have all started, and their processes."""
    (desk.folder / "family.py").write_text(FAMILY)
    task_id = desk.submit(f"exec {sys.executable} -IS family.py", **options)
    return task_id, processes(desk.folder, count)


def until_signals(desk, first, child):
    def both():
        return noted(desk.folder, "first.signals"), noted(desk.folder, "child.signals")

    wait_until(lambda: both() == (first.split(), child.split()))


def until_stopped(some, stopped=True):
    wait_until(lambda: all((one.status() == psutil.STATUS_STOPPED) == stopped for one in some))


def last_attempt(desk, task_id):
    return desk.client.wait(task_id, timeout=60).attempts[-1]


def page(farm, path):
    return fetch(farm.dashboard, path, farm.admin_token).text


def test_a_signal_goes_to_every_process_or_to_the_first_on_each_host(desk):
    task_id, _ = family(desk, 2, **BOTH_HOSTS)
    once = SignalTaskRequest(id=task_id, name="10", first_process_only=True, request_id="a")
    desk.client.tasks.SignalTask(once)
    until_signals(desk, "USR1 USR1", "")
    desk.client.tasks.SignalTask(once)
    assert "Sent HUP to task" in desk.farm.cli("signal", task_id, "sighup").stderr
    assert last_attempt(desk, task_id).state == Attempt.SUCCEEDED
    until_signals(desk, "USR1 USR1 HUP HUP", "HUP HUP")


def test_what_cannot_be_done_is_refused_with_its_cause(desk):
    desk.configure("queues: {short: {max_time_limit: 1h}, default: {}}")
    client, stranger = desk.client, desk.farm.client(desk.farm.token("user", "stranger"))
    held, array = desk.submit("true", hold=True), desk.submit("true", hold=True, array="1-2")
    ended, running = desk.submit("true"), desk.blocker(queue="short", no_rerun=True)
    desk.until_succeeded(ended)
    desk.until_running(running)
    client.suspend(running)

    def refused(cause, call, *arguments, **options):
        with pytest.raises(SlotwiseError, match=cause):
            call(*arguments, **options)

    for name, *more in (("signal", "HUP"), ("suspend",), ("resume",), ("requeue",)):
        refused(f"task {held} is not running", getattr(client, name), held, *more)
        refused(f"task {ended} has ended", getattr(client, name), ended, *more)
        refused(f"no element of array {array} is running", getattr(client, name), array, *more)
        refused(f"or an admin may {name}", getattr(stranger, name), running, *more)
    refused("is not running", client.measure, held)
    refused("is an array", client.measure, array)
    refused("not a signal", client.tasks.SignalTask, SignalTaskRequest(id=running, name="USR3"))
    refused("resume it instead", client.signal, running, "CONT")
    refused("may not run again", client.requeue, running)
    refused("allows 1h at most", client.move, running, time_limit="61m")
    refused("has already run for", client.move, running, time_limit=0.001)
    refused("already running", client.move, running, queue="default", time_limit="2h")
    refused("above zero", client.move, held, time_limit=0)
    refused("has ended", client.move, ended, time_limit="1m")
    refused("must be over 2m", desk.submit, "true", signal="USR1@2m", time_limit="2m")
    refused("can't be caught", desk.submit, "true", signal="KILL")
    refused("overtime may be 10m at most", desk.submit, "true", signal="USR2+11m")


def test_a_suspended_gang_stands_still_and_shows_it_everywhere(desk):
    client, farm = desk.client, desk.farm
    task_id, members = family(desk, 2, time_limit="1h", **BOTH_HOSTS)
    assert client.suspend(task_id).suspended
    until_stopped(members)
    members[0].resume()
    until_stopped(members)

    attempt = client.get(task_id).attempts[-1]
    used = attempt.suspend_time.ToDatetime() - attempt.start_time.ToDatetime()
    client.move(task_id, time_limit=used.total_seconds() + 0.5)
    assert last_attempt(desk, desk.blocker(time_limit="1s")).state == Attempt.TIMED_OUT

    assert farm.cli("show", task_id).stdout.count("SUSPENDED") == 2
    (listed,) = farm.json("ls", "--state", "suspended")
    assert (listed["id"], listed["state"], listed["suspended"]) == (task_id, "RUNNING", True)
    assert farm.json("status")["suspended_tasks"] == 1
    assert client.tasks.ExplainTask(ExplainTaskRequest(id=task_id)).reason == "SUSPENDED"
    assert ">Suspended<" in page(farm, f"/tasks/{task_id}")
    assert f"/tasks/{task_id}" in page(farm, "/tasks?state=suspended")
    until_stopped(members)

    assert not client.resume(task_id).suspended
    attempt = last_attempt(desk, task_id)
    assert attempt.state == Attempt.TIMED_OUT and "1h" not in attempt.message
    assert attempt.suspended_for.seconds >= 1


def test_suspension_and_signals_reach_a_host_that_the_command_does_not_run_on(desk):
    (desk.folder / "family.py").write_text(FAMILY)
    task_id = desk.blocker(**BOTH_HOSTS | {"launch": "first"})
    desk.until_running(task_id)
    command = ["exec", task_id, "--rank", "1", "--", sys.executable, "-IS", "family.py"]
    with ThreadPoolExecutor() as threads:
        threads.submit(desk.farm.cli, *command, check=False)
        try:
            members = processes(desk.folder)
            desk.client.suspend(task_id)
            until_stopped(members)
            desk.client.resume(task_id)
            desk.client.signal(task_id, "WINCH")
            until_signals(desk, "WINCH", "WINCH")
        finally:
            desk.client.cancel(task_id)


def test_a_queues_cap_bounds_a_suspension(desk):
    desk.configure("queues: {short: {max_time_limit: 1h}, default: {}}")
    uncapped, capped = desk.blocker(), desk.blocker(queue="short")
    for task_id in uncapped, capped:
        desk.until_running(task_id)
    desk.configure("queues: {short: {max_time_limit: 1s}, default: {}}")
    for task_id in uncapped, capped:
        desk.client.suspend(task_id)
    attempt = last_attempt(desk, capped)
    assert attempt.state == Attempt.TIMED_OUT and "suspended for longer" in attempt.message
    assert desk.client.get(uncapped).suspended
    desk.client.cancel(uncapped)


def test_a_suspended_task_hears_of_its_cancel(desk):
    task_id, members = family(desk, grace="10m")
    desk.client.suspend(task_id)
    until_stopped(members)
    assert desk.client.cancel_matching(task_filter(states="suspended")) == 1
    assert last_attempt(desk, task_id).state == Attempt.CANCELLED
    until_signals(desk, "TERM", "TERM")


def test_an_eviction_wakes_and_warns_the_first_process_while_its_child_lives(desk):
    task_id, members = family(desk, grace="10m", signal="USR1@5m", no_rerun=True)
    bot = desk.client.suspend(task_id).attempts[-1].bot
    until_stopped(members)
    drain = DrainBotRequest(bot=bot)
    drain.deadline.SetInParent()
    desk.client.pools.DrainBot(drain)
    try:
        until_signals(desk, "USR1", "")
        until_stopped(members, stopped=False)
        desk.client.signal(task_id, "HUP", first_process_only=True)
        attempt = last_attempt(desk, task_id)
    finally:
        desk.client.pools.UndrainBot(UndrainBotRequest(bot=bot))
    assert attempt.state == Attempt.EVICTED and not attempt.HasField("suspend_time")
    until_signals(desk, "USR1 HUP", "TERM")


def test_the_warning_comes_before_the_limit_and_again_after_more_time_is_given(desk):
    task_id, _ = family(desk, time_limit="2h", signal="USR1@1h")
    desk.client.move(task_id, time_limit="1h0.001s")
    until_signals(desk, "USR1", "")
    desk.client.move(task_id, time_limit="3h")
    desk.client.move(task_id, time_limit="1h0.001s")
    until_signals(desk, "USR1 USR1", "")


def test_a_command_that_exits_in_its_overtime_has_timed_out(desk):
    task_id, _ = family(desk, signal="all:limit:USR2+10m")
    start = desk.client.suspend(task_id).attempts[-1]
    used = start.suspend_time.ToDatetime() - start.start_time.ToDatetime()
    desk.client.move(task_id, time_limit=used.total_seconds() + 0.1)
    desk.client.resume(task_id)
    until_signals(desk, "USR2", "USR2")
    desk.client.signal(task_id, "HUP")
    attempt = last_attempt(desk, task_id)
    assert (attempt.state, attempt.exit_code) == (Attempt.TIMED_OUT, 0)


def test_a_waiting_task_runs_and_is_retried_with_its_new_limit(desk):
    task_id = desk.blocker(time_limit="1h", hold=True)
    desk.farm.cli("move", task_id, "--time-limit", "0.2s")
    desk.client.release(task_id)
    assert last_attempt(desk, task_id).state == Attempt.TIMED_OUT
    (again,) = desk.client.retry(task_id).tasks
    assert desk.client.wait(again.id, timeout=60).time_limit.ToMilliseconds() == 200


def test_the_scheduler_books_by_the_limit_of_the_moment(desk):
    """The wide task is booked for the long one's end, and only what ends before then may start."""
    long = desk.blocker(time_limit="1h")
    desk.until_running(long)
    wide = desk.submit("true", slots=6, time_limit="1m")
    desk.until_pending_for(wide, "HOST_RESOURCES")
    filler = desk.submit("true", time_limit="2h")
    desk.until_pending_for(filler, "RESERVED")
    desk.client.move(long, time_limit="3h")
    desk.until_succeeded(filler)


@pytest.mark.parametrize("placement", [{}, BOTH_HOSTS, BOTH_HOSTS | {"launch": "first"}])
def test_a_requeue_spends_no_retry(desk, placement):
    task_id = desk.blocker(**placement)
    desk.until_running(task_id)
    desk.client.suspend(task_id)
    desk.client.requeue(task_id, hold=True)
    wait_until(lambda: desk.state(task_id) == "WAITING")
    desk.open()
    desk.client.release(task_id)
    first, _ = desk.until_succeeded(task_id)[0].attempts
    assert (first.state, first.eviction.cause) == (Attempt.EVICTED, Eviction.REQUEUED)


def test_an_array_passes_each_change_to_its_running_elements(desk):
    desk.configure("queues: {short: {max_time_limit: 2h}, default: {}}")
    client = desk.client
    array, members = family(desk, 2, array="1-3%2", queue="short", time_limit="1h")
    assert "others can still start" in client.suspend(array).notes[0]
    until_stopped(members)
    assert client.get(array).suspended
    one, other = (task.id for task in client.list_tasks(task_filter(states="running", array=array)))
    client.resume(one)
    assert array_progress(client.get(array)) == "1 pending, 1 running, 1 suspended"
    suspended = client.list_tasks(task_filter(states="suspended", array=array))
    assert [task.id for task in suspended] == [other]

    with pytest.raises(SlotwiseError, match="'short' allows 2h at most"):
        client.move(array, queue="default", time_limit="3h")
    client.move(array, time_limit="2h")
    elements = client.list_tasks(task_filter(array=array))
    assert [task.time_limit.seconds for task in elements] == [7200] * 3
    assert client.cancel_matching(task_filter(states="suspended")) == 1
    assert (client.wait(other).state, client.get(one).state) == (Task.CANCELLED, Task.RUNNING)
    assert not [one for one in client.admin.CheckState(Empty()).invariants if one.violations]


def test_live_use_counts_memory_and_the_cpu_time_of_children(desk):
    spin = "import time\nwhile time.process_time() < 0.2: pass"
    hold = "import time; held = b'x' * 2**26; open('held', 'w'); time.sleep(600)"
    task_id = desk.submit(f'{sys.executable} -ISc "{spin}"; {sys.executable} -ISc "{hold}"')
    wait_until((desk.folder / "held").exists)
    use = wait_until(lambda: (again := desk.client.measure(task_id)).memory_bytes and again)
    assert 2**26 <= use.memory_bytes <= use.peak_memory_bytes < 2**27
    assert use.cpu_time.ToMilliseconds() >= 170
    wait_until(lambda: "Memory now" in desk.farm.cli("show", task_id).stdout)
    wait_until(lambda: "of CPU time so far" in page(desk.farm, f"/tasks/{task_id}"))


def test_a_suspension_outlasts_every_server(make_farm, tmp_path):
    farm = make_farm()
    (tmp_path / "family.py").write_text(FAMILY)
    client = farm.client()
    task_id = client.submit(TaskSpec([sys.executable, "-IS", "family.py"], cwd=tmp_path))
    members = processes(tmp_path)
    client.suspend(task_id)
    for kind in ("api", "backend", "worker"):
        farm.all(kind)[0].restart()
    farm.wait_ready()
    until_stopped(members)
    assert client.get(task_id).suspended

    client.resume(task_id)
    until_stopped(members, stopped=False)
    client.signal(task_id, "HUP")
    task = client.wait(task_id, timeout=60)
    assert (task.state, len(task.attempts)) == (Task.SUCCEEDED, 1)
