"""What the bot does for each kind of instruction."""

from collections.abc import Awaitable, Callable

import grpc

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.instructions import control
from slotwise.bot.relays.joining import RelayJoiner
from slotwise.bot.settings import BotSettings
from slotwise.v1.instructions_pb2 import Answer, Delivery

Handler = Callable[[ClaimedAttempt, Delivery], Awaitable[Answer]]
"""A handler obeys one instruction. The attempt's later ones wait until it returns."""


def handlers(api: grpc.aio.Channel, settings: BotSettings) -> dict[str, Handler]:
    """The handler for each field of `Instruction.kind`."""
    return {
        "join_relay": RelayJoiner(api, settings).join,
        "send_signal": control.send_signal,
        "set_clock": control.set_clock,
        "requeue": control.requeue,
        "measure": control.measure,
    }
