"""Completes one lease with BuildGrid's stubs. It runs in their environment, not in ours."""

import sys

import grpc
from buildgrid._protos.google.devtools.remoteworkers.v1test2 import bots_pb2, bots_pb2_grpc

address, parent, token = sys.argv[1:]
options = {"metadata": [("authorization", f"Bearer {token}")], "timeout": 60}
channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
bots = bots_pb2_grpc.BotsStub(channel)


def update(session):
    request = bots_pb2.UpdateBotSessionRequest(name=session.name, bot_session=session)
    return bots.UpdateBotSession(request, **options)


session = bots_pb2.BotSession(bot_id="foreign", status=bots_pb2.OK)
session.worker.devices.add(handle="host").properties.add(key="label:os", value="Plan9")
session = bots.CreateBotSession(
    bots_pb2.CreateBotSessionRequest(parent=parent, bot_session=session), **options
)
while not session.leases:
    session = update(session)
session.leases[0].state = bots_pb2.ACTIVE
session = update(session)
(lease,) = session.leases
lease.state = bots_pb2.COMPLETED
lease.result.type_url, lease.result.value = "test/result", b"did " + lease.payload.value
assert not update(session).leases
