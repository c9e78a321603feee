"""Naming a lost or offline bot as the cause of a wait.

The scheduler knows only the hosts that are online, so its reasons cannot name these.
"""

from collections.abc import Iterable, Sequence

from slotwise.common.dimensions import BOT_KEY, parse_dimension
from slotwise.v1.pools_pb2 import Bot
from slotwise.v1.task_pb2 import Attempt, Task

NAMED_AT_MOST = 5


def offline_causes(bots: Iterable[Bot], dimensions: Sequence[str]) -> list[str]:
    """A phrase for each offline bot that has the dimensions which a task asks for."""
    needs = [
        {f"{key}={value}" for value in values} for key, values in map(parse_dimension, dimensions)
    ]
    return [
        f"the bot {bot.name}, which has the dimensions that it asks for, is offline"
        for bot in bots
        if bot.state == Bot.OFFLINE
        and all(need & {*bot.dimensions, f"{BOT_KEY}={bot.name}"} for need in needs)
    ][:NAMED_AT_MOST]


def lost_holder_causes(holders: Iterable[Task]) -> list[str]:
    """A phrase for each holder that no longer runs, and counts only because its bot was lost."""
    return [
        f"attempt {last.number} of task {task.id} lost {_its_bot(last)}, and counts until that "
        "bot rejoins or SLOTWISE_LICENCE_HOLD has passed"
        for task in holders
        for last in task.attempts[-1:]
        if last.state == Attempt.BOT_DIED
    ][:NAMED_AT_MOST]


def _its_bot(attempt: Attempt) -> str:
    if len(attempt.allocation.hosts) > 1:
        return f"one of its bots ({attempt.message})"
    return f"its bot {attempt.bot}"
