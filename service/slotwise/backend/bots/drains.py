"""Taking bots out of service."""

from slotwise.backend.model.records import Bot
from slotwise.backend.reservations import assignments
from slotwise.backend.state.pool import PoolState
from slotwise.common.errors import did_you_mean, quoted
from slotwise.server.errors import not_found
from slotwise.v1.scheduling_pb2 import Eviction


def _find(state: PoolState, name: str) -> Bot:
    if name not in state.bots:
        raise not_found("bot", f"there is no bot {quoted(name)}{did_you_mean(name, state.bots)}")
    return state.bots[name]


def drain(state: PoolState, name: str, within_ms: int | None) -> Bot:
    bot = undrain(state, name)
    bot.draining = True
    if within_ms is not None:
        bot.drain_deadline_ms = state.now_ms + within_ms
        state.bots.drain_deadlines.arm(bot, bot.drain_deadline_ms)
    return bot


def undrain(state: PoolState, name: str) -> Bot:
    bot = _find(state, name)
    bot.draining, bot.drain_deadline_ms = False, None
    state.bots.drain_deadlines.disarm(bot)
    return bot


def enforce(state: PoolState, bot: Bot) -> None:
    eviction = Eviction(cause=Eviction.DRAINED, message=f"bot {bot.name} was drained")
    for lease in list(bot.leases.values()):
        assignments.evict(state, lease.assignment, eviction)
