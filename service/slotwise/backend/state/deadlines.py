"""A timetable of when each item next needs attention."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

_STEP_MS = 50


class Deadlines(Generic[Item]):
    """A timetable with at most one time for each item. Times are rounded up to share wake-ups."""

    def __init__(self) -> None:
        self._due_ms: dict[Item, int] = {}
        self._buckets: dict[int, dict[Item, None]] = {}
        self._heap: list[int] = []

    def arm(self, item: Item, due_ms: int) -> None:
        """Sets the item's time, unless it has an earlier one. Code woken early arms it again."""
        due_ms += -due_ms % _STEP_MS
        if item in self._due_ms:
            if self._due_ms[item] <= due_ms:
                return
            self.disarm(item)
        self._due_ms[item] = due_ms
        if due_ms not in self._buckets:
            self._buckets[due_ms] = {}
            heapq.heappush(self._heap, due_ms)
        self._buckets[due_ms][item] = None

    def disarm(self, item: Item) -> None:
        due_ms = self._due_ms.pop(item, None)
        if due_ms is None:
            return
        bucket = self._buckets[due_ms]
        del bucket[item]
        if not bucket:
            del self._buckets[due_ms]
            if len(self._heap) > 2 * len(self._buckets) + 64:
                self._heap = sorted(self._buckets)

    def next_ms(self) -> int | None:
        while self._heap and self._heap[0] not in self._buckets:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def take_due(self, now_ms: int, limit: int) -> Iterator[Item]:
        due: list[Item] = []
        while len(due) < limit and (due_ms := self.next_ms()) is not None and due_ms <= now_ms:
            for item in list(self._buckets[due_ms])[: limit - len(due)]:
                self.disarm(item)
                due.append(item)
        return iter(due)
