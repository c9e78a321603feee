"""One cycle's pass through one queue."""

from collections.abc import Callable

from slotwise.scheduler.queues.index import Rows
from slotwise.scheduler.queues.line import Place
from slotwise.scheduler.queues.queue import ClusterQueue, Group
from slotwise.scheduler.queues.waiting import Waiting


class QueueCursor:
    """Yields a queue's groups in order, skipping those whose try could change nothing."""

    def __init__(
        self,
        queue: ClusterQueue,
        waiting: Waiting,
        woken: Callable[[], Rows],
        now_ms: int,
    ) -> None:
        """`woken` gives the rows of the index that could start or evict now."""
        self.queue = queue
        self.seeking = queue.config.strategy != "best_effort"
        """Whether the cycle is still looking for the queue's first job that does not fit."""
        self.stopped = False
        self.passed: list[Group] = []
        """The groups that were set aside with no try."""
        self._waiting, self._woken = waiting, woken
        self._reached: Place | None = None
        self._places: dict[Group, Place] = {}
        queue.begin_cycle(now_ms)

    def next(self) -> Group | None:
        while not self.stopped and (first := self._first()):
            place, group = first
            is_restless = group in self._waiting.restless.get(self.queue, ())
            if not (is_restless and self._reached and place < self._reached):
                self._reached = place
                return group
            self.pass_over(group)  # A start has woken it after its turn.
        return None

    def runner_up(self, group: Group) -> Place | None:
        """The place of the next other group. Call `Waiting.touch` on the group afterwards."""
        queue = self.queue
        lines = [line for line in (queue.active, queue.leaders) if group in line.groups]
        for line in lines:
            line.discard(group)
        first = self._first(but=group)
        for line in lines:
            line.add(group)
        return first[0] if first else None

    def _first(self, but: Group | None = None) -> tuple[Place, Group] | None:
        queue, index = self.queue, self._waiting.index
        first = queue.active.first()
        if not index.groups:
            return first
        if self.seeking:
            first = _earlier(first, queue.leaders.first())
            rows = index.uncapped()
            if queue.evicts and index.any_capped:
                rows = index.joined(rows, self._woken())
        else:
            rows = self._woken()
        if rows.size:
            rows = rows[index.queue[rows] == queue.number]
            for row in but.rows if but else ():
                rows = rows[rows != row]
        return _earlier(first, self._first_of(rows)) if rows.size else first

    def _first_of(self, rows: Rows) -> tuple[Place, Group]:
        queue, index, places = self.queue, self._waiting.index, self._places
        while queue.moved:
            index.reorder(queue.moved.popitem()[0])
        if queue.is_fifo:
            groups = index.oldest(rows)
        else:
            groups = (index.oldest_of_each_user if queue.orders_by_user else index.groups_of)(rows)
        for group in groups:
            if group not in places:
                places[group] = queue.place_now(group)
        while True:
            first = min(groups, key=places.__getitem__)
            was, places[first] = places[first], queue.place_now(first)
            if places[first] == was:  # Otherwise a start has moved it back.
                return was, first

    def resume(self, group: Group) -> None:
        """Puts a group back in line after its oldest jobs have left it."""
        self._places.pop(group, None)
        if group.size:
            self._waiting.touch(group)

    def pass_over(self, group: Group) -> None:
        """Leaves the group untried. In a strict queue nothing may go past it."""
        if self.queue.config.strategy == "strict":
            self.stopped = True
        else:
            self._waiting.set_aside(group)
            self.passed.append(group)


def _earlier(
    one: tuple[Place, Group] | None, other: tuple[Place, Group] | None
) -> tuple[Place, Group] | None:
    return other if one is None or (other and other[0] < one[0]) else one
