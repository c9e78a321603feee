"""Which of the indexed groups one cycle must try."""

import functools

import numpy as np

from slotwise.scheduler.actions.backfill import Bookings
from slotwise.scheduler.actions.eviction import Evictor
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.index import NO_ROWS, Rows
from slotwise.scheduler.queues.queue import ClusterQueue

_CLOSINGS_GAUGED = 4


class Waker:
    """Finds the groups that could start beside the bookings, or evict, and their queues."""

    def __init__(
        self, pool: Pool, backlog: Backlog, bookings: Bookings, evictor: Evictor | None, now_ms: int
    ) -> None:
        self._pool, self._backlog, self._index = pool, backlog, backlog.waiting.index
        self._bookings, self._evictor, self._now_ms = bookings, evictor, now_ms
        self._as_of = (-1, -1)
        self._starters = self._evicters = NO_ROWS

    def rows(self) -> Rows:
        """The rows that are worth a try, of all queues."""
        index, as_of = self._index, (self._pool.changes.total, self._bookings.in_force)
        if as_of != self._as_of:
            if as_of[0] != self._as_of[0]:
                self._starters = index.fitting()
                self._evicters = self._evictor.hopeful_rows() if self._evictor else NO_ROWS
            self._as_of = as_of
            if self._starters.size and (self._bookings.in_force or self._pool.table.with_windows):
                made = self._bookings.settle_between_tries()
                due = [(booking.at_ms - self._now_ms, booking.ledger) for booking in made]
                if self._pool.table.with_windows:
                    due += self._closings
                self._starters = index.beside(self._starters, due)
        return index.present(index.joined(self._starters, self._evicters))

    @functools.cached_property
    def _closings(self) -> list[tuple[int, Ledger]]:
        """The next windows in the form of bookings: when each is due, with its hosts full."""
        table, closings = self._pool.table, []
        for time_ms, columns in table.calendar.closings(self._now_ms, _CLOSINGS_GAUGED):
            full = functools.partial(Ledger.with_no_slots_on, table, columns)
            closings.append((time_ms - self._now_ms, table.until_change(tuple(columns), full)))
        return closings

    def first_of(self, queues: set[ClusterQueue]) -> ClusterQueue | None:
        """The queue that is furthest below its share, of those that are worth a turn."""
        shares, with_leaders = self._backlog.shares, self._backlog.waiting.with_leaders
        if len(queues) == 1:
            return next(iter(queues))
        if with_leaders and self._bookings.next_is_prompt:
            first = shares.first(queues)
            if first in with_leaders:
                return first
        worth_a_turn = queues & self._worth_a_turn()
        return shares.first(worth_a_turn) if worth_a_turn else None

    def _worth_a_turn(self) -> set[ClusterQueue]:
        """The queues whose turn could change something. No other joins them later in the cycle."""
        waiting, index = self._backlog.waiting, self._index
        queues = waiting.with_active.union(waiting.restless)
        if not index.groups:
            return queues
        rows = self.rows()
        if self._bookings.next_is_prompt:
            queues |= waiting.with_leaders
            rows = index.joined(rows, index.uncapped())
        if rows.size:
            numbers = np.bincount(index.queue[rows]).nonzero()[0].tolist()
            queues.update(map(self._backlog.numbered.__getitem__, numbers))
        return queues
