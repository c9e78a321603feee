"""Compares two runs of the same tasks, task by task."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from slotwise.recording.narrator import name_of
from slotwise.sim.summary import ALL
from slotwise.sim.tally import Figures, Tally, TaskTally, figures_of

_LEAST_SECONDS, _LEAST_SHARE = 0.01, 0.01
"""A mean wait must move by more than both of these to count as a gain or a loss."""
CLOSE_MS, CLOSE_SHARE = 1000, 0.1
"""Two waits of a task are close if they differ by no more than either of these."""

Outcome = Literal["loses", "gains", "mixed", "same"]


class Pair(NamedTuple):
    """One task's accounts in the two runs."""

    name: str
    before: TaskTally
    after: TaskTally

    @property
    def queue(self) -> str:
        """It names both only if the farms differ, and not if one run starts it before a move."""
        before, after = self.before, self.after
        if before.queue == after.queue or before.given_queue != after.given_queue:
            return before.queue
        return f"{before.queue} (now {after.queue})"

    @property
    def is_stranded(self) -> bool:
        """Whether only the second run fails to start it."""
        return self.before.counted and self.before.is_served and not self.after.is_served

    @property
    def is_close(self) -> bool:
        before, after = self.before, self.after
        if not (before.is_served and after.is_served):
            return before.is_served == after.is_served
        error_ms = abs(after.waited_ms - before.waited_ms)
        return error_ms <= max(CLOSE_MS, CLOSE_SHARE * before.waited_ms)


@dataclass(frozen=True, slots=True)
class Row:
    """The figures of a queue or a user in both runs.

    Waits are those of the tasks that start in both, if any do. Otherwise a run would look better
    for leaving out its longest waits.
    """

    name: str
    before: Figures
    after: Figures
    stranded: int
    """How many of its tasks only the second run fails to start."""

    @property
    def more_never_started(self) -> int:
        return self.after.never_started - self.before.never_started

    @property
    def longer_wait(self) -> float:
        """The rise in its mean wait, in seconds. It is 0 if that is too small to count."""
        before, after = self.before.mean_wait, self.after.mean_wait
        if before is None or after is None:
            return 0
        counts = abs(after - before) > max(_LEAST_SECONDS, _LEAST_SHARE * before)
        return after - before if counts else 0

    @property
    def outcome(self) -> Outcome:
        """No shorter wait makes up for a task that never starts."""
        if self.more_never_started < 0 < self.longer_wait:
            return "mixed"
        harm = self.more_never_started or self.longer_wait
        return "loses" if harm > 0 else "gains" if harm < 0 else "same"


class Comparison:
    def __init__(self, before: Tally, after: Tally) -> None:
        self.before, self.after = before, after
        self.pairs = [
            Pair(name_of(task.job), entry, after.tasks[task])
            for task, entry in before.tasks.items()
        ]
        self._capacities_ms = before.capacity_ms(), after.capacity_ms()

    @cached_property
    def whole(self) -> Row:
        return self._row(ALL, self.pairs)

    @cached_property
    def queues(self) -> list[Row]:
        return self._rows(lambda pair: pair.queue)

    @cached_property
    def users(self) -> list[Row]:
        return self._rows(lambda pair: pair.before.user or "(no user)")

    def _rows(self, key: Callable[[Pair], str]) -> list[Row]:
        """Those with tasks that never start come first, and then those that lose most."""
        groups = defaultdict(list)
        for pair in self.pairs:
            groups[key(pair)].append(pair)
        return sorted(
            (self._row(name, groups[name]) for name in sorted(groups)),
            key=lambda row: (-row.stranded, -row.after.never_started, -row.longer_wait),
        )

    def _row(self, name: str, pairs: Sequence[Pair]) -> Row:
        timed = [p for p in pairs if p.before.counted and p.before.is_served and p.after.is_served]
        before_ms, after_ms = self._capacities_ms
        return Row(
            name,
            figures_of([p.before for p in pairs], before_ms, [p.before for p in timed] or None),
            figures_of([p.after for p in pairs], after_ms, [p.after for p in timed] or None),
            sum(pair.is_stranded for pair in pairs),
        )
