"""Forgetting bots that are gone for good."""

from collections.abc import Sequence

from slotwise.backend.bots import drains
from slotwise.backend.reservations import assignments
from slotwise.backend.state.pool import PoolState
from slotwise.common.errors import quoted
from slotwise.server.errors import failed_precondition


def remove(state: PoolState, wanted: Sequence[str]) -> list[str]:
    """Forgets the offline bots with these names or patterns, and returns their names."""
    bots, named = drains.matching(state, wanted), set(wanted)
    for bot in bots:
        if bot.session and bot.name in named:
            raise failed_precondition(
                f"the bot {quoted(bot.name)} is not offline; stop it, or if its machine is gone, "
                "wait until its session times out"
            )
    offline = [bot for bot in bots if not bot.session]
    for bot in offline:
        for lease in list(bot.lost_leases.values()):
            assignments.release(state, lease)
        drains.undrain(state, bot)
        state.bots.deadlines.disarm(bot)
        state.answers.bots.pop(bot, None)
        state.regrouping.absent.discard(bot)
        state.bots.forget(bot)
    return [bot.name for bot in offline]
