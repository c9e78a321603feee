"""A bot with a low limit on open files."""

import asyncio
import resource

import pytest

from slotwise.bot.attempt import StopRequest
from slotwise.bot.running import descriptors
from slotwise.client.specs import TaskSpec
from slotwise.v1.task_pb2 import Attempt
from tests.bot.support import numbers_in, open_host, sh, until_exists
from tests.support import farm as farm_support
from tests.support.waiting import eventually, wait_until


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as own:
        yield own


def add_bot(farm, monkeypatch, ulimit):
    """Returns the dimension that selects it."""
    limited = [*sh(f'ulimit {ulimit} && exec "$@"'), "sh", *farm_support.SLOTWISE]
    monkeypatch.setattr(farm_support, "SLOTWISE", limited)
    return f"id={farm.add_bot(slots=40).name}"


def test_under_a_low_hard_limit_it_runs_fewer_at_once(farm, monkeypatch, tmp_path):
    (tmp_path / "data").write_text("data")
    bot, client = add_bot(farm, monkeypatch, "-n 52"), farm.client()
    spec = TaskSpec(sh("sleep 0.1; cat data"), inputs=tmp_path / "data", dimensions=bot)
    tasks = client.wait_all(client.submit_many([spec] * 100), timeout=120)
    outcomes = [[attempt.state for attempt in task.attempts] for task in tasks]
    assert outcomes == [[Attempt.SUCCEEDED]] * 100


def test_it_raises_a_low_soft_limit_but_not_for_its_commands(farm, monkeypatch, tmp_path):
    bot, client = add_bot(farm, monkeypatch, "-Sn 52"), farm.client()
    script = "ulimit -n >> limits; exec sleep 600"
    array = client.submit(TaskSpec(sh(script), array="1-40", cwd=tmp_path, dimensions=bot))
    assert wait_until(lambda: numbers_in(tmp_path / "limits", 40)) == [52] * 40
    client.wait(client.cancel(array).id)


async def test_a_job_that_waits_for_its_turn_can_be_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "_RESERVED", resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    async with open_host(tmp_path / "work") as host:
        _, first = host.start(sh(until_exists(tmp_path / "go")))
        attempt, second = host.start(["touch", str(tmp_path / "ran")])
        _, third = host.start(["true"])
        await eventually(lambda: attempt.on_stop)
        attempt.request_stop(StopRequest(Attempt.CANCELLED))
        assert (await second).result.state == Attempt.CANCELLED
        assert not third.done()
        (tmp_path / "go").touch()
        assert {ran.result.state for ran in await asyncio.gather(first, third)} == {
            Attempt.SUCCEEDED
        }
    assert not (tmp_path / "ran").exists()
