"""Spreading the searches for costly requests over several sessions, so that none is long."""

from slotwise.scheduler.events import Cut
from slotwise.scheduler.pool.state import Pool
from slotwise.scheduler.queues.budget import Budget
from slotwise.scheduler.queues.group import Group

_COSTLY_SECONDS = 0.05
"""A session's time for costly groups. The try that uses it up is finished."""


class Turns:
    """One session's part in a round, which lasts until each costly group has had a try.

    Unless time runs out, a round is one session and changes nothing.
    """

    def __init__(self, pool: Pool, budget: Budget, had_a_turn: dict[Group, int]) -> None:
        self._pool, self._budget, self._earlier = pool, budget, had_a_turn
        self._tried: dict[Group, int] = {}
        self._spent_seconds = 0.0
        self._costly_since: float | None = None
        self._round_goes_on = self._news_was_missed = False

    def affords(self, group: Group) -> bool:
        """Whether there is time for the group. If so, the time until the next call is its own."""
        stopwatch = self._budget.stopwatch
        if stopwatch is None or not (group.is_costly or self._costly_since is not None):
            return True
        now = stopwatch()
        if self._costly_since is not None:
            self._spent_seconds += now - self._costly_since
        in_time = self._spent_seconds < _COSTLY_SECONDS
        self._costly_since = now if group.is_costly and in_time else None
        return in_time or not group.is_costly

    def passes_over(self, group: Group) -> bool:
        """Whether the group must wait for a later session."""
        waits = group in self._earlier or not self.affords(group)
        if not group.is_costly:
            return False
        if not self._budget.applies(Cut(group.head().id, "turn", "", 0), live=waits):
            self._tried[group] = self._pool.changes
            return False
        if group not in self._earlier:
            self._round_goes_on = True
        elif self._earlier[group] != self._pool.changes:
            self._news_was_missed = True
        return True

    def finish(self) -> bool:
        """Whether another session should follow soon."""
        if self._round_goes_on:
            self._earlier.update(self._tried)
        else:
            self._earlier.clear()
        return self._round_goes_on or self._news_was_missed
