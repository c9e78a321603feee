"""A bot's state as operators see it."""

from slotwise.backend.model.records import Bot
from slotwise.remoteworkers import bots_pb2
from slotwise.v1 import pools_pb2


def bot_state(bot: Bot) -> pools_pb2.Bot.State.ValueType:
    status = bot.description.status
    if bot.session is None:
        return pools_pb2.Bot.OFFLINE
    if status in (bots_pb2.UNHEALTHY, bots_pb2.INITIALIZING, bots_pb2.BOT_STATUS_UNSPECIFIED):
        return pools_pb2.Bot.UNHEALTHY
    if bot.draining or bot.in_window or status != bots_pb2.OK:
        return pools_pb2.Bot.DRAINING if bot.leases else pools_pb2.Bot.DRAINED
    return pools_pb2.Bot.BUSY if bot.leases else pools_pb2.Bot.IDLE
