"""The cores that tasks with `affinity[core(N)]` are bound to."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from slotwise.bot.attempt import ClaimedAttempt


class Binding(NamedTuple):
    cores: tuple[int, ...] = ()
    """Empty for a task that may run on any."""
    notices: tuple[str, ...] = ()


class CoreBook:
    """The book says how many commands are bound to each of the bot's cores."""

    def __init__(self) -> None:
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        self._bound = Counter(dict.fromkeys(sorted(own), 0))

    @contextmanager
    def binding(self, attempt: ClaimedAttempt) -> Iterator[Binding]:
        """Lends the least used cores. The scheduler counts only slots, so too few may be free."""
        wanted = _cores_wanted(attempt)
        cores = tuple(sorted(self._bound, key=self._bound.__getitem__)[:wanted]) if wanted else ()
        own = sum(not self._bound[core] for core in cores)
        notice = f"it asked for {wanted:,} cores of its own, and its bot had {own:,} free"
        self._bound.update(cores)
        try:
            yield Binding(cores, (notice,) if own < wanted else ())
        finally:
            self._bound.subtract(cores)


def _cores_wanted(attempt: ClaimedAttempt) -> int:
    slices = attempt.task.slices
    request = slices[attempt.slice_index].request if attempt.slice_index < len(slices) else ""
    if "affinity" not in request.lower():
        return 0
    # The grammar is slow to load, and most bots never need it.
    from slotwise.request.parser import parse_request

    return parse_request(request).cores_per_slot * (attempt.reserved("slots") or 1)
