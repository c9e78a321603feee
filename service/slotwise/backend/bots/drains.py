"""Taking bots out of service, now or in a maintenance window."""

import fnmatch
from collections.abc import Iterable, Sequence

from slotwise.backend.model.records import Bot, Maintenance
from slotwise.backend.reservations import assignments
from slotwise.backend.state.pool import PoolState
from slotwise.common.errors import did_you_mean, quoted
from slotwise.scheduler.events import NEVER, Window
from slotwise.server.errors import failed_precondition, invalid, not_found
from slotwise.v1.scheduling_pb2 import Eviction

MAX_WINDOWS = 16
MAX_PATTERNS = 100


def find(state: PoolState, name: str) -> Bot:
    if name not in state.bots:
        raise not_found("bot", f"there is no bot {quoted(name)}{did_you_mean(name, state.bots)}")
    return state.bots[name]


def matching(state: PoolState, wanted: Sequence[str]) -> list[Bot]:
    """The bots with these names or patterns, in order. A bot's own name is never a pattern."""
    patterns = {text for text in wanted if text not in state.bots and set("*?[") & set(text)}
    if len(patterns) > MAX_PATTERNS:
        raise invalid("bots", f"at most {MAX_PATTERNS} may be patterns")
    names = {find(state, text).name for text in wanted if text not in patterns}
    for pattern in sorted(patterns):
        if not (matches := fnmatch.filter(state.bots, pattern)):
            raise not_found("bots", f"no bot matches {quoted(pattern)}")
        names.update(matches)
    return [state.bots[name] for name in sorted(names)]


def drain(state: PoolState, bot: Bot, within_ms: int | None) -> Bot:
    bot.draining = True
    bot.drain_deadline_ms = None if within_ms is None else state.now_ms + within_ms
    arm(state, bot)
    return bot


def undrain(state: PoolState, bot: Bot) -> Bot:
    bot.draining, bot.drain_deadline_ms, bot.maintenance = False, None, ()
    state.bots.drain_deadlines.disarm(bot)
    state.suspects.clear(bot.name)
    return bot


def add_window(
    state: PoolState, bots: Sequence[Bot], window: Window, within_ms: int | None
) -> None:
    """Gives each bot the window, in place of any that starts at the same time."""
    if window.end_ms <= state.now_ms:
        raise invalid("window", "it has already ended")
    deadline_ms = None if within_ms is None else max(window.start_ms, state.now_ms) + within_ms
    if deadline_ms is not None and deadline_ms >= window.end_ms:
        raise invalid("deadline", "it counts from the window's start, and must come before its end")
    new = Maintenance(window, deadline_ms, window.start_ms <= state.now_ms)
    kept = {
        bot: [one for one in bot.maintenance if one.window.start_ms != window.start_ms]
        for bot in bots
    }
    for bot, others in kept.items():
        if len(others) >= MAX_WINDOWS:
            raise failed_precondition(
                f"the bot {quoted(bot.name)} already has {MAX_WINDOWS} windows, which is the limit"
            )
    for bot, others in kept.items():
        bot.maintenance = tuple(sorted([*others, new], key=lambda one: one.window))
        arm(state, bot)


def count_overrunning(bots: Iterable[Bot], window: Window) -> int:
    """How many of the tasks on these bots are not sure to end before the window."""
    running = {lease.assignment for bot in bots for lease in bot.running}
    return sum(
        one.started_ms + (one.job.shape.time_limit_ms or NEVER) > window.start_ms for one in running
    )


def arm(state: PoolState, bot: Bot) -> None:
    """Sets the time at which the bot's drain and windows are next looked at."""
    times_ms = [bot.drain_deadline_ms]
    for window, deadline_ms, has_begun in bot.maintenance:
        times_ms += [deadline_ms, window.end_ms if has_begun else window.start_ms]
    due_ms = min((time_ms for time_ms in times_ms if time_ms is not None), default=NEVER)
    if due_ms < NEVER:
        state.bots.drain_deadlines.arm(bot, due_ms)


def review(state: PoolState, bot: Bot) -> None:
    """Begins and ends the windows that are due, and evicts what runs past a deadline."""
    now_ms = state.now_ms

    def if_ahead(time_ms: int | None) -> int | None:
        return time_ms if time_ms is not None and time_ms > now_ms else None

    live = [one for one in bot.maintenance if one.window.end_ms > now_ms]
    deadlines_ms = [bot.drain_deadline_ms, *(one.deadline_ms for one in live)]
    if any(time_ms is not None and time_ms <= now_ms for time_ms in deadlines_ms):
        eviction = Eviction(cause=Eviction.DRAINED, message=f"bot {bot.name} was drained")
        for lease in list(bot.leases.values()):
            assignments.evict(state, lease.assignment, eviction)
    bot.drain_deadline_ms = if_ahead(bot.drain_deadline_ms)
    bot.maintenance = tuple(
        Maintenance(window, if_ahead(deadline_ms), window.start_ms <= now_ms)
        for window, deadline_ms, _ in live
    )
    arm(state, bot)
