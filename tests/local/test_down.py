"""What `down` does to running tasks and to results, and what it says of them."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.bot.support import is_running, needs_root, numbers_in, until_exists
from tests.support.local import local_farm
from tests.support.waiting import wait_until

OUTPUT_BYTES = int(os.environ.get("SLOTWISE_TEST_OUTPUT_MB", "60")) * 10**6
GATED = f"echo $$ >> pids; {until_exists('go')}"


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with local_farm(tmp_path_factory.mktemp("down") / "home") as local:
        yield local


@pytest.fixture
def local(farm):
    farm.cli("up", "--slots", "4")
    return farm


def submit(local, folder, script, *options):
    return local.cli("submit", *options, "--", "sh", "-c", script, cwd=folder).stdout.strip()


def pids(folder, count=1):
    return wait_until(lambda: numbers_in(folder / "pids", count))


def attempts(local, task_id):
    with local.client() as client:
        client.wait(task_id, timeout=120)
    return [attempt["state"] for attempt in local.json("show", task_id)["attempts"]]


def test_down_delivers_a_long_output_and_names_what_it_interrupts(local, tmp_path):
    again = submit(local, tmp_path, GATED, "--array", "7")
    once = submit(local, tmp_path, GATED, "--no-rerun")
    pids(tmp_path, 2)
    long = submit(local, tmp_path, f"echo $$ >> pids; head -c {OUTPUT_BYTES} /dev/urandom")
    wait_until(lambda: not is_running(pids(tmp_path, 3)[2]))
    assert local.cli("down", timeout=600).stderr.splitlines() == [
        "The local farm has stopped.",
        f"Interrupted, to start again at `slotwise up`: task {again}[7].",
        f"Interrupted, and not to run again: task {once}.",
    ]
    (tmp_path / "go").touch()
    local.cli("up")
    assert attempts(local, long) == ["SUCCEEDED"]
    assert attempts(local, f"{again}[7]") == ["EVICTED", "SUCCEEDED"]
    assert attempts(local, once) == ["EVICTED"]
    with local.client() as client:
        assert len(client.read_output(long)[0]) == OUTPUT_BYTES


def test_down_wait_lets_running_tasks_finish_and_starts_no_more(local, tmp_path):
    running = submit(local, tmp_path, GATED)
    pids(tmp_path)
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(local.cli, "down", "--wait")
        try:
            wait_until(lambda: local.json("bots")[0]["state"] == "DRAINING")
            submit(local, tmp_path, "echo $$ >> pids", "--wait-for-capacity")
        finally:
            (tmp_path / "go").touch()
    assert stopping.result().stderr.endswith("The local farm has stopped.\n")
    assert len(pids(tmp_path)) == 1
    local.cli("up")
    assert attempts(local, running) == ["SUCCEEDED"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", disk]).returncode:
        pytest.skip("cannot mount a file system here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
@pytest.mark.timeout(300)
def test_a_result_outlasts_a_disk_that_is_full_for_both_postgres_and_the_bot(small_disk, tmp_path):
    with local_farm(small_disk / "home") as local:
        local.cli("up")
        task_id = submit(local, tmp_path, f"{GATED}; seq 100000")
        (pid,) = pids(tmp_path)
        filler = small_disk / "filler"
        try:
            with suppress(OSError):
                filler.write_bytes(bytes(shutil.disk_usage(small_disk).free + 2**20))
            (tmp_path / "go").touch()
            wait_until(lambda: not is_running(pid))
            said = local.cli("down", timeout=200).stderr
        finally:
            filler.unlink()
        assert "Not delivered yet" in said
        assert said.endswith(f": task {task_id}.\n")
        local.cli("up")
        assert attempts(local, task_id) == ["SUCCEEDED"]
        assert local.cli("logs", task_id).stdout.split() == [str(n) for n in range(1, 100001)]


@needs_root
@pytest.mark.timeout(300)
def test_down_returns_when_a_full_disk_has_blocked_a_command_that_prints(small_disk, tmp_path):
    with local_farm(small_disk / "home") as local:
        local.cli("up")
        script = f"[ -e go ] && exit; {GATED}; head -c 20000000 /dev/urandom"
        task_id = submit(local, tmp_path, script, "--collect", "never")
        pids(tmp_path)
        filler = small_disk / "filler"
        try:
            with suppress(OSError):
                filler.write_bytes(bytes(shutil.disk_usage(small_disk).free + 2**20))
            (tmp_path / "go").touch()
            wait_until(lambda: list(small_disk.glob("home/bot/*/outbox/*.output")))
            said = local.cli("down", timeout=100).stderr
        finally:
            filler.unlink()
        cause, awaited, *_, last = said.splitlines()
        assert "is full" in cause and awaited.startswith("Waiting for")
        assert last.startswith("Not delivered yet") and last.endswith(f": task {task_id}.")
        local.cli("up")
        assert attempts(local, task_id) == ["EVICTED", "SUCCEEDED"]
        evicted, succeeded = local.json("show", task_id)["attempts"]
        assert "matched nothing" in str(succeeded) and "matched nothing" not in str(evicted)
