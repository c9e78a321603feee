"""Ending a command, with all that it started."""

import os

import pytest

from slotwise.bot.attempt import StopRequest
from slotwise.bot.keeper_control import supply
from slotwise.bot.running import plans
from slotwise.v1.task_pb2 import Attempt
from tests.bot.support import (
    is_running,
    kill_and_wait,
    numbers_in,
    open_host,
    python,
    seconds,
    sh,
    until_exists,
)
from tests.support.waiting import eventually

CANCEL = StopRequest(Attempt.CANCELLED)
SLEEPER = "sh -c 'echo $$ >> pids; exec sleep 600'"
ESCAPES = {
    "holds the pipe": f"{SLEEPER} &",
    "hides": f"(setsid env -i {SLEEPER} >/dev/null 2>&1 &) ;",
    "ignores SIGTERM": f"(trap '' TERM; setsid {SLEEPER} &) ;",
}
WAIT_FOR_CHILD = "until [ -s pids ]; do sleep 0.01; done"


@pytest.mark.parametrize("escape", ESCAPES)
async def test_a_child_that_outlives_the_command_is_ended(host, impatient, tmp_path, escape):
    script = f"{ESCAPES[escape]} {WAIT_FOR_CHILD}"
    ran = await host.run(sh(script), cwd=str(tmp_path), grace=seconds(0.1))
    assert ran.result.state == Attempt.SUCCEEDED
    assert not is_running(*numbers_in(tmp_path / "pids"))


async def test_another_tasks_orphan_is_left_alone(host, impatient, tmp_path):
    attempt, done = host.start(sh(f"{ESCAPES['hides']} sleep 600"), cwd=str(tmp_path))
    (orphan,) = await eventually(lambda: numbers_in(tmp_path / "pids"))
    await host.run(sh("(setsid sleep 600 &)"))
    assert is_running(orphan)
    attempt.request_stop(CANCEL)
    assert (await done).result.state == Attempt.CANCELLED
    assert not is_running(orphan)


async def test_a_stopped_command_has_its_grace_and_is_reported_as_stopped(host, tmp_path):
    script = (
        "trap 'sleep 0.2; echo saved; exit 0' TERM; echo $$ > pids; while :; do sleep 0.02; done"
    )
    attempt, done = host.start(sh(script), cwd=str(tmp_path))
    await eventually(lambda: numbers_in(tmp_path / "pids"))
    attempt.request_stop(StopRequest(Attempt.EVICTED))
    ran = await done
    assert (ran.result.state, ran.result.exit_code, ran.stdout) == (Attempt.EVICTED, 0, b"saved\n")


async def test_a_later_stop_shortens_the_grace_but_not_the_reason(host, tmp_path):
    attempt, done = host.start(
        sh(f"trap '' TERM; {SLEEPER}"), cwd=str(tmp_path), grace=seconds(600)
    )
    await eventually(lambda: numbers_in(tmp_path / "pids"))
    attempt.request_stop(CANCEL)
    attempt.request_stop(StopRequest(Attempt.BOT_DIED, max_grace_seconds=0))
    result = (await done).result
    assert (result.state, result.exit_code) == (Attempt.CANCELLED, 137)


async def test_a_job_stopped_before_it_starts_never_runs(host, tmp_path):
    attempt, done = host.start(["touch", str(tmp_path / "ran")])
    attempt.request_stop(CANCEL)
    assert not (await done).result.HasField("exit_code")
    assert not (tmp_path / "ran").exists()


async def test_a_time_limit_ends_even_a_suspended_command(host):
    result = (await host.run(sh("kill -STOP $$"), time_limit=seconds(0.2))).result
    assert (result.state, result.exit_code) == (Attempt.TIMED_OUT, 143)
    assert "200ms" in result.message


async def test_a_chain_of_forks_does_not_outrun_the_kill(host, impatient, tmp_path):
    (tmp_path / "hop").write_text("trap '' TERM; echo >> hops; sleep 0.01; setsid sh hop &\n")
    ran = await host.run(["sh", "hop"], cwd=str(tmp_path), grace=seconds(0.1))
    hops = (tmp_path / "hops").read_text()
    await host.run(["sleep", "0.2"])
    assert ran.result.state == Attempt.SUCCEEDED
    assert (tmp_path / "hops").read_text() == hops


async def test_the_memory_cap_counts_the_whole_tree(host):
    script = "import os, time\nos.fork(); os.fork()\nx = b'x' * 30_000_000\ntime.sleep(600)"
    result = (await host.run(python(script), mem_limit_mib=80)).result
    assert (result.state, result.killed_by_mem_limit) == (Attempt.FAILED, True)
    assert result.peak_memory_bytes > 80 * 2**20
    assert "80M" in result.message


async def test_memory_shared_by_forks_counts_once(host):
    script = "import os, time\nx = b'x' * 30_000_000\nos.fork(); os.fork()\ntime.sleep(0.5)"
    assert (await host.run(python(script), mem_limit_mib=80)).result.state == Attempt.SUCCEEDED


async def test_the_tree_is_ended_even_if_its_keeper_is_killed(host, tmp_path):
    _, neighbour = host.start(sh(until_exists(tmp_path / "go")))
    script = f"echo $PPID > keeper; {ESCAPES['hides']} {SLEEPER}"
    _, done = host.start(sh(script), cwd=str(tmp_path))
    pids = await eventually(lambda: numbers_in(tmp_path / "pids", 2))
    await kill_and_wait(*numbers_in(tmp_path / "keeper"))
    assert (await done).result.state == Attempt.BOT_DIED
    assert not any(map(is_running, pids))
    (tmp_path / "go").touch()
    assert (await neighbour).result.state == Attempt.SUCCEEDED


async def test_keepers_are_reused_and_leak_no_descriptors(host):
    async def keeper_and_descriptors():
        pid = int((await host.run(sh("echo $PPID"))).stdout)
        return pid, os.listdir(f"/proc/{pid}/fd")

    before = await keeper_and_descriptors()
    await host.run(["no-such-program"])
    assert await keeper_and_descriptors() == before


async def test_a_keeper_has_its_own_session_though_posix_spawn_cannot_give_it_one(
    tmp_path, monkeypatch
):
    """That is how conda-forge builds Python."""

    def spawn(*arguments, setsid=False, real=os.posix_spawn, **options):
        if setsid:
            raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
        return real(*arguments, **options)

    monkeypatch.setattr(os, "posix_spawn", spawn)
    async with open_host(tmp_path) as host:
        keeper = int((await host.run(sh("echo $PPID"))).stdout)
        assert os.getsid(keeper) == keeper


async def test_a_keeper_ignores_the_signals_of_its_command(host):
    ran = await host.run(sh("for name in QUIT USR1 ALRM TERM; do kill -$name $PPID; done"))
    assert ran.result.state == Attempt.SUCCEEDED


async def test_a_process_substitution_may_finish_after_the_command(host, tmp_path):
    ran = await host.run(["bash", "-c", "seq 100 > >(sleep 2; cat > copy)"], cwd=str(tmp_path))
    assert (ran.result.state, ran.result.notices) == (Attempt.SUCCEEDED, [])
    assert numbers_in(tmp_path / "copy") == list(range(1, 101))


LEAVES_SLEEP = 'sleep 600 & until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done; echo $$ > pids'


async def test_what_is_ended_after_the_command_is_named(host, impatient, tmp_path):
    result = (await host.run(sh(LEAVES_SLEEP), cwd=str(tmp_path))).result
    assert result.state == Attempt.SUCCEEDED
    assert result.notices == ["the bot ended what the command left running: 'sleep'"]


async def test_a_stop_does_not_wait_for_what_the_command_left(host, tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "_STRAGGLER_SECONDS", 600)
    attempt, done = host.start(sh(LEAVES_SLEEP), cwd=str(tmp_path))
    (pid,) = await eventually(lambda: numbers_in(tmp_path / "pids"))
    await eventually(lambda: not is_running(pid))
    attempt.request_stop(CANCEL)
    result = (await done).result
    assert result.state == Attempt.SUCCEEDED
    assert "'sleep'" in result.notices[0]


@pytest.fixture
def watchful(monkeypatch):
    """The bot looks for suspended keepers more often than usual."""
    monkeypatch.setattr(supply, "_CHECK_SECONDS", 0.1)


async def test_a_command_that_suspends_its_keeper_still_times_out(watchful, host):
    ran = await host.run(sh("kill -STOP $PPID; sleep 600"), time_limit=seconds(0.2))
    assert ran.result.state == Attempt.TIMED_OUT


async def test_a_command_that_suspends_its_keeper_can_be_cancelled(watchful, host, tmp_path):
    attempt, done = host.start(sh(f"kill -STOP $PPID; {SLEEPER}"), cwd=str(tmp_path))
    (pid,) = await eventually(lambda: numbers_in(tmp_path / "pids"))
    attempt.request_stop(CANCEL)
    assert (await done).result.state == Attempt.CANCELLED
    assert not is_running(pid)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("while kill -STOP $PPID; do sleep 0.01; done", "suspended again and again"),
        ("kill -KILL $PPID", "was killed"),
    ],
)
async def test_a_command_does_not_escape_by_disabling_its_keeper(
    watchful, host, tmp_path, script, cause
):
    ran = await host.run(sh(f"echo $$ > pids; {script}; sleep 600"), cwd=str(tmp_path))
    assert ran.result.state == Attempt.BOT_DIED
    assert cause in ran.result.message
    assert not is_running(*numbers_in(tmp_path / "pids"))
    assert (await host.run(["true"])).result.state == Attempt.SUCCEEDED
