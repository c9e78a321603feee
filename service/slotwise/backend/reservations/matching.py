"""Whether any bot that meets a reservation's constraints is online, or lately was."""

import functools
from collections.abc import Sequence

from slotwise.backend.model.records import Bot
from slotwise.backend.model.requirements import Constraints
from slotwise.backend.state.pool import State, ms
from slotwise.scheduler.events import Shape

_MAX_REMEMBERED = 10_000


def _meets(bot: Bot, allowed: Sequence[tuple[str, frozenset[str]]]) -> bool:
    labels = bot.host.labels
    return not any(values.isdisjoint(labels.get(key, ())) for key, values in allowed)


@functools.lru_cache(maxsize=256)
def _as_sets(constraints: Constraints) -> list[tuple[str, frozenset[str]]]:
    return [(key, frozenset(values)) for key, values in constraints]


def last_online_ms(state: State, shape: Shape) -> int | None:
    """On the awake clock, and now if one is online. None if no listed bot ever was."""
    allowed = _as_sets(shape.constraints)
    if shape.host:
        candidates = [state.bots[shape.host]] if shape.host in state.bots else []
    elif (bot := state.last_match.get(shape.constraints)) and bot.online and _meets(bot, allowed):
        return state.awake_ms
    else:
        candidates = list(state.bots.values())
    times_ms = []
    for bot in candidates:
        if bot.online_ms is None or not _meets(bot, allowed):
            continue
        if bot.online:
            if len(state.last_match) >= _MAX_REMEMBERED:
                state.last_match.clear()
            state.last_match[shape.constraints] = bot
            return state.awake_ms
        times_ms.append(bot.online_ms)
    return max(times_ms, default=None)


def was_lately_online(state: State, shape: Shape) -> bool:
    online_ms = last_online_ms(state, shape)
    return online_ms is not None and state.awake_ms - online_ms <= ms(state.settings.online_window)
