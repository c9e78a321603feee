"""A cycle's time budgets, live or replayed."""

from collections.abc import Callable, Sequence

from slotwise.scheduler.model.decisions import Cut

Stopwatch = Callable[[], float]


class Budget:
    """The clock of a live cycle, or the record of where it cut a replayed one short."""

    def __init__(self, stopwatch: Stopwatch | None, recorded: Sequence[Cut] | None) -> None:
        self.stopwatch = stopwatch if recorded is None else None
        self._recorded = frozenset(recorded or ())
        self._deadline = 0.0
        self.cuts: list[Cut] = []

    def start(self, seconds: float) -> None:
        if self.stopwatch:
            self._deadline = self.stopwatch() + seconds

    def ends_at(self, cut: Cut) -> bool:
        """Whether the search must stop. Ask after a failed step, so that each search gets one."""
        return self.applies(cut, live=bool(self.stopwatch and self.stopwatch() >= self._deadline))

    def applies(self, cut: Cut, *, live: bool) -> bool:
        """Whether to make the cut: as `live` says, or in a replay as was recorded."""
        over = live if self.stopwatch else cut in self._recorded
        if over:
            self.cuts.append(cut)
        return over
