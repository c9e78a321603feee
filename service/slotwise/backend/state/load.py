"""The hosts' load indexes, which reach the scheduler only while a waiting task asks about them.

A bot sends them with each poll, and they are kept in memory. To the scheduler they are labels.
"""

import math
from collections.abc import Mapping

from slotwise.backend.model.records import Bot
from slotwise.backend.state.pool import PoolState
from slotwise.common.load import LOAD_INDEXES

_REFRESH_MS = 15_000


def hear_load(state: PoolState, bot: Bot, load: Mapping[str, float]) -> None:
    if load:
        known = (name for name in LOAD_INDEXES if name in load and math.isfinite(load[name]))
        bot.load = {name: load[name] for name in known}
        if not bot.load_labels and state.reservations.load_readers:
            # A host that has just joined need not wait for the next refresh.
            bot.load_labels = _labels(bot)
            state.bots.mark_changed(bot)


def refresh_load(state: PoolState) -> None:
    """Brings the load labels of all hosts up to date at once, so that one cycle takes them in."""
    table = state.reservations
    if not table.load_readers or state.awake_ms < state.bots.load_due_ms:
        return
    if all(table[reader].assignment for reader in table.load_readers):
        return
    state.bots.load_due_ms = state.awake_ms + _REFRESH_MS
    for bot in state.bots.values():
        if (labels := _labels(bot)) != bot.load_labels:
            bot.load_labels = labels
            state.bots.mark_changed(bot)


def _labels(bot: Bot) -> dict[str, tuple[str, ...]]:
    return {name: (f"{value:.2f}",) for name, value in bot.load.items()}
