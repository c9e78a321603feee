"""Maintenance windows and bots that are set aside, as the Pools service reads and shows them."""

from collections.abc import Iterator

from slotwise.backend.model.records import Bot
from slotwise.backend.model.validation import check_name
from slotwise.backend.model.wire import milliseconds
from slotwise.backend.state.pool import PoolState
from slotwise.backend.state.suspects import Streak
from slotwise.common.times import to_duration
from slotwise.scheduler.events import NEVER, Window
from slotwise.server.checks import check_duration, check_start_time
from slotwise.server.errors import invalid
from slotwise.server.tokens import Caller
from slotwise.v1.pools_pb2 import MaintenanceWindow, PoolUsage

_MAX_LISTED = 100


def window_of(message: MaintenanceWindow, now_ms: int) -> Window:
    check_name("window.reason", message.reason)
    check_start_time(message.start_time, "window.start_time")
    check_duration(message.duration, "window.duration")
    start_ms = milliseconds(message.start_time) if message.HasField("start_time") else now_ms
    if not message.HasField("duration"):
        return Window(start_ms, NEVER, message.reason)
    if not milliseconds(message.duration):
        raise invalid("window.duration", "it must be above zero")
    return Window(start_ms, start_ms + milliseconds(message.duration), message.reason)


def windows_of(bot: Bot) -> Iterator[MaintenanceWindow]:
    for (start_ms, end_ms, reason), *_ in bot.maintenance:
        message = MaintenanceWindow(reason=reason)
        message.start_time.FromMilliseconds(start_ms)
        if end_ms < NEVER:
            message.duration.FromMilliseconds(end_ms - start_ms)
        yield message


def note_on(state: PoolState, bot: Bot) -> str:
    """Says whether a bot is set aside, without saying for whom."""
    if not (users := len(state.suspects.against(bot.name))):
        return ""
    whom = "everyone" if state.suspects.for_everyone(bot.name) else _count(users, "user")
    return f"set aside for {whom}; see `slotwise status`"


def set_aside(state: PoolState, caller: Caller) -> list[PoolUsage.SetAside]:
    """The online bots that are set aside. A confined caller learns of no other user's tasks."""
    lines = []
    for name in state.suspects.bots():
        if name not in state.bots or not state.bots[name].session:
            continue
        if streaks := state.suspects.for_everyone(name):
            evidence = (
                f"{_count(sum(one.proved for one in streaks), 'task')} of {len(streaks)} users "
                "failed there and then succeeded elsewhere, and none has succeeded there since"
            )
            lines.append(_line(state, min(streaks, key=lambda s: s.until_ms or 0), "", evidence))
        lines += [
            _line(state, streak, streak.user, _evidence(streak, with_ids=not caller.namespaces))
            for streak in state.suspects.against(name)
            if not caller.namespaces or streak.user == caller.name
        ]
    return lines[:_MAX_LISTED]


def _line(state: PoolState, streak: Streak, user: str, evidence: str) -> PoolUsage.SetAside:
    left = to_duration(max(0, (streak.until_ms or 0) - state.now_ms) / 1000)
    return PoolUsage.SetAside(bot=streak.bot, user=user, evidence=evidence, time_left=left)


def _evidence(streak: Streak, *, with_ids: bool) -> str:
    text = f"{streak.failures:,} attempts in a row failed there"
    if not streak.proved:
        return f"{text}, while {streak.successes_elsewhere:,} succeeded elsewhere"
    ids = f" ({', '.join(streak.proofs)})" if with_ids else ""
    return f"{text}, and {streak.proved:,} of those tasks then succeeded elsewhere{ids}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
