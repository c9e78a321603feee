"""One cycle's pass through one queue."""

import heapq
from collections.abc import Callable

from slotwise.scheduler.queues.queue import ClusterQueue, Gate, GateKey, Group, Place


class QueueCursor:
    """Yields a queue's groups in order, skipping those behind gates that are closed."""

    def __init__(self, queue: ClusterQueue, is_open: Callable[[Gate], bool], now_ms: int) -> None:
        self.queue = queue
        self.seeking = queue.config.strategy != "best_effort"
        """Whether the cycle is still looking for the queue's first job that does not fit."""
        self._is_open = is_open
        self._failed: list[tuple[Group, GateKey]] = []
        self._heap: list[tuple[Place, int, Gate]] = []
        queue.begin_cycle(now_ms)
        for at, gate in enumerate(queue.gates.values()):
            if self._matters(gate) and (first := queue.first_in(gate)):
                self._heap.append((first[0], at, gate))
        heapq.heapify(self._heap)

    def _matters(self, gate: Gate) -> bool:
        return (self.seeking and gate.key.may_lead) or self._is_open(gate)

    def next(self) -> Group | None:
        heap = self._heap
        while heap:
            place, at, gate = heap[0]
            first = self.queue.first_in(gate) if gate.groups and self._matters(gate) else None
            if first is None:
                heapq.heappop(heap)
            elif first[0] != place:
                heapq.heapreplace(heap, (first[0], at, gate))
            else:
                return first[2]
        return None

    def runner_up(self, group: Group) -> Place | None:
        """The place of the next other group, or one before it. Call `resume` afterwards."""
        assert group.gate is not None
        group.entry = None
        places = [place for place, _, _ in self._heap[1:3]]
        if len(group.gate.groups) > 1 and (second := self.queue.first_in(group.gate)):
            places.append(second[0])
        return min(places, default=None)

    def resume(self, group: Group) -> None:
        """Puts a group back in line after its oldest jobs have left it."""
        if group.size:
            self.queue.reorder(group)

    def fail(self, group: Group, key: GateKey, *, with_its_gate: bool) -> None:
        """Sets the group aside until the cycle ends."""
        assert group.gate is not None
        if with_its_gate and group.gate.key == key:
            heapq.heappop(self._heap)
        else:
            self.queue.unpark(group)
            self._failed.append((group, key))

    def pass_over(self, group: Group) -> None:
        """Leaves the group untried. In a strict queue nothing may go past it."""
        assert group.gate is not None
        if self.queue.config.strategy == "strict":
            self.stop()
        else:
            self.fail(group, group.gate.key, with_its_gate=False)

    def stop_seeking(self) -> None:
        """The first job that does not fit is found, so only open gates still matter."""
        self.seeking = False
        self._heap = [entry for entry in self._heap if self._is_open(entry[2])]
        heapq.heapify(self._heap)

    def stop(self) -> None:
        self._heap.clear()

    def finish(self) -> None:
        for group, key in self._failed:
            self.queue.park(group, key)
