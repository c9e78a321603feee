"""A pool that grows from no bots and shrinks back, as an autoscaler would have it."""

import json

from slotwise.client.specs import TaskSpec
from slotwise.v1.pools_pb2 import ApplyFarmRequest
from tests.support.http import fetch
from tests.support.waiting import wait_until
from tests.web.test_monitoring import value


def test_demand_brings_a_bot_that_works_leaves_and_is_removed(make_farm, tmp_path):
    farm = make_farm(apis=0, backends=0, workers=0, bots=0)
    api, backend = farm.free_address(), farm.free_address()
    farm.add_api(env={"SLOTWISE_METRICS_LISTEN": api}, wait=False)
    farm.add_backend(
        env={"SLOTWISE_METRICS_LISTEN": backend, "SLOTWISE_AUTOSCALED": "1"}, wait=False
    )
    farm.add_worker()
    client = farm.client()
    client.pools.ApplyFarm(ApplyFarmRequest(text="resources: {vcs: {shared: 2}, gpu: {}}"))
    waits = ["sh", "-c", f"until test -e {tmp_path}/go; do sleep 0.1; done"]
    licensed = client.submit(TaskSpec(waits, array="1-3", request="rusage[vcs=1, gpu=1]"))
    fails = client.submit(TaskSpec(["false"], retries=1))
    client.submit(TaskSpec(["true"], after=[licensed]))
    client.submit(TaskSpec(["true"], hold=True))
    client.submit(TaskSpec(["true"], begin="+1h"))

    def gauge(name, resource):
        return value(backend, f"slotwise_{name}", pool="default", resource=resource)

    wait_until(lambda: (gauge("unmet_demand", "slots"), gauge("unmet_demand", "gpu")) == (3, 2))
    viewer = farm.token("viewer")
    assert farm.json("bots", "demand", token=viewer)["unmet"] == {"slots": 3, "tasks": 3, "gpu": 2}
    told = fetch(farm.dashboard, "/bots/demand", viewer).text
    assert "could run 3 tasks (2 gpu, 3 slots)." in told and "another kind" not in told
    confined = farm.token("viewer", "confined", namespaces=["default"])
    assert "confined" in farm.cli("bots", "demand", token=confined, check=False).stderr

    bot = farm.add_bot("--exit-when-idle", "1s", "--resource", "gpu=4", name="cloud-1")
    wait_until(lambda: (gauge("pool_used", "gpu"), gauge("unmet_demand", "slots")) == (2, 0))
    assert (gauge("pool_capacity", "gpu"), gauge("pool_capacity", "vcs")) == (4, 2)
    assert "/bots/remove" not in fetch(farm.dashboard, "/bots", farm.admin_token).text
    assert "is not offline" in farm.cli("bots", "remove", "cloud-1", check=False).stderr
    assert json.loads(farm.cli("bots", "--json", "remove", "cloud-*").stdout) == {"removed": []}

    # The bot would leave in a pause between that task's attempts, if it had no other work.
    client.wait(fails)
    (tmp_path / "go").touch()
    client.wait(licensed)
    wait_until(lambda: not bot.alive)
    assert bot.process.returncode == 0
    assert value(api, "slotwise_tasks_ended_total", pool="default", state="SUCCEEDED") >= 3
    assert value(api, "slotwise_tasks_ended_total", pool="default", state="FAILED") == 1
    assert value(api, "slotwise_attempts_ended_total", pool="default", state="FAILED") == 2
    assert value(backend, "slotwise_wait_seconds_count", pool="default", queue="default") >= 5

    farm.cli("drain", "cloud-1")
    assert farm.json("bots", "remove", "cloud-*") == {"removed": ["cloud-1"]}
    farm.add_bot("--exit-when-idle", "1s", name="cloud-2", wait=False)
    remove = "/bots/remove?bot=cloud-2"
    wait_until(lambda: remove in fetch(farm.dashboard, "/bots", farm.admin_token).text)
    told = fetch(farm.dashboard, remove, farm.admin_token, form={}).json()
    assert told == {"message": "Removed cloud-2.", "location": "/bots"}
    assert farm.json("bots") == [] and farm.sql("SELECT 1 FROM bot") == []
