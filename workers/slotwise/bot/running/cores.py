"""The cores that tasks with `affinity[core(N)]` are bound to."""

import os
from collections import Counter

from slotwise.bot.attempt import ClaimedAttempt


class CoreBook:
    """The book says how many commands are bound to each of the bot's cores."""

    def __init__(self) -> None:
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        self._bound = Counter(dict.fromkeys(sorted(own), 0))

    def lend(self, wanted: int) -> tuple[tuple[int, ...], list[str]]:
        """Returns the least used cores, and a notice if too few were free.

        That can happen because the scheduler counts only slots.
        """
        cores = tuple(sorted(self._bound, key=self._bound.__getitem__)[:wanted])
        own = sum(not self._bound[core] for core in cores)
        notice = f"it asked for {wanted:,} cores of its own, and its bot had {own:,} free"
        self._bound.update(cores)
        return cores, [notice] if own < wanted else []

    def take_back(self, cores: tuple[int, ...]) -> None:
        for core in cores:
            self._bound[core] -= 1


def cores_wanted(attempt: ClaimedAttempt) -> int:
    slices = attempt.task.slices
    request = slices[attempt.slice_index].request if attempt.slice_index < len(slices) else ""
    if "affinity" not in request.lower():
        return 0
    # The grammar is slow to load, and most bots never need it.
    from slotwise.request.parser import parse_request

    return parse_request(request).cores_per_slot * (attempt.reserved("slots") or 1)
