import pytest

from slotwise.client.specs import TaskSpec
from slotwise.v1.pools_pb2 import ApplyFarmRequest, GetPoolUsageRequest
from slotwise.v1.task_pb2 import Task
from tests.support.waiting import wait_until

SLOW_PLUGIN = """
import time
from slotwise.scheduler.plugins.api import Plugin

class Slow(Plugin):
    def victim_scenarios(self, action, shortage):
        while True:
            time.sleep(0.002)
            yield []
"""


class Desk:
    """An operator's view of a farm. What is under test goes through `farm.cli`."""

    def __init__(self, farm, folder):
        self.farm, self.folder = farm, folder
        self.client = farm.client()
        self._submitted = []

    def configure(self, text):
        self.client.pools.ApplyFarm(ApplyFarmRequest(text=text))

    def submit(self, script, **options):
        spec = TaskSpec(["sh", "-c", script], cwd=self.folder, **options)
        self._submitted.append(self.client.submit(spec))
        return self._submitted[-1]

    def blocker(self, gate="go", **options):
        """A task that runs until `open(gate)`."""
        return self.submit(f"until [ -e {gate} ]; do sleep 0.1; done", **options)

    def open(self, gate="go"):
        (self.folder / gate).touch()

    def state(self, task_id):
        return Task.State.Name(self.client.get(task_id).state)

    def until_running(self, *ids):
        wait_until(lambda: all(self.state(one) == "RUNNING" for one in ids))

    def until_pending_for(self, task_id, reason):
        wait_until(lambda: self.client.get(task_id).pending_reason.reason == reason)

    def until_succeeded(self, *ids):
        tasks = self.client.wait_all(ids, timeout=120)
        assert [Task.State.Name(task.state) for task in tasks] == ["SUCCEEDED"] * len(ids)
        return tasks

    def until_idle(self):
        def idle():
            usage = self.client.pools.GetPoolUsage(GetPoolUsageRequest())
            return not any(queue.running or queue.pending for queue in usage.queues)

        wait_until(idle)

    def clear(self):
        for task_id in self._submitted:
            self.client.cancel(task_id)
        self.client.wait_all(self._submitted, timeout=120)
        self.until_idle()
        self.configure("")


@pytest.fixture(scope="session")
def with_slow_plugin(tmp_path_factory):
    """The settings under which the plugin `slow` is installed."""
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "slow.py").write_text(SLOW_PLUGIN)
    info = folder / "slow-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: slow\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[slotwise.plugins]\nslow = slow:Slow\n")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def three_bots(new_farm, with_slow_plugin):
    """bot1, bot2 and bot3, with two slots each."""
    with new_farm(backends=0, bots=0) as farm:
        farm.add_backend(env=with_slow_plugin, wait=False)
        for _ in range(3):
            farm.add_bot(slots=2, wait=False)
        farm.wait_ready()
        yield farm


@pytest.fixture
def desk(three_bots, tmp_path):
    desk = Desk(three_bots, tmp_path)
    yield desk
    desk.clear()
