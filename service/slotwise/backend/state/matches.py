"""Finding out when a bot that meets a reservation's constraints was last online."""

import functools
from collections.abc import Mapping, Sequence

from slotwise.backend.model.records import Bot
from slotwise.backend.model.requirements import Constraints
from slotwise.scheduler.events import Shape

_MAX_REMEMBERED = 10_000


def _meets(bot: Bot, allowed: Sequence[tuple[str, frozenset[str]]]) -> bool:
    labels = bot.host.labels
    return not any(values.isdisjoint(labels.get(key, ())) for key, values in allowed)


@functools.lru_cache(maxsize=256)
def _as_sets(constraints: Constraints) -> list[tuple[str, frozenset[str]]]:
    return [(key, frozenset(values)) for key, values in constraints]


class BotMatcher:
    """A search of the bots that first tries the one that last met the same constraints."""

    def __init__(self, bots: Mapping[str, Bot]) -> None:
        self._bots = bots
        self._last: dict[Constraints, Bot] = {}

    def offline(self, shape: Shape) -> list[Bot]:
        """Returns the matching bots that have no session."""
        allowed = _as_sets(shape.constraints)
        return [
            bot
            for bot in self._bots.values()
            if not bot.session and shape.host in ("", bot.name) and _meets(bot, allowed)
        ]

    def last_online_ms(self, shape: Shape, awake_ms: int) -> int | None:
        """Returns `awake_ms` if a matching bot is online, and None if no listed one ever was."""
        allowed = _as_sets(shape.constraints)
        if shape.host:
            candidates = [self._bots[shape.host]] if shape.host in self._bots else []
        elif (bot := self._last.get(shape.constraints)) and bot.online and _meets(bot, allowed):
            return awake_ms
        else:
            candidates = list(self._bots.values())
        times_ms = []
        for bot in candidates:
            if bot.online_ms is None or not _meets(bot, allowed):
                continue
            if bot.online:
                if len(self._last) >= _MAX_REMEMBERED:
                    self._last.clear()
                self._last[shape.constraints] = bot
                return awake_ms
            times_ms.append(bot.online_ms)
        return max(times_ms, default=None)
