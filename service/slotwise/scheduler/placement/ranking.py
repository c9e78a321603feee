"""Picking the best hosts without sorting them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.scheduler.pool.hosts import Columns

Key = NDArray[Any]
"""A number for every host. Higher is better."""


def tied_for_best(candidates: Columns, key: Key) -> Columns:
    values = key[candidates]
    tied: Columns = candidates[values == values.max()]
    return tied


def best_one(candidates: Columns, keys: Sequence[Key]) -> int:
    """A later key breaks the ties of those before it, and the lowest column breaks the last."""
    for key in keys[:-1]:
        candidates = tied_for_best(candidates, key)
    return int(candidates[keys[-1][candidates].argmax()])


def best(candidates: Columns, keys: Sequence[Key], count: int) -> list[int]:
    """What `count` calls of `best_one` would pick, in that order."""
    if count == 1:
        return [best_one(candidates, keys)]
    taken: list[int] = []
    for key in keys:
        wanted = count - len(taken)
        if candidates.size <= wanted:
            break
        values = key[candidates]
        cutoff = values.max()
        at_cutoff = values == cutoff
        if np.count_nonzero(at_cutoff) < wanted:
            cutoff = np.partition(values, -wanted)[-wanted]
            at_cutoff = values == cutoff
            taken += candidates[values > cutoff].tolist()
        candidates = candidates[at_cutoff]
    taken += candidates[: count - len(taken)].tolist()
    return sorted(taken, key=lambda at: ([-key.item(at) for key in keys], at))
