"""Groups of one queue, kept in the queue's order."""

import heapq
import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING

from slotwise.scheduler.plugins.api import Rank
from slotwise.scheduler.queues.job_list import age

if TYPE_CHECKING:
    from slotwise.scheduler.queues.queue import ClusterQueue, Group

Place = tuple[list[Rank], tuple[int, int, str]]
"""A job's place in its queue: what the plugins say, and then its age."""
Entry = tuple[Place, int, "Group"]

_serial = itertools.count()


class Line:
    """A set of groups that knows which is first.

    Groups whose order among themselves never changes share a lane, which is a heap. A fixed order
    has one lane, and `fair` one for each user. Only the lanes are ranked again in each cycle.
    """

    def __init__(self, queue: "ClusterQueue") -> None:
        self._queue = queue
        self.groups: dict[Group, Entry | None] = {}
        """Each group's entry in its lane. Any other entry for it there is stale."""
        self._unplaced: dict[Group, None] = {}
        self._lanes: dict[Hashable, list[Entry]] = {}
        self._entries = 0
        self._heads: list[tuple[Place, int, Hashable]] | None = None

    def add(self, group: "Group") -> None:
        """Adds a group, or notes that its oldest job has changed."""
        self.groups[group] = self._unplaced[group] = None

    def discard(self, group: "Group") -> None:
        self.groups.pop(group, None)
        self._unplaced.pop(group, None)
        if self._entries > 2 * len(self.groups) + 16 or not self.groups:
            self._lanes, self._entries, self._heads = {}, 0, None
            self._unplaced = dict.fromkeys(self.groups)

    def begin_cycle(self) -> None:
        self._heads = None

    def first(self) -> "tuple[Place, Group] | None":
        if not self.groups:
            return None
        if self._unplaced:
            self._place()
        if not self._queue.order_varies:
            entry = self._top(None)
            return (entry[0], entry[2]) if entry else None
        place_of = self._queue.place_now
        if self._heads is None:
            tops = [(lane, self._top(lane)) for lane in list(self._lanes)]
            self._heads = [(place_of(top[2]), next(_serial), lane) for lane, top in tops if top]
            heapq.heapify(self._heads)
        while self._heads:
            was, _, lane = self._heads[0]
            if (entry := self._top(lane)) is None:
                heapq.heappop(self._heads)
            elif (place := place_of(entry[2])) == was:
                return place, entry[2]
            else:  # A start has moved its user back.
                heapq.heapreplace(self._heads, (place, next(_serial), lane))
        return None

    def _place(self) -> None:
        queue = self._queue
        for group in self._unplaced:
            lane: Hashable = None
            if queue.order_varies:
                lane = group.account.user if queue.orders_by_user else group
                place: Place = [(group.key.priority,)], age(group.head())
                if self._heads is not None:
                    heapq.heappush(self._heads, (queue.place_now(group), next(_serial), lane))
            else:
                place = queue.place_now(group)
            entry = self.groups[group] = place, next(_serial), group
            heapq.heappush(self._lanes.setdefault(lane, []), entry)
        self._entries += len(self._unplaced)
        self._unplaced.clear()
        if self._entries > 4 * len(self.groups) + 32:
            self._lanes, self._entries, self._heads = {}, 0, None
            self._unplaced = dict.fromkeys(self.groups)
            self._place()

    def _top(self, lane: Hashable) -> Entry | None:
        heap = self._lanes.get(lane)
        while heap:
            if heap[0] is self.groups.get(heap[0][2]):
                return heap[0]
            heapq.heappop(heap)
            self._entries -= 1
        self._lanes.pop(lane, None)
        return None
