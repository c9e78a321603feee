"""The evidence against bots that fail tasks which succeed elsewhere.

It is kept for each user apart. Anyone can write a task that fails on a bot of their choice, so one
user's failures set a bot aside for that user alone. Nothing here is stored: a new leader learns it
again from a few failures.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from slotwise.backend.state.deadlines import Deadlines
from slotwise.scheduler.events import Job

PROOFS_NEEDED = 3
"""So many tasks that failed on a bot and then succeeded elsewhere set it aside for their user."""
FAILURES_NEEDED = 10
"""So many failures in a row do too, if nearly all of that user's other tasks succeed."""
USERS_NEEDED = 2
"""Proofs from so many users set a bot aside for everyone, if no task has succeeded there since."""
_SUCCESSES_NEEDED = 3
_SUCCESSES_PER_FAILURE = 9
_MOST_DOUBLINGS = 4
_MAX_COMPARED = 32
"""A user who fails on more bots than this at once is not helped by keeping off them."""
_TASKS_KEPT = 256
_FORGET_MS = 86_400_000


@dataclass(slots=True, eq=False)
class Streak:
    """One user's failures on one bot, since their last success there."""

    bot: str
    user: str
    counts_before: tuple[int, int]
    """The user's successes and failures on all bots, as it began."""
    failures: int = 0
    tasks: set[str] = field(default_factory=set)
    proofs: list[str] = field(default_factory=list)
    """The first of the tasks that then succeeded elsewhere."""
    proved: int = 0
    others_succeed: bool = False
    """Another user's task has succeeded on the bot since it began."""
    successes_elsewhere: int = 0
    """The user's successes on other bots, if they are what first set it aside."""
    spells: int = 0
    until_ms: int | None = None
    """When the bot is tried again. None while it is not set aside."""


@dataclass(slots=True)
class _User:
    streaks: dict[str, Streak] = field(default_factory=dict)
    long: dict[Streak, None] = field(default_factory=dict)
    """The streaks that have enough failures, and have never set their bot aside."""
    successes: int = 0
    failures: int = 0


class Suspects:
    """The streaks of failures, and the bots that they set aside."""

    def __init__(self, first_spell_ms: int, on_change: Callable[[str], None]) -> None:
        """`on_change` gets the name of each bot that is set aside or brought back."""
        self.deadlines: Deadlines[Streak] = Deadlines()
        self._first_spell_ms, self._on_change = first_spell_ms, on_change
        self._users: defaultdict[str, _User] = defaultdict(_User)
        self._by_bot: defaultdict[str, dict[str, Streak]] = defaultdict(dict)

    def note_failure(self, bot: str, job: Job, now_ms: int) -> None:
        name = job.shape.user
        user = self._users[name]
        if (streak := user.streaks.get(bot)) is None:
            streak = Streak(bot, name, (user.successes, user.failures))
            user.streaks[bot] = self._by_bot[bot][name] = streak
            self.deadlines.arm(streak, now_ms + _FORGET_MS)
        user.failures += 1
        streak.failures += 1
        if len(streak.tasks) < _TASKS_KEPT:
            streak.tasks.add(job.task or job.id)
        if streak.spells:
            self._set_aside(streak, now_ms)
        elif streak.failures >= FAILURES_NEEDED:
            user.long[streak] = None
            self._compare(streak, now_ms)

    def note_success(self, bot: str, job: Job, now_ms: int) -> None:
        for streak in list(self._by_bot[bot].values()) if bot in self._by_bot else ():
            if streak.user == job.shape.user:
                self._drop(streak)
            elif not streak.others_succeed:
                streak.others_succeed = True
                self._on_change(bot)
        if (user := self._users.get(job.shape.user)) is None:
            return
        user.successes += 1
        task = job.task or job.id
        for streak in filter(None, map(user.streaks.get, job.shape.avoid)):
            if task in streak.tasks:
                self._prove(streak, task, now_ms)
        for streak in list(user.long) if len(user.long) <= _MAX_COMPARED else ():
            self._compare(streak, now_ms)

    def _prove(self, streak: Streak, task: str, now_ms: int) -> None:
        streak.tasks.remove(task)
        streak.proved += 1
        streak.proofs = [*streak.proofs, task][:PROOFS_NEEDED]
        if streak.proved == PROOFS_NEEDED:
            self._set_aside(streak, now_ms)
            self._on_change(streak.bot)

    def _compare(self, streak: Streak, now_ms: int) -> None:
        user = self._users[streak.user]
        successes = user.successes - streak.counts_before[0]
        failures = user.failures - streak.counts_before[1] - streak.failures
        if len(user.streaks) <= _MAX_COMPARED:
            # Two bad bots must not excuse each other.
            others = (one for one in user.streaks.values() if one is not streak)
            failures -= sum(one.failures for one in others if one.failures >= FAILURES_NEEDED)
            failures = max(0, failures)
        if successes >= max(_SUCCESSES_NEEDED, failures * _SUCCESSES_PER_FAILURE):
            streak.successes_elsewhere = successes
            self._set_aside(streak, now_ms)

    def _set_aside(self, streak: Streak, now_ms: int) -> None:
        if streak.until_ms is None:
            streak.until_ms = now_ms + (self._first_spell_ms << min(streak.spells, _MOST_DOUBLINGS))
            streak.spells += 1
            self._users[streak.user].long.pop(streak, None)
            self.deadlines.disarm(streak)
            self.deadlines.arm(streak, streak.until_ms)
            self._on_change(streak.bot)

    def review(self, streak: Streak, now_ms: int) -> None:
        """Puts a bot on trial, where one failure sets it aside again, or forgets an old streak."""
        if streak.until_ms is None:
            self._drop(streak)
        else:
            streak.until_ms = None
            self.deadlines.arm(streak, now_ms + _FORGET_MS)
            self._on_change(streak.bot)

    def clear(self, bot: str) -> None:
        for streak in list(self._by_bot.get(bot, {}).values()):
            self._drop(streak)

    def _drop(self, streak: Streak) -> None:
        user = self._users[streak.user]
        user.long.pop(streak, None)
        del user.streaks[streak.bot], self._by_bot[streak.bot][streak.user]
        if not user.streaks:
            del self._users[streak.user]
        if not self._by_bot[streak.bot]:
            del self._by_bot[streak.bot]
        self.deadlines.disarm(streak)
        if streak.until_ms is not None:
            self._on_change(streak.bot)

    def against(self, bot: str) -> list[Streak]:
        """The streaks for whose users the bot is set aside, in order of user."""
        streaks = sorted(self._by_bot.get(bot, {}).items())
        return [streak for _, streak in streaks if streak.until_ms is not None]

    def for_everyone(self, bot: str) -> list[Streak]:
        """The streaks that set the bot aside for everyone, if there are enough."""
        proved = [one for one in self.against(bot) if one.proved >= PROOFS_NEEDED]
        proved = [one for one in proved if not one.others_succeed]
        return proved if len(proved) >= USERS_NEEDED else []

    def bots(self) -> Iterator[str]:
        return iter(sorted(self._by_bot))
