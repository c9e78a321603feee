"""One local farm, whose home is private, awkwardly named, and too long for a socket's path."""

import os
import shutil
import signal
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import psycopg
import pytest

from slotwise.common.home import read_json
from slotwise.local.processes import read_started
from tests.support.local import local_farm
from tests.support.shell import run_script
from tests.support.waiting import wait_until

ROLES = {"postgres", "api", "backend", "worker", "bot"}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """The farm, and the results of the two commands that raced to start it."""
    home = tmp_path_factory.mktemp("private") / f"it's, a café {'long' * 30}"
    with local_farm(home) as local, ThreadPoolExecutor() as threads:
        first_shell = dict.fromkeys(("API_KEY", "PYTHONPATH", "VIRTUAL_ENV"), "/first-shell")
        first_shell["PATH"] = f"{local.env['PATH']}:/first-shell"
        script = "echo out; echo err >&2; exit 7"
        run = threads.submit(
            local.cli, "run", "--", "sh", "-c", script, check=False, env=first_shell
        )
        up = threads.submit(local.cli, "up", env=first_shell)
        yield local, run.result(), up.result()


@pytest.fixture
def local(raced):
    return raced[0]


def submit_gated(local, folder):
    """A running task that notes each start, and ends when `folder/go` exists."""
    script = "echo start >> starts; until [ -e go ]; do sleep 0.05; done; echo finished"
    task = local.cli("submit", "--", "sh", "-c", script, cwd=folder).stdout.strip()
    wait_until((folder / "starts").exists)
    return task


def finish_gated(local, folder, task):
    """Returns how many times it started."""
    (folder / "go").touch()
    assert local.cli("logs", "--follow", task).stdout == "finished\n"
    return len((folder / "starts").read_text().splitlines())


def test_racing_commands_start_one_farm(raced):
    local, run, _ = raced
    assert (run.returncode, run.stdout) == (7, "out\n")
    assert run.stderr.endswith("err\n")
    assert local.home.log("supervisor").read_text().count("started") == len(ROLES)


def test_a_task_sees_nothing_of_the_shell_that_started_the_farm(local):
    seen = local.cli("run", "--export", "none", "--", "env").stdout
    assert "HOME=" in seen
    assert "first-shell" not in seen


def test_a_task_runs_in_the_submitters_venv_with_the_submitters_umask(local, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "only_here.py").write_text("print('trained'); open('model', 'w').close()")
    (tmp_path / "train.py").write_text("import only_here")
    script = ". venv/bin/activate; umask 077; slotwise run --output log -- python train.py"
    assert run_script(script, cwd=tmp_path, env=local.env) == "trained\n"
    assert [(tmp_path / one).stat().st_mode & 0o777 for one in ("model", "log")] == [0o600] * 2


def test_status_lists_each_process(local):
    status = local.json("status")
    assert {one["role"]: one["pid"] for one in status["processes"]} == local.pids()
    assert set(local.pids()) == ROLES
    assert status["healthy"]
    assert f"bot {local.pids()['bot']}" in local.cli("status").stdout


def test_secrets_are_in_private_files_and_on_no_command_line(local):
    secrets = [secret.encode() for secret in read_json(local.home.config)["tokens"].values()]
    files = [*local.home.path.iterdir(), *local.home.logs.iterdir()]
    holders = [
        path
        for path in files
        if path.is_file() and any(secret in path.read_bytes() for secret in secrets)
    ]
    assert {(path.name, path.stat().st_mode & 0o777) for path in holders} == {
        ("config.json", 0o600),
        ("plan.json", 0o600),
        ("farm.json", 0o600),
    }
    for pid in (local.home.supervisor_pid(), *local.pids().values()):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        assert not any(secret in command for secret in secrets)


def test_the_database_is_durable_and_has_only_a_private_socket(local):
    with psycopg.connect(read_json(local.home.farm)["database_url"]) as connection:
        settings = dict(connection.execute("SELECT name, setting FROM pg_settings"))
        folder = Path(connection.info.host)
    assert settings["fsync"] == settings["synchronous_commit"] == "on"
    assert settings["server_encoding"] == "UTF8"
    assert folder.stat().st_mode & 0o777 == 0o700
    server = psutil.Process(local.pids()["postgres"])
    assert server.uids().effective != 0
    assert server.net_connections("tcp") == []


def test_killed_servers_come_back_and_the_running_task_never_notices(local, tmp_path):
    task = submit_gated(local, tmp_path)
    before, address = local.pids(), read_json(local.home.farm)
    servers = ROLES - {"bot"}
    for role in servers:
        os.kill(before[role], signal.SIGKILL)
    wait_until(lambda: all(local.pids().get(role) not in (None, before[role]) for role in servers))
    assert finish_gated(local, tmp_path, task) == 1
    assert read_json(local.home.farm) == address


def test_a_new_supervisor_adopts_what_a_killed_one_left(local):
    before = local.pids()
    os.kill(local.home.supervisor_pid(), signal.SIGKILL)
    wait_until(lambda: not local.home.is_supervised())
    assert "the supervisor has died" in local.cli("status", check=False).stderr
    os.kill(before["bot"], signal.SIGKILL)

    assert local.cli("run", "--", "echo", "back").stdout == "back\n"

    assert {role for role, pid in local.pids().items() if pid != before[role]} == {"bot"}
    os.kill(before["worker"], signal.SIGKILL)
    wait_until(lambda: local.pids().get("worker") not in (None, before["worker"]))


def test_options_on_a_running_farm_replace_only_its_bot(local):
    before = local.pids()
    local.cli("up", "--slots", "5")
    assert [bot["capacity"]["slots"] for bot in local.json("bots")] == [5]
    assert {role for role, pid in local.pids().items() if pid != before[role]} == {"bot"}


def test_a_running_task_and_exported_settings_survive_down_and_up(local, tmp_path):
    local.cli("up", "--slots", "5")
    task = submit_gated(local, tmp_path)
    before = read_started(local.home)
    script = """
        slotwise env > before
        eval "$(slotwise env)"
        slotwise down
        [[ $(slotwise status 2>&1) = *'which is down'* ]]
        [[ $(slotwise up 2>&1) = *'Last time it had `--slots 5`'* ]]
        slotwise env | cmp before
    """
    run_script(script, cwd=tmp_path, env=local.env)
    assert not any(started.process() for started in before.values())
    assert set(local.pids()) == ROLES
    wait_until(lambda: (tmp_path / "starts").read_text() == "start\n" * 2)
    assert finish_gated(local, tmp_path, task) == 2


def test_deleting_the_home_stops_the_farm(local):
    started = read_started(local.home)
    sockets = (local.home.postgres / "sockets").resolve()
    local.home.path.rename(local.home.path.with_name("trash"))
    wait_until(lambda: not any(one.process() for one in started.values()))
    shutil.rmtree(sockets)
