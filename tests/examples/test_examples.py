import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from slotwise.client import task_filter

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def two_hosts(new_farm):
    with new_farm(bots=2) as farm:
        yield farm


def run_example(farm, name, *command):
    folder = shutil.copytree(EXAMPLES / name, farm.folder / name)
    env = farm.env(PATH=sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_sharded_suite_reruns_only_its_failed_shard_and_then_reports(two_hosts):
    lines = run_example(two_hosts, "sharded-tests", "./run.sh")
    assert lines[-1] == "6 tests in 4 shards, 0 failed"
    arrays = two_hosts.client().list_tasks(task_filter(name="shards"))
    counts = [dict(array.array_counts) for array in arrays]
    assert counts == [{"SUCCEEDED": 1}, {"SUCCEEDED": 3, "FAILED": 1}]


def test_the_sweep_never_holds_more_than_its_two_licences(two_hosts):
    lines = run_example(two_hosts, "licence-sweep", "./run.sh")
    assert [line.partition(":")[0] for line in lines[-6:]] == [f"corner {n}" for n in range(1, 7)]
    (log,) = (two_hosts.folder / "licence-sweep").glob("licences.*.log")
    changes = [1 if line.startswith("out") else -1 for line in log.read_text().splitlines()]
    assert len(changes) == 12
    assert max(itertools.accumulate(changes)) <= 2


def test_the_multi_host_job_runs_on_both_hosts(two_hosts):
    first, second, total = run_example(two_hosts, "multi-host", sys.executable, "run.py")
    assert {line.split()[3] for line in (first, second)} == {"bot1:", "bot2:"}
    assert total == "9592 primes below 100000"


def code_blocks(page, language):
    text = (EXAMPLES.parent / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_programs_on_the_python_page_run(two_hosts):
    blocking, asynchronous, functions = (
        subprocess.check_output([sys.executable, "-c", code], env=two_hosts.env(), text=True)
        for code in code_blocks("python.md", "python")
    )
    assert sorted(line.split()[1:] for line in blocking.splitlines()) == [
        ["True", n] for n in "246"
    ]
    assert asynchronous == "stdout b'hello\\n'\n"
    assert functions == "[1, 8, 27]\n"


def test_the_task_file_in_the_manual_is_accepted(slotwise):
    (graph,) = code_blocks("tasks.md", "yaml")
    tasks = slotwise.json("submit", "--hold", "--file", "-", stdin=graph)
    assert [task["name"] for task in tasks] == ["build", "test", "report"]
