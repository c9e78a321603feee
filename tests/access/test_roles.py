"""Every RPC and dashboard route against every role. One that is not listed here fails."""

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from slotwise.common.channels import bearer, open_channel
from slotwise.server.tokens import Role
from slotwise.v1.admin_pb2 import RevokeTokenRequest
from slotwise.web.app import routes
from tests.support.http import fetch
from tests.support.waiting import wait_until

ADMIN = {"admin"}
USERS = {"admin", "user"}
READERS = {"admin", "user", "viewer"}
BOTS = {"admin", "bot"}
WORKERS = {"admin", "worker"}
ANY_TOKEN = {"admin", "user", "viewer", "bot", "worker", "licences"}
ANYONE = ANY_TOKEN | {"none", "unknown", "revoked"}

POOLS = {
    "Pools/GetFarm": READERS,
    "Pools/ApplyFarm": ADMIN,
    "Pools/SetSharedCount": ADMIN | {"licences"},
    "Pools/ListBots": READERS,
    "Pools/DrainBot": ADMIN,
    "Pools/UndrainBot": ADMIN,
    "Pools/RemoveBots": ADMIN,
    "Pools/GetUnmetDemand": {"viewer", "admin"},
    "Pools/BatchDrainBots": ADMIN,
    "Pools/BatchUndrainBots": ADMIN,
    "Pools/GetPoolUsage": READERS | {"licences"},
    "Pools/ListWork": READERS,
    "Pools/StopQueue": ADMIN,
    "Pools/ResumeQueue": ADMIN,
    "Pools/ListPendingReasons": READERS,
    "Pools/ExplainWait": READERS,
    "Pools/CheckDemand": READERS,
    "Pools/ExportRecording": ADMIN,
}
ON_BOTH = {
    "CallStreams/CarryCalls": ANY_TOKEN,
    "Health/Check": ANYONE,
    "Health/List": ANYONE,
    "Health/Watch": ANYONE,
    "ServerReflection/ServerReflectionInfo": ANYONE,
}
API = {
    **POOLS,
    **ON_BOTH,
    "Tasks/EnqueueTask": USERS,
    "Tasks/BatchEnqueueTasks": USERS,
    "Tasks/GetTask": READERS,
    "Tasks/ListTasks": READERS,
    "Tasks/WaitTask": READERS,
    "Tasks/WatchTasks": READERS,
    "Tasks/CancelTask": USERS,
    "Tasks/BatchCancelTasks": USERS,
    "Tasks/HoldTask": USERS,
    "Tasks/ReleaseTask": USERS,
    "Tasks/MoveTask": USERS,
    "Tasks/SignalTask": USERS,
    "Tasks/SuspendTask": USERS,
    "Tasks/ResumeTask": USERS,
    "Tasks/RequeueTask": USERS,
    "Tasks/MeasureTask": READERS,
    "Tasks/RetryTask": USERS,
    "Tasks/DeleteTask": USERS,
    "Tasks/ExplainTask": READERS,
    "Tasks/StreamOutput": USERS,
    "Tasks/ExpireSlice": WORKERS,
    "Tasks/BatchExpireSlices": WORKERS,
    "Attempts/ClaimTasks": BOTS,
    "Attempts/AppendOutput": BOTS,
    "Attempts/ReportResults": BOTS,
    "Attempts/ReportAndClaim": BOTS,
    "Instructions/WatchInstructions": BOTS,
    "Instructions/AnswerInstruction": BOTS,
    "Relays/OpenRelay": USERS,
    "Relays/JoinRelay": BOTS,
    "Files/FindMissingFiles": USERS,
    "Files/UploadFile": USERS | BOTS,
    "Files/DownloadFile": USERS | BOTS,
    "Files/UploadFiles": USERS | BOTS,
    "Files/DownloadFiles": USERS | BOTS,
    "Files/AddFileList": USERS,
    "Files/ListCarriedFiles": BOTS,
    "Files/SaveCheckpoint": BOTS,
    "Files/FindDeletedTasks": BOTS,
    "Admin/MoveToStore": ADMIN,
    "Admin/FindBackend": ANY_TOKEN,
    "Admin/GetCaller": ANY_TOKEN,
    "Admin/GetStatus": READERS,
    "Admin/GetUsage": READERS,
    "Admin/ListChannels": READERS,
    "Admin/CheckState": ADMIN,
    "Admin/CreateToken": ADMIN,
    "Admin/ListTokens": ADMIN,
    "Admin/RevokeToken": ADMIN,
    "Admin/ListDeadLetters": ADMIN,
    "Admin/RetryDeadLetter": ADMIN,
    "Dashboard/CreateSignInTicket": READERS,
}
BACKEND = {
    **POOLS,
    **ON_BOTH,
    "Reservations/CreateReservation": WORKERS,
    "Reservations/GetReservation": WORKERS,
    "Reservations/CancelReservation": WORKERS,
    "BatchReservations/BatchCreateReservations": WORKERS,
    "BatchReservations/BatchGetReservations": WORKERS,
    "BatchReservations/BatchCancelReservations": WORKERS,
    "BatchReservations/BatchRetimeReservations": WORKERS,
    "Bots/CreateBotSession": BOTS,
    "Bots/UpdateBotSession": BOTS,
}
DASHBOARD = {
    "GET /": READERS,
    "GET /bots": READERS,
    "GET /bots/demand": {"viewer", "admin"},
    "GET /bot": READERS,
    "GET /bot/failures": READERS,
    "GET /work": READERS,
    "GET /usage": READERS,
    "GET /find": READERS,
    "GET /queues": READERS,
    "GET /licences": READERS,
    "GET /dead-letters": ADMIN,
    "GET /tasks": READERS,
    "GET /tasks/{id}": READERS,
    "GET /tasks/{id}/why": READERS,
    "GET /tasks/{id}/output": USERS,
    "GET /tasks/{id}/waits": READERS,
    "GET /tasks/{id}/download": USERS,
    "GET /static/{name}": ANYONE,
    "POST /bots/drain": ADMIN,
    "POST /bots/undrain": ADMIN,
    "POST /bots/remove": ADMIN,
    "POST /bots/maintenance": ADMIN,
    "POST /queues/stop": ADMIN,
    "POST /queues/resume": ADMIN,
    "POST /dead-letters/{id}/retry": ADMIN,
    "POST /tasks/{id}/cancel": USERS,
    "POST /tasks/{id}/retry": USERS,
    "POST /tasks/{id}/hold": USERS,
    "POST /tasks/{id}/release": USERS,
    "POST /tasks/{id}/suspend": USERS,
    "POST /tasks/{id}/resume": USERS,
    "POST /tasks/{id}/requeue": USERS,
    "POST /tasks/{id}/delete": USERS,
    "POST /sign-in": READERS,
    "POST /sign-out": ANYONE,
}


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(workers=0, bots=0) as farm:
        yield farm


@pytest.fixture(scope="module")
def tokens(farm):
    """All have one name, so that nothing but the role tells them apart."""
    revoked = farm.token("admin", "gone")
    ((token_id,),) = farm.sql("SELECT id FROM token WHERE name = 'gone'")
    farm.client().admin.RevokeToken(RevokeTokenRequest(id=token_id))
    by_role = {str(role): farm.token(str(role), "ann") for role in Role}
    return by_role | {"none": None, "unknown": "sw_nobody", "revoked": revoked}


def served_methods(channel):
    reflection = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(reflection)
    services = map(pool.FindServiceByName, reflection.get_services())
    return {f"{one.name}/{method.name}": method for one in services for method in one.methods}


def code_of_empty_call(channel, method, token):
    send = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    call = send(iter([b""]), metadata=bearer(token) if token else (), timeout=60)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return StatusCode.OK


def expected(who, allowed):
    return "let in" if who in allowed else "denied" if who in ANY_TOKEN else "asked for a token"


@pytest.mark.parametrize(("kind", "table"), [("api", API), ("backend", BACKEND)])
def test_each_rpc_is_open_to_exactly_the_listed_roles(farm, tokens, kind, table):
    meanings = {
        StatusCode.PERMISSION_DENIED: "denied",
        StatusCode.UNAUTHENTICATED: "asked for a token",
        **dict.fromkeys(
            (
                StatusCode.OK,
                StatusCode.UNIMPLEMENTED,  # grpcio describes Health/List, but does not serve it.
                StatusCode.INVALID_ARGUMENT,
                StatusCode.NOT_FOUND,
                StatusCode.FAILED_PRECONDITION,
            ),
            "let in",
        ),
    }
    with open_channel(farm.all(kind)[0].address) as channel:
        methods = served_methods(channel)
        assert methods.keys() == table.keys()
        codes = {
            (name, who): code_of_empty_call(channel, method, token)
            for name, method in methods.items()
            for who, token in tokens.items()
        }
    assert {case: meanings.get(code, code) for case, code in codes.items()} == {
        (name, who): expected(who, table[name]) for name, who in codes
    }


def test_each_dashboard_route_is_open_to_exactly_the_listed_roles(farm, tokens):
    assert {f"{method} {path}" for method, path, _ in routes()} == DASHBOARD.keys()
    meanings = {403: "denied", 401: "asked for a token"}
    meanings |= dict.fromkeys((200, 303, 400, 404, 409), "let in")
    task_id = farm.client(tokens["user"]).submit(["true"])
    statuses = {}
    for route in DASHBOARD:
        method, path = route.format(id=task_id, name="app.js").split()
        for who, token in tokens.items():
            form = {"token": token or ""} if method == "POST" else None
            statuses[route, who] = fetch(farm.dashboard, path, token, form=form).status
    assert {case: meanings.get(status, status) for case, status in statuses.items()} == {
        (route, who): expected(who, DASHBOARD[route]) for route, who in statuses
    }


def test_revoking_a_token_ends_its_dashboard_sessions(farm):
    token = farm.token("viewer", "leaving")
    key = fetch(farm.dashboard, "/sign-in", form={"token": token}).json()["session"]

    def status():
        return fetch(farm.dashboard, "/bots", headers={"Authorization": f"Session {key}"}).status

    assert status() == 200
    ((token_id,),) = farm.sql("SELECT id FROM token WHERE name = 'leaving'")
    farm.client().admin.RevokeToken(RevokeTokenRequest(id=token_id))
    wait_until(lambda: status() == 401)
