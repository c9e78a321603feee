"""While nothing can run work, `status` and the dashboard say what is missing."""

import pytest

from slotwise.client.specs import TaskSpec
from tests.support.http import fetch
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def own_farm(new_farm):
    with new_farm(settings={"SLOTWISE_POLL_GAP": "1s"}) as farm:
        yield farm


@pytest.fixture
def farm(own_farm):
    """It must be in good health again after each test."""
    yield own_farm
    wait_until(lambda: own_farm.json("status")["healthy"])


def assert_warns(farm, words):
    wait_until(lambda: any(words in one for one in farm.json("status")["warnings"]))
    assert "needs attention" in farm.cli("status").stdout
    wait_until(lambda: words in fetch(farm.dashboard, "/", token=farm.admin_token).text)


def waiting_task(farm, **options):
    return farm.client().submit(TaskSpec(["true"], wait_for_capacity=True, **options))


def test_every_bot_is_drained(farm):
    farm.cli("drain", "bot1")
    assert_warns(farm, "no bot is in service in the pool default (1 drained)")
    waiting_task(farm)
    assert_warns(farm, "no bot is in service in the pool default (1 drained), and 1 task waits")
    farm.cli("undrain", "bot1")


def test_every_bot_has_died_or_left(farm):
    (bot,) = farm.all("bot")
    bot.kill()
    assert_warns(farm, "(1 silent)")
    bot.start()
    wait_until(lambda: farm.json("status")["healthy"])
    bot.stop()
    assert_warns(farm, "(1 offline)")
    bot.start()


def test_a_pool_without_bots_matters_once_tasks_wait_in_it(farm):
    farm.add_backend(pool="spare")
    wait_until(lambda: farm.json("status")["healthy"])
    task = waiting_task(farm, pool="spare")
    assert_warns(farm, "in the pool spare (none has joined), and 1 task waits")
    farm.client().cancel(task)


def test_tasks_wait_in_a_stopped_queue(farm):
    farm.cli("queues", "stop", "default")
    waiting_task(farm)
    assert_warns(farm, "the queue default of the pool default is stopped, and 1 task waits")
    farm.cli("queues", "resume", "default")


def test_no_worker_runs(farm):
    (worker,) = farm.all("worker")
    worker.freeze()
    assert_warns(farm, "no worker is running")
    worker.thaw()


def test_the_leader_is_frozen(farm):
    leader = farm.leader()
    leader.freeze()
    assert not farm.json("status")["healthy"]
    assert_warns(farm, "no backend leads the pool default")
    leader.thaw()


def test_the_api_is_frozen(farm):
    (api,) = farm.all("api")
    api.freeze()
    done = farm.cli("status", check=False, timeout=30)
    api.thaw()
    # Which is said depends on whether the connection or the call gives up first.
    either = f"cannot reach {farm.server}", f"{farm.server} did not answer"
    assert done.returncode == 1 and any(text in done.stderr for text in either)


def test_an_item_keeps_failing(farm):
    farm.sql(
        "INSERT INTO push_queue (kind, urgency, pool, tries, created_at, available_at) "
        "VALUES ('cancel', 0, 'p', 9, now() - interval '20 s', now() + interval '1 h')"
    )
    assert_warns(farm, "push-queue items that keep failing: 1")
    farm.sql("DELETE FROM push_queue WHERE pool = 'p'")
