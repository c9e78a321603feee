"""A farm of the released version is upgraded by the manual while its bots go on running."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from slotwise.client import TaskSpec, succeeded
from slotwise.common.home import read_json
from slotwise.v1.task_pb2 import Task
from tests.support.farm import SLOTWISE, kill_tree
from tests.support.local import local_farm
from tests.support.shell import user_environment
from tests.support.waiting import wait_until

RELEASE = "be06125"
ROOTS = ("protos", "common", "service", "workers", "client", "migrations")


@pytest.fixture
def folder():
    # Not under pytest's private folder, which PostgreSQL's account could not enter.
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture
def released(folder):
    """The command of the released version, which runs on this environment's libraries."""
    source, environment = folder / "source", folder / "venv"
    export = shlex.join(["git", "archive", "--output", f"{source}.tar", RELEASE, *ROOTS])
    if subprocess.run(export, shell=True, cwd=Path(__file__).parents[2]).returncode:
        pytest.skip("needs the git history")
    source.mkdir()
    subprocess.run(["tar", "-xf", f"{source}.tar", "-C", source], check=True)
    venv.create(environment, symlinks=True)
    packages = environment / "lib/python{}.{}/site-packages".format(*sys.version_info)
    paths = [*(str(source / root) for root in ROOTS), sysconfig.get_path("purelib")]
    (packages / "released.pth").write_text("\n".join(paths))
    return [str(environment / "bin/python"), "-Pm", "slotwise.cli"]


@contextmanager
def joined_bot(program, local, name, folder):
    farm = read_json(local.home.farm)
    env = user_environment(SLOTWISE_SERVER=farm["server"], SLOTWISE_TOKEN=farm["token"])
    options = ["--name", name, "--work-dir", folder / name]
    if os.getuid() == 0:
        options += ["--user", "root"]
    bot = subprocess.Popen([*program, "bot", *options], env=env)
    try:
        yield bot
    finally:
        if bot.poll() is None:
            kill_tree(bot.pid)
            bot.wait()


def test_an_upgrade_loses_nothing_and_an_older_bot_runs_nothing_wrongly(released, folder):
    started, go = folder / "started", folder / "go"
    (folder / "in.txt").write_text("pear\n")
    script = f"echo before; touch {started}; until [ -e {go} ]; do sleep .1; done; tee out <in.txt"
    on_leaver = {"dimensions": {"id": "leaver"}, "wait_for_capacity": True}
    tasks = [
        {"name": "running", "command": ["sh", "-c", script], "inputs": ["in.txt"]}
        | {"collect": ["out"], **on_leaver},
        {"command": "echo next", "after": "running"},
        {"command": "cat in.txt", "inputs": ["in.txt"], "hold": True},
    ]
    (folder / "tasks.json").write_text(json.dumps(tasks))

    with local_farm(folder / "home", program=released) as local:
        local.cli("up", "--no-bot")
        with (
            joined_bot(released, local, "leaver", folder) as leaver,
            joined_bot(released, local, "stayer", folder),
        ):
            ids = local.cli("submit", "--file", "tasks.json", cwd=folder).stdout.split()
            running, _, held = ids
            local.cli("bsub", "-H", "echo $LSB_JOBID", cwd=folder)
            job = str(int(held) + 1)
            wait_until(started.exists)
            wait_until(lambda: "stayer" in local.cli("bots").stdout)

            leaver.send_signal(signal.SIGTERM)
            local.cli("down")
            local.program = SLOTWISE
            local.cli("up")
            go.touch()

            with local.client() as farm:
                farm.release(held)
                assert all(map(succeeded, farm.wait_all(ids, timeout=90)))
                outputs = [farm.read_output(one)[0] for one in ids]
                assert outputs == [b"before\npear\n", b"next\n", b"pear\n"]
                assert [attempt.bot for attempt in farm.get(running).attempts] == ["leaver"]
                (fetched,) = farm.fetch(running, folder / "fetched")
                assert Path(fetched).read_text() == "pear\n"
                assert leaver.wait(60) == 0

                on_stayer = {"dimensions": {"id": "stayer"}, "wait_for_capacity": True}
                specs = [TaskSpec(["true"], prologue=line, **on_stayer) for line in ("", "false")]
                plain, guarded = farm.wait_all(farm.submit_many(specs), timeout=90)
                assert succeeded(plain)
                assert guarded.state == Task.BOT_DIED and not guarded.attempts
                assert "stayer must be upgraded to run a task with prologue" in guarded.message

                local.cli("drain", "stayer")
                farm.release(job)
                assert succeeded(farm.wait(job, timeout=90))
                assert farm.read_output(job)[0] == f"{job}\n".encode()
        local.cli("check")
