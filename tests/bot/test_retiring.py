"""A bot that exits when idle, against a scripted farm that races it."""

import asyncio

import grpc

from slotwise.bot.host import describe_worker
from slotwise.bot.protocol.session import BotLoop
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.remoteworkers import bots_pb2, bots_pb2_grpc
from slotwise.v1 import admin_pb2_grpc, attempts_pb2_grpc
from tests.bot.test_protocol import ScriptedFarm


class LastMomentFarm(ScriptedFarm):
    """Has a lease on its way when the bot first turns work away. A farewell would lose it."""

    def __init__(self):
        super().__init__()
        self.statuses = []

    async def UpdateBotSession(self, request, context):
        status = request.bot_session.status
        if status == bots_pb2.BOT_TERMINATING:
            self.statuses.append(status)
            return bots_pb2.BotSession()
        if status != bots_pb2.OK and not (self.offers or self.completed):
            self.offer("late")
        if self.offers or self.completed:
            self.statuses.append(status)
        return await super().UpdateBotSession(request, context)


async def test_a_lease_that_arrives_as_the_bot_leaves_is_run_first():
    peer, server = LastMomentFarm(), grpc.aio.server()
    bots_pb2_grpc.add_BotsServicer_to_server(peer, server)
    attempts_pb2_grpc.add_AttemptsServicer_to_server(peer, server)
    admin_pb2_grpc.add_AdminServicer_to_server(peer, server)
    peer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with open_async_channel(peer.address) as api, asyncio.timeout(60):
            settings = BotSettings(peer.address, "token", "b", exit_when_idle=0.05)
            await BotLoop(settings, api, describe_worker("b", {}, {}), peer).run()
    finally:
        await server.stop(None)

    assert list(peer.completed) == ["late"] and len(peer.jobs) == 1
    assert bots_pb2.OK in peer.statuses
    assert peer.statuses[-2:] == [bots_pb2.MAINTENANCE, bots_pb2.BOT_TERMINATING]
