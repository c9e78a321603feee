"""What the core remembers that can't be read off its hosts and jobs."""

import math
from typing import Any

from slotwise.farmfile.model import Farm
from slotwise.scheduler.events import Shape

SHORTEST_RUN_MS = 10_000
"""Shorter runs count as this long, so that one instant failure does not swamp a mean."""
_WEIGHT_OF_LATEST = 0.25
_ANY_KIND = "any"


class Memory:
    """JSON values by key, which survive a restart. It tracks the changes to store."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._changes: dict[str, Any] = {}

    def put(self, key: str, value: Any) -> None:
        self.values[key] = self._changes[key] = value

    def forget(self, key: str) -> None:
        if self.values.pop(key, None) is not None:
            self._changes[key] = None

    def under(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}

    def take_changes(self) -> dict[str, Any]:
        changes, self._changes = self._changes, {}
        return changes


class History:
    """Each user's recent use and run times, kept while some queue's order reads them."""

    def __init__(self, memory: Memory, farm: Farm) -> None:
        self._memory = memory
        self._half_life_ms = farm.scheduler.fair_half_life * 1000
        orders = {queue.order for queue in farm.queues.values()}
        self.keeps_usage, self.keeps_run_times = "fair" in orders, "adaptive" in orders
        self.slots: dict[str, int] = {}
        """What each user has running."""

    def usage(self, user: str, now_ms: int) -> float:
        """The user's slots, averaged over a past that fades with the half-life."""
        average, at_ms = self._memory.values.get(f"usage/{user}", (0.0, now_ms))
        kept = 0.5 ** (max(0, now_ms - at_ms) / self._half_life_ms)
        return float(average * kept + self.slots.get(user, 0) * (1 - kept))

    def add_slots(self, user: str, slots: int, now_ms: int) -> None:
        key = f"usage/{user}"
        if key not in self._memory.values or self._memory.values[key][1] < now_ms:
            self._memory.put(key, [self.usage(user, now_ms), now_ms])
        self.slots[user] = self.slots.get(user, 0) + slots

    def typical_run_ms(self, shape: Shape) -> float | None:
        """A geometric mean, weighted to the latest, over the user's jobs of about this width and
        time limit, or failing that over all of them. None until one has finished."""
        logs = self._memory.values.get(f"runs/{shape.user}")
        return math.exp(logs.get(_kind(shape), logs[_ANY_KIND])) if logs else None

    def add_run_time(self, shape: Shape, ran_ms: int) -> None:
        key, latest = f"runs/{shape.user}", math.log(max(ran_ms, SHORTEST_RUN_MS))
        logs = dict(self._memory.values.get(key, ()))
        for kind in (_ANY_KIND, _kind(shape)):
            before = logs.get(kind, latest)
            logs[kind] = before + _WEIGHT_OF_LATEST * (latest - before)
        self._memory.put(key, logs)


def _kind(shape: Shape) -> str:
    """A job's width and time limit to within a factor of two, so that a user has few kinds."""
    return f"{max(1, shape.min_slots).bit_length()}/{shape.time_limit_ms.bit_length()}"
