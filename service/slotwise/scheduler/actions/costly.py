"""Spreading the searches for costly requests over several cycles, so that none is long."""

from dataclasses import dataclass, field

from slotwise.scheduler.actions.budget import Budget
from slotwise.scheduler.model.decisions import Cut
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.queue import Group

_COSTLY_SECONDS = 0.05
"""A cycle's time for costly groups. The try that uses it up is finished."""
_OVERRUN_SECONDS = 0.25
"""After a cycle that took this long over them, they rest for as long again."""


@dataclass(slots=True)
class CostlyRound:
    """What `CostlyPacer` keeps from one cycle to the next."""

    tried: dict[Group, int] = field(default_factory=dict)
    """The costly groups that have had their try, and the pool's count of changes then."""
    rest_until_ms: int = 0
    wake_ms: int | None = None
    """The end of a rest that some group waits for."""


class CostlyPacer:
    """Limits one cycle's time on costly groups. Those left over are tried in later cycles.

    A round lasts until each has had a try. Unless time runs out, that is one cycle.
    """

    def __init__(self, pool: Pool, budget: Budget, round_: CostlyRound, now_ms: int) -> None:
        self._pool, self._budget, self._round, self._now_ms = pool, budget, round_, now_ms
        self._earlier = round_.tried
        self._tried: dict[Group, int] = {}
        self._spent_seconds = 0.0
        self._costly_since: float | None = None
        self._round_goes_on = self._news_was_missed = False

    def affords(self, group: Group) -> bool:
        """Whether there is time for the group. If so, the time until the next call is its own."""
        stopwatch = self._budget.stopwatch
        if stopwatch is None:
            return True
        self._stop_timing()
        if not group.is_costly:
            return True
        if self._spent_seconds >= _COSTLY_SECONDS or self._now_ms < self._round.rest_until_ms:
            return False
        self._costly_since = stopwatch()
        return True

    def _stop_timing(self) -> None:
        if self._budget.stopwatch and self._costly_since is not None:
            self._spent_seconds += self._budget.stopwatch() - self._costly_since
            self._costly_since = None

    def passes_over(self, group: Group) -> bool:
        """Whether the group must wait for a later cycle."""
        waits = group in self._earlier or not self.affords(group)
        if not group.is_costly:
            return False
        if not self._budget.applies(Cut(group.head().id, "turn", "", 0), live=waits):
            self._tried[group] = self._pool.changes.total
            return False
        if group not in self._earlier:
            self._round_goes_on = True
        elif self._earlier[group] != self._pool.changes.total:
            self._news_was_missed = True
        return True

    def finish(self) -> bool:
        """Whether another cycle should follow soon."""
        if self._round_goes_on:
            self._earlier.update(self._tried)
        else:
            self._earlier.clear()
        self._stop_timing()
        if self._spent_seconds > _OVERRUN_SECONDS:
            self._round.rest_until_ms = self._now_ms + round(2 * self._spent_seconds * 1000)
        more = self._round_goes_on or self._news_was_missed
        resting = self._now_ms < self._round.rest_until_ms
        self._round.wake_ms = self._round.rest_until_ms if more and resting else None
        return more and not resting
