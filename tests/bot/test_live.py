"""Real bots on a real farm."""

import os
import random
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from slotwise.tasks.store.rates import rates_of
from slotwise.v1.pools_pb2 import ApplyFarmRequest, Bot
from slotwise.v1.scheduling_pb2 import Eviction
from slotwise.v1.task_pb2 import Attempt, Task
from tests.bot.bench import Bench
from tests.bot.support import is_running, needs_root, numbers_in, python, sh, until_exists
from tests.support import farm as farm_support
from tests.support.waiting import wait_until

FARM_FILE = "scheduler: {ready_timeout: 2s, backoff_base: 100ms}"
SLEEPERS = (
    "[ $SLOTWISE_ATTEMPT = 1 ] || exit 0; echo $PPID > keeper; "
    "(setsid env -i sh -c 'echo $$ >> pids; exec sleep 600' &); echo $$ >> pids; exec sleep 600"
)
SHORT_RESTS = """
import runpy
from unittest.mock import patch
from slotwise.bot.protocol import health
patch.multiple(health, _FIRST_REST_SECONDS=0.5, _CHECK_SECONDS=0.2).start()
runpy.run_module("slotwise.cli", run_name="__main__")
"""


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as own:
        own.client().pools.ApplyFarm(ApplyFarmRequest(text=FARM_FILE))
        yield own


@pytest.fixture
def bench(farm, tmp_path):
    bench = Bench(farm, tmp_path)
    yield bench
    bench.close()


@pytest.fixture(scope="module")
def three_bots(farm):
    bench = Bench(farm, None)
    for _ in range(3):
        bench.add_bot("--resource", "gpu=2", slots=2, wait=False)
    farm.wait_ready()
    yield bench
    bench.close()


@pytest.fixture
def trio(three_bots, tmp_path):
    """Shared, and to be left running."""
    three_bots.folder = tmp_path
    wait_until(lambda: all(three_bots.listed(bot).state == Bot.IDLE for bot in three_bots.bots))
    return three_bots


def states(task):
    return [attempt.state for attempt in task.attempts]


def test_a_bot_describes_its_host(trio):
    listed = trio.listed(trio.bots[0])
    assert {"os=Linux", trio.dimension} <= set(listed.dimensions)
    assert (listed.capacity["slots"], listed.capacity["gpu"]) == (2, 2)
    assert 0 < listed.capacity["mem"] <= psutil.virtual_memory().total / 2**20


def test_long_output_arrives_whole(trio):
    data = random.Random(2).randbytes(5_000_000)
    (trio.folder / "data").write_bytes(data)
    task = trio.run(sh("cat data; sleep 0.2; echo end >&2; exit 7"))
    assert (task.state, task.exit_code) == (Task.FAILED, 7)
    assert trio.client.read_output(task.id) == (data, b"end\n")


def test_inputs_are_shipped_and_results_collected(trio, monkeypatch):
    monkeypatch.chdir(trio.folder)
    data = random.Random(3).randbytes(2_500_000)
    (trio.folder / "in").mkdir()
    (trio.folder / "in/data").write_bytes(data)
    script = "mkdir out; cat in/data in/data > out/twice; : > out/empty; ln -s /etc/passwd out/link"
    task = trio.run(sh(script), cwd="", inputs="in", collect="out/*")
    assert task.state == Task.SUCCEEDED
    assert [file.path for file in task.attempts[0].collected] == ["out/empty", "out/twice"]
    trio.client.fetch(task.id)
    assert (trio.folder / "out/twice").read_bytes() == data * 2


def test_tasks_that_run_together_get_distinct_gpus(trio):
    script = f"echo $SLOTWISE_HOSTS $CUDA_VISIBLE_DEVICES; echo $$ >> pids; {until_exists('go')}"
    ids = [trio.submit(sh(script), request="rusage[gpu=1]") for _ in range(6)]
    trio.pids(6)
    (trio.folder / "go").touch()
    seen = {trio.client.read_output(trio.wait(task_id).id)[0].decode() for task_id in ids}
    assert seen == {f"{bot.name} {gpu}\n" for bot in trio.bots for gpu in (0, 1)}


def test_tasks_share_a_gpu_and_are_told_their_part(trio):
    script = (
        f"echo $CUDA_VISIBLE_DEVICES $SLOTWISE_GPU_SHARE; echo $$ >> pids; {until_exists('go')}"
    )
    ids = [trio.submit(sh(script), gpus=0.3) for _ in range(2)]
    trio.pids(2)
    (busy,) = [listed for listed in map(trio.listed, trio.bots) if listed.running]
    assert [(gpu.used, gpu.tasks) for gpu in busy.gpus] == [(0.6, 2), (0, 0)]
    assert (busy.used["gpu"], busy.exact_used["gpu"]) == (1, 0.6)
    (trio.folder / "go").touch()
    for task in map(trio.wait, ids):
        assert trio.client.read_output(task.id)[0] == b"0 0.3\n"
        assert rates_of(task.attempts[0]).gpus == 0.3


def test_the_attempt_says_that_the_memory_cap_killed_it(trio):
    task = trio.run(python("import time\nx = b'x' * 90_000_000\ntime.sleep(600)"), mem_limit=50)
    assert (task.state, task.attempts[0].killed_by_mem_limit) == (Task.FAILED, True)


def test_a_gang_runs_once_and_holds_its_other_host(trio):
    script = f"echo $SLOTWISE_RANK $SLOTWISE_HOSTS; echo $$ >> pids; {until_exists('go')}"
    task_id = trio.submit(sh(script), slots=4)
    trio.pids()
    assert sorted(trio.listed(bot).used["slots"] for bot in trio.bots) == [0, 2, 2]
    (trio.folder / "go").touch()
    task = trio.wait(task_id)
    hosts = ",".join(host.host for host in task.attempts[0].allocation.hosts)
    assert trio.client.read_output(task_id)[0].decode() == f"0 {hosts}\n"
    wait_until(lambda: not any(trio.listed(bot).running for bot in trio.bots))


def test_a_member_that_finishes_well_leaves_the_rest_running(trio):
    task = trio.run(
        sh("sleep 0.$((SLOTWISE_RANK * 5)); echo $SLOTWISE_RANK"), slots=4, launch="all"
    )
    assert task.state == Task.SUCCEEDED
    assert sorted(trio.client.read_output(task.id)[0].split()) == [b"0", b"1"]


def test_a_member_that_fails_ends_the_gang(trio):
    script = (
        "[ $SLOTWISE_RANK = 0 ] && echo $$ > pids && exec sleep 600; "
        "until [ -s pids ]; do sleep 0.02; done; exit 3"
    )
    task = trio.run(sh(script), slots=4, launch="all")
    assert (task.state, task.exit_code) == (Task.FAILED, 3)
    assert not is_running(*trio.pids())


def test_nothing_starts_while_a_member_does_not_show_up(trio):
    absent = trio.bots[2]
    absent.freeze()
    try:
        task_id = trio.submit(sh("echo $$ >> pids"), slots=6, launch="all")
        first = wait_until(lambda: trio.client.get(task_id).task_to_run.reservation)
        wait_until(lambda: trio.client.get(task_id).task_to_run.reservation not in ("", first))
        assert not (trio.folder / "pids").exists()
    finally:
        absent.thaw()
    assert states(trio.wait(task_id)) == [Attempt.SUCCEEDED]
    assert len(trio.pids(3)) == 3


def test_a_cancel_reaches_a_full_bot(trio):
    task_id = trio.submit(sh(SLEEPERS), slots=2, request="span[hosts=1]")
    pids = trio.pids(2)
    trio.client.cancel(task_id)
    assert states(trio.wait(task_id)) == [Attempt.CANCELLED]
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("keeper_too", [False, True])
def test_a_bot_killed_and_restarted_at_once_leaves_nothing_behind(bench, keeper_too):
    bot = bench.add_bot()
    task_id = bench.submit(sh(SLEEPERS), retries=1)
    pids = bench.pids(2)
    if keeper_too:
        bot.freeze()
        os.kill(*numbers_in(bench.folder / "keeper"), signal.SIGKILL)
    bot.kill()
    if keeper_too:
        assert all(map(is_running, pids))
    else:
        wait_until(lambda: not any(map(is_running, pids)))
    bot.start()
    assert states(bench.wait(task_id)) == [Attempt.BOT_DIED, Attempt.SUCCEEDED]
    assert not any(map(is_running, pids))


def test_a_bot_frozen_past_its_lease_stops_the_old_attempts_and_rejoins(make_farm, tmp_path):
    bench = Bench(make_farm(bots=0, settings={"SLOTWISE_SESSION_TIMEOUT": "10s"}), tmp_path)
    bot = bench.add_bot()
    once, retried = bench.submit(sh(SLEEPERS)), bench.submit(sh(SLEEPERS), retries=1)
    pids = bench.pids(4)
    bench.submit(sh("echo $$ > limited; exec sleep 600"), time_limit="2s")
    (limited,) = wait_until(lambda: numbers_in(bench.folder / "limited"))
    bot.freeze()
    wait_until(lambda: not is_running(limited))
    assert bench.wait(once).state == Task.BOT_DIED
    bot.thaw()
    assert states(bench.wait(retried)) == [Attempt.BOT_DIED, Attempt.SUCCEEDED]
    assert not any(map(is_running, pids))
    assert states(bench.client.get(once)) == [Attempt.BOT_DIED]


def test_sigterm_lets_tasks_finish_and_takes_no_more(bench):
    bot = bench.add_bot()
    running = bench.submit(sh(f"echo $$ > pids; {until_exists('go')}"))
    bench.pids()
    bot.send(signal.SIGTERM)
    wait_until(lambda: bench.listed(bot).state == Bot.DRAINING)
    later = bench.submit(["true"], wait_for_capacity=True)
    (bench.folder / "go").touch()
    assert bot.process.wait(60) == 0
    assert bench.client.get(running).state == Task.SUCCEEDED
    assert bench.client.cancel(later).attempts == []
    assert bench.listed(bot).state == Bot.OFFLINE


def test_sigint_puts_tasks_back_in_the_queue(bench):
    bot = bench.add_bot()
    task_id = bench.submit(sh(f"trap 'exit 0' TERM; ({SLEEPERS}) & wait"))
    bench.pids(2)
    assert bot.stop(signal.SIGINT) == 0
    bot.start()
    task = bench.wait(task_id)
    assert states(task) == [Attempt.EVICTED, Attempt.SUCCEEDED]
    assert task.attempts[0].eviction.cause == Eviction.DRAINED


def test_stopping_a_host_that_only_holds_evicts_its_gang(bench):
    bench.add_bot(slots=1, wait=False)
    bench.add_bot(slots=1)
    task_id = bench.submit(sh(SLEEPERS), slots=2)
    bench.pids(2)
    second_host = bench.client.get(task_id).attempts[0].allocation.hosts[1].host
    holder = next(bot for bot in bench.bots if bot.name == second_host)
    holder.send(signal.SIGTERM)
    wait_until(lambda: bench.listed(holder).state == Bot.DRAINING)
    assert holder.stop(signal.SIGTERM) == 0
    holder.start()
    assert states(bench.wait(task_id)) == [Attempt.EVICTED, Attempt.SUCCEEDED]


def test_of_two_bots_with_one_name_one_gives_up(bench):
    first = bench.add_bot()
    second = bench.add_bot("--work-dir", bench.folder, name=first.name, wait=False)
    wait_until(lambda: not (first.alive and second.alive))
    assert "give each its own --name" in first.output() + second.output()
    assert bench.run(["true"]).state == Task.SUCCEEDED


@pytest.fixture
def short_rests(monkeypatch):
    """An unhealthy bot returns to service sooner than usual."""
    monkeypatch.setattr(farm_support, "SLOTWISE", [sys.executable, "-Pc", SHORT_RESTS])


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk]).returncode:
        pytest.skip("cannot mount a file system here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
def test_a_full_disk_takes_a_bot_out_of_service_until_there_is_room(
    bench, short_rests, small_disk, monkeypatch
):
    monkeypatch.chdir(bench.folder)
    bot = bench.add_bot("--work-dir", small_disk)
    (bench.folder / "input").write_bytes(bytes(100_000))
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(5_000_000))
    task_id = bench.submit(["cat", "input"], cwd="", inputs="input")
    wait_until(lambda: bench.listed(bot).state == Bot.UNHEALTHY)
    assert "No space left" in bench.listed(bot).message
    (small_disk / "filler").unlink()
    assert states(bench.wait(task_id)) == [Attempt.SETUP_FAILED] * 3 + [Attempt.SUCCEEDED]


def test_a_bot_with_no_descriptors_keeps_its_tasks_and_recovers(bench, short_rests):
    bot = bench.add_bot()
    running = bench.submit(sh(f"echo $$ > pids; {until_exists('go')}; echo done"))
    bench.pids()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.prlimit(bot.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    except PermissionError:
        pytest.skip("may not change another process's limits here")
    task_id = bench.submit(["true"])
    wait_until(lambda: bench.listed(bot).state == Bot.UNHEALTHY)
    assert "Too many open files" in bench.listed(bot).message
    (bench.folder / "go").touch()
    assert bench.client.read_output(bench.wait(running).id)[0] == b"done\n"
    resource.prlimit(bot.pid, resource.RLIMIT_NOFILE, limits)
    assert bench.wait(task_id).state == Task.SUCCEEDED


def test_losing_every_server_kills_nothing_and_loses_no_output(bench):
    bench.add_bot()
    script = f"echo before; echo $$ > pids; {until_exists('go')}; seq 300000"
    task_id = bench.submit(sh(script))
    (pid,) = bench.pids()
    api, backend = bench.farm.all("api")[0], bench.farm.leader()
    api.kill()
    backend.stop()
    (bench.folder / "go").touch()
    wait_until(lambda: not is_running(pid))
    api.start()
    bench.farm.wait_ready()
    bench.farm.add_backend()
    assert states(bench.wait(task_id)) == [Attempt.SUCCEEDED]
    lines = bench.client.read_output(task_id)[0].split()
    assert lines == [b"before", *(b"%d" % number for number in range(1, 300001))]
    assert bench.run(["true"]).state == Task.SUCCEEDED


def test_a_wrong_first_guess_at_the_backend_is_put_right(bench):
    bench.add_bot(env={"SLOTWISE_BACKEND": bench.farm.server})
    assert bench.run(["true"]).state == Task.SUCCEEDED


def test_a_bad_token_ends_the_bot_with_a_plain_error(bench):
    bot = bench.add_bot(env={"SLOTWISE_TOKEN": "not-a-token"}, wait=False)
    assert bot.process.wait(60) == 1
    # Another of its calls may be refused first, and log that.
    *logged, last = bot.output().splitlines()
    assert last.startswith("error: the farm refused this bot")
    assert all(line.startswith("{") for line in logged)
