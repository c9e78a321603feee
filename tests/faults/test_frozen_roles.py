"""Roles that freeze for longer than a bot's session lasts."""

import signal
from contextlib import contextmanager

import pytest

from slotwise.client import TaskSpec
from slotwise.v1.task_pb2 import Attempt
from tests.bot.support import is_running, numbers_in, sh, until_exists
from tests.faults.rig import running_rig
from tests.support.waiting import wait_until

SESSION_SECONDS = 4


@pytest.fixture(scope="module")
def rig():
    settings = {"SLOTWISE_SESSION_TIMEOUT": f"{SESSION_SECONDS}s"}
    with running_rig(backends=2, bots=2, slots=1, settings=settings) as rig:
        yield rig


@contextmanager
def frozen(role):
    role.send(signal.SIGSTOP)
    try:
        yield
    finally:
        role.send(signal.SIGCONT)


def start(rig, folder, **options):
    script = f"echo $$ >> starts; {until_exists('go')}"
    task_id = rig.farm.client().submit(TaskSpec(sh(script), cwd=folder, **options))
    wait_until(lambda: numbers_in(folder / "starts"))
    return task_id


def finish(rig, folder, task_id):
    (folder / "go").touch()
    return [attempt.state for attempt in rig.farm.client().wait(task_id, timeout=120).attempts]


def test_a_frozen_bots_task_is_not_retried_past_a_limit_of_one(rig, tmp_path):
    (tmp_path / "farm.yaml").write_text("limits: {one: {max: {tasks: 1}}}")
    rig.farm.cli("apply", str(tmp_path / "farm.yaml"))
    task_id = start(rig, tmp_path, retries=1)
    shown = rig.farm.cli("show", task_id).stdout
    (lost,) = (bot for bot in rig.farm.all("bot") if bot.name in shown)
    with frozen(lost):
        wait_until(lambda: "LIMIT" in rig.farm.cli("why", task_id).stdout)
        cause = f"task {task_id} lost its bot {lost.name}"
        assert cause in rig.farm.cli("why", task_id).stdout
        assert cause in rig.farm.cli("show", task_id).stdout
        (first,) = numbers_in(tmp_path / "starts")
        assert is_running(first)
    wait_until(lambda: len(numbers_in(tmp_path / "starts")) == 2)
    assert not is_running(first)
    assert finish(rig, tmp_path, task_id) == [Attempt.BOT_DIED, Attempt.SUCCEEDED]


def test_no_bot_is_lost_when_the_leader_changes_while_every_api_is_frozen(rig, tmp_path):
    task_id = start(rig, tmp_path)
    (api,), leader = rig.farm.all("api"), rig.leader()
    with frozen(api):
        leader.send(signal.SIGTERM)
        wait_until(lambda: rig.leader() is not leader)
        ((since,),) = rig.sql("SELECT now()")
        passed = f"SELECT 1 WHERE now() > %s + interval '{SESSION_SECONDS + 2}s'"
        wait_until(lambda: rig.sql(passed, since))
    assert finish(rig, tmp_path, task_id) == [Attempt.SUCCEEDED]
