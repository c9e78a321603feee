"""A token that is confined to one namespace learns nothing of the tasks in another.

Each call is also made with a free token of the same user, to show that it would have told.
"""

import re
import time
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from google.rpc import code_pb2

from slotwise.client.errors import SlotwiseError
from slotwise.client.specs import TaskSpec
from slotwise.common.channels import bearer, open_channel
from slotwise.v1 import admin_pb2, files_pb2, pools_pb2, tasks_pb2
from slotwise.v1.admin_pb2_grpc import AdminStub
from slotwise.v1.call_streams_pb2 import CarriedCalls
from slotwise.v1.call_streams_pb2_grpc import CallStreamsStub
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.pools_pb2_grpc import PoolsStub
from slotwise.v1.scheduling_pb2 import Demand
from slotwise.v1.tasks_pb2_grpc import TasksStub
from tests.access.test_roles import API, DASHBOARD
from tests.support.http import fetch
from tests.support.waiting import wait_until

FARM = """
resources: {vcs: {shared: 1}}
limits:
  each_space: {per: namespace, max: {tasks: 5}}
  each_user: {per: user, max: {tasks: 5}}
namespaces: {ours: {}, theirs: {labels: {team: b}}}
queues: {closed: {namespaces: team=b}}
"""
FIRST_ID = 770_001
"""So that an id can be searched for in a reply."""
TELLS = re.compile(r"77000[123]\b|hush|SHARED_RESOURCE|Shared resource")


@pytest.fixture(scope="module")
def world(new_farm, tmp_path_factory):
    with new_farm() as farm:
        farm.sql(f"ALTER SEQUENCE task_id_seq RESTART {FIRST_ID}")
        farm.client().pools.ApplyFarm(pools_pb2.ApplyFarmRequest(text=FARM))
        free, confined = farm.token("user", "ann"), farm.token("user", "ann", ["ours"])
        ann, other = farm.client(free), farm.client(farm.token("user", "hush-user"))
        theirs = {"namespace": "theirs", "queue": "closed", "name": "hush"}
        licensed = {"request": "rusage[vcs=1]"}
        script = "echo hush | tee result"
        keeping = {"collect": "result", "cwd": tmp_path_factory.mktemp("kept")}
        ended = ann.wait(ann.submit(TaskSpec(["sh", "-c", script], **keeping, **theirs)))
        running = other.submit(TaskSpec(["sleep", "600"], **theirs, **licensed))
        wait_until(lambda: ann.get(running).attempts)
        pending = ann.submit(TaskSpec(["true"], **theirs, **licensed))
        own = ann.submit(TaskSpec(["true"], namespace="ours", **licensed))
        wait_until(lambda: ann.get(pending).pending_reason.reason == "SHARED_RESOURCE")
        wait_until(lambda: ann.get(own).pending_reason.reason == "SHARED_RESOURCE")
        assert (ended.id, running, pending) == ("770001", "770002", "770003")
        with open_channel(farm.server) as channel:
            yield SimpleNamespace(
                farm=farm,
                free=free,
                confined=confined,
                ended=ended,
                running=running,
                pending=ann.get(pending),
                own=ann.get(own),
                Tasks=TasksStub(channel),
                Pools=PoolsStub(channel),
                Admin=AdminStub(channel),
                Files=FilesStub(channel),
                CallStreams=CallStreamsStub(channel),
            )


def reservation_id(task):
    return task.task_to_run.reservation.rpartition("/")[2]


def now():
    return {"seconds": int(time.time()) + 1}


def explain_wait(task, **more):
    return pools_pb2.ExplainWaitRequest(
        task_id=task.id, reservation_id=reservation_id(task), start_time=task.create_time, **more
    )


ABOUT_THEIRS = {
    "Tasks/GetTask": lambda w: [tasks_pb2.GetTaskRequest(id=w.ended.id)],
    "Tasks/ListTasks": lambda w: [
        tasks_pb2.ListTasksRequest(filter=wanted)
        for wanted in (
            {"name": "hush"},
            {"namespace": "theirs"},
            {"states": ["RUNNING", "SUCCEEDED"]},
            {"queue": "closed"},
            {"parent": w.ended.id},
        )
    ],
    "Tasks/WaitTask": lambda w: [tasks_pb2.WaitTaskRequest(id=w.ended.id)],
    "Tasks/WatchTasks": lambda w: [tasks_pb2.WatchTasksRequest(ids=[w.ended.id])],
    "Tasks/StreamOutput": lambda w: [tasks_pb2.StreamOutputRequest(id=w.ended.id)],
    "Tasks/CancelTask": lambda w: [tasks_pb2.CancelTaskRequest(id=w.ended.id)],
    "Tasks/ExplainTask": lambda w: [tasks_pb2.ExplainTaskRequest(id=w.pending.id)],
    "Pools/ExplainWait": lambda w: [explain_wait(w.pending, trace_time=now())],
    "Pools/ListPendingReasons": lambda w: [
        pools_pb2.ListPendingReasonsRequest(reservation_ids=[reservation_id(w.pending)])
    ],
    "Pools/GetPoolUsage": lambda w: [pools_pb2.GetPoolUsageRequest()],
    "Pools/ListWork": lambda w: [
        pools_pb2.ListWorkRequest(**wanted)
        for wanted in ({"running_only": True}, {"queue": "closed"}, {"bot": "bot1"})
    ],
    "Files/DownloadFile": lambda w: [
        files_pb2.DownloadFileRequest(
            task_id=w.ended.id, sha256=w.ended.attempts[0].collected[0].sha256
        )
    ],
    "Files/DownloadFiles": lambda w: [
        files_pb2.DownloadFilesRequest(
            task_id=w.ended.id, sha256s=[w.ended.attempts[0].collected[0].sha256]
        )
    ],
}
TESTED_BELOW = {
    "CallStreams/CarryCalls",
    "Tasks/DeleteTask",
    "Admin/GetUsage",
    "Pools/CheckDemand",
    "Tasks/EnqueueTask",
    "Tasks/BatchEnqueueTasks",
    "Tasks/BatchCancelTasks",
    "Tasks/HoldTask",
    "Tasks/ReleaseTask",
    "Tasks/MoveTask",
    "Tasks/RetryTask",
    *(f"Tasks/{verb}Task" for verb in ("Measure", "Signal", "Requeue", "Suspend", "Resume")),
    "Relays/OpenRelay",
}
ABOUT_NO_TASK = {
    "Admin/FindBackend",
    "Admin/GetCaller",
    "Admin/GetStatus",
    "Admin/ListChannels",
    "Dashboard/CreateSignInTicket",
    "Files/FindMissingFiles",
    "Files/UploadFile",
    "Files/UploadFiles",
    "Files/AddFileList",
    "Pools/GetFarm",
    "Pools/ListBots",
}


def ask(world, rpc, request, token):
    """The replies as text, or else the code's name."""
    service, method = rpc.split("/")
    try:
        reply = getattr(getattr(world, service), method)(request, metadata=bearer(token))
        return str(list(reply) if isinstance(reply, grpc.Call) else reply)
    except grpc.RpcError as error:
        return error.code().name


def test_every_rpc_that_a_confined_token_can_call_is_accounted_for():
    callable_ones = {rpc for rpc, roles in API.items() if "user" in roles and "none" not in roles}
    assert callable_ones == ABOUT_THEIRS.keys() | TESTED_BELOW | ABOUT_NO_TASK


@pytest.mark.parametrize("rpc", ABOUT_THEIRS)
def test_a_reading_call_tells_nothing_of_another_namespace(world, rpc):
    for request in ABOUT_THEIRS[rpc](world):
        assert TELLS.search(ask(world, rpc, request, world.free))
        assert not TELLS.search(ask(world, rpc, request, world.confined))


def test_the_explanation_of_ones_own_task_names_no_holder_from_another_namespace(world):
    for rpc, request in (
        ("Tasks/ExplainTask", tasks_pb2.ExplainTaskRequest(id=world.own.id, time=now())),
        ("Pools/ExplainWait", explain_wait(world.own, trace_time=now())),
    ):
        assert world.running in ask(world, rpc, request, world.free)
        told = ask(world, rpc, request, world.confined)
        assert "SHARED_RESOURCE" in told
        assert not re.search(r"77000[123]\b|hush|theirs", told)


def test_a_carried_call_is_confined_like_a_plain_one(world):
    request = tasks_pb2.GetTaskRequest(id=world.ended.id).SerializeToString()
    calls = CarriedCalls()
    calls.calls.add(id=1, method="/slotwise.v1.Tasks/GetTask", request=request)
    for token, code in (world.free, code_pb2.OK), (world.confined, code_pb2.NOT_FOUND):
        messages = world.CallStreams.CarryCalls(iter([calls]), metadata=bearer(token))
        assert [reply.code for message in messages for reply in message.replies] == [code]


def test_a_task_of_another_namespace_cannot_be_deleted(world):
    request = tasks_pb2.DeleteTaskRequest(id=world.ended.id)
    assert ask(world, "Tasks/DeleteTask", request, world.confined) == "NOT_FOUND"


def test_a_running_task_of_another_namespace_is_out_of_reach(world):
    for verb in ("Measure", "Signal", "Requeue", "Suspend", "Resume"):
        fields = {"name": "TERM"} if verb == "Signal" else {}
        request = getattr(tasks_pb2, f"{verb}TaskRequest")(id=world.running, **fields)
        assert ask(world, f"Tasks/{verb}Task", request, world.confined) == "NOT_FOUND"
    with pytest.raises(SlotwiseError) as refusal:
        world.farm.client(world.confined).exec(world.running, ["true"]).communicate()
    assert refusal.value.code == grpc.StatusCode.NOT_FOUND


def test_usage_counts_only_ones_own_namespaces(world):
    request = admin_pb2.GetUsageRequest()
    assert "closed" in ask(world, "Admin/GetUsage", request, world.free)
    assert ask(world, "Admin/GetUsage", request, world.confined) == ""


def test_calls_about_no_task_name_none(world):
    for rpc, request in (
        ("Admin/GetStatus", Empty()),
        ("Pools/GetFarm", pools_pb2.GetFarmRequest()),
        ("Pools/ListBots", pools_pb2.ListBotsRequest()),
    ):
        told = ask(world, rpc, request, world.confined)
        assert ": " in told and not TELLS.search(told)


def test_nothing_can_be_submitted_to_another_namespace_or_changed_in_it(world):
    def refused(rpc, request):
        return ask(world, rpc, request, world.confined)

    new = {"task": {"command": ["true"], "namespace": "theirs"}}
    assert refused("Tasks/EnqueueTask", tasks_pb2.EnqueueTaskRequest(**new)) == "PERMISSION_DENIED"
    batch = tasks_pb2.BatchEnqueueTasksRequest(requests=[new], atomic=True)
    assert refused("Tasks/BatchEnqueueTasks", batch) == "PERMISSION_DENIED"
    demand = pools_pb2.CheckDemandRequest(demand=Demand(namespace="theirs"))
    assert refused("Pools/CheckDemand", demand) == "PERMISSION_DENIED"

    after = {"command": ["true"], "namespace": "ours", "after": [{"id": world.ended.id}]}
    dependant = tasks_pb2.EnqueueTaskRequest(task=after)
    assert refused("Tasks/EnqueueTask", dependant) in ("NOT_FOUND", "INVALID_ARGUMENT")
    for verb in ("Cancel", "Hold", "Release", "Move", "Retry"):
        request = getattr(tasks_pb2, f"{verb}TaskRequest")(id=world.pending.id)
        assert refused(f"Tasks/{verb}Task", request) == "NOT_FOUND"
    refused("Tasks/BatchCancelTasks", tasks_pb2.BatchCancelTasksRequest(filter={"name": "hush"}))
    assert world.farm.client().get(world.pending.id).state == world.pending.state


def test_the_dashboard_shows_nothing_of_another_namespace(world):
    pages = [route.split()[1] for route in DASHBOARD if route.startswith("GET")]
    pages += ["/bot?name=bot1", "/usage?by=user"]
    telling = set()
    for page in pages:
        path = page.format(id=world.pending.id if "why" in page else world.ended.id, name="app.js")
        free, confined = (
            fetch(world.farm.dashboard, path, t) for t in (world.free, world.confined)
        )
        assert not re.search(r"770002|hush", confined.text), page
        if "{id}" in page:
            assert (free.status, confined.status) == (200, 404)
        if "hush" in free.text:
            telling.add(page)
    assert telling == {
        "/tasks",
        "/work",
        "/licences",
        "/bot?name=bot1",
        "/usage?by=user",
        "/tasks/{id}",
        "/tasks/{id}/output",
        "/tasks/{id}/download",
    }
