"""The index of waiting groups by what they need."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from slotwise.scheduler.placement import ranking
from slotwise.scheduler.placement.demand import Demand, Level
from slotwise.scheduler.placement.gauges import Gauge, Supply
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.pool import Pool

if TYPE_CHECKING:
    from slotwise.scheduler.queues.queue import Group

Rows = NDArray[np.intp]
Array = TypeVar("Array", bound=NDArray[Any])
NO_ROWS: Rows = np.zeros(0, np.intp)


class Levels:
    """For each row, some gauges and the least that each must read. All rows are tested at once."""

    def __init__(self) -> None:
        self._numbers: dict[Gauge, int] = {}
        self._gauges: dict[int, Gauge] = {}
        self._uses: dict[int, int] = {}
        self._spare: list[int] = []
        self._of_row: dict[int, list[int]] = {}
        self._columns: list[tuple[Rows, NDArray[np.float64]]] = []
        """Each row's first gauge and its level, each row's second, and so on. Number 0 is none."""
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._of_row)

    def grow(self, size: int) -> None:
        self._size = size
        self._columns = [(_grown(a, size), _grown(b, size)) for a, b in self._columns]

    def put(self, row: int, levels: Sequence[Level]) -> None:
        while len(self._columns) < len(levels):
            self._columns.append((np.zeros(self._size, np.intp), np.zeros(self._size)))
        for (gauge, amount), (numbers, amounts) in zip(levels, self._columns, strict=False):
            number = self._numbers.get(gauge)
            if number is None:
                number = self._spare.pop() if self._spare else len(self._gauges) + 1
                self._numbers[gauge], self._gauges[number], self._uses[number] = number, gauge, 0
            self._uses[number] += 1
            self._of_row.setdefault(row, []).append(number)
            numbers[row], amounts[row] = number, amount

    def clear(self, row: int) -> None:
        for at, number in enumerate(self._of_row.pop(row, ())):
            self._columns[at][0][row] = 0
            self._uses[number] -= 1
            if not self._uses[number]:
                del self._uses[number], self._numbers[self._gauges.pop(number)]
                self._spare.append(number)

    def met(self, rows: Rows, supply: Supply) -> Rows:
        """The rows whose levels are all met. A gauge is read only for rows that got that far."""
        for numbers, amounts in self._columns if self._of_row else ():
            if not rows.size:
                break
            wanted, gauges = numbers[rows], self._gauges
            if len(gauges) == 1:
                (gauge,) = gauges.values()
                rows = rows[(amounts[rows] <= gauge.read(supply)) | (wanted == 0)]
                continue
            counts = np.bincount(wanted)
            present = counts.nonzero()[0]
            readings = np.empty(counts.size)
            readings[present] = [
                gauges[number].read(supply) if number else math.inf for number in present.tolist()
            ]
            rows = rows[readings[wanted] >= amounts[rows]]
        return rows


class WaitIndex:
    """The groups that wait for room or under a cap, with a row for each option of their request."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._caps, self._room, self._scarcity, self._own_quota = self._levels = [
            Levels() for _ in range(4)
        ]
        self.groups: dict[int, Group] = {}
        self._spare: list[int] = []
        self._users: dict[str, int] = {}
        self.queue, self._user = NO_ROWS, NO_ROWS
        self._order: list[NDArray[np.int64]] = [np.zeros(0, np.int64) for _ in range(3)]
        """Minus the priority, the time and the sequence of each group's oldest job."""
        self._limit_ms: NDArray[np.float64] = np.zeros(0)
        self._present, self._capped, self._hopeful = (np.zeros(0, bool) for _ in range(3))
        """A row is absent while a cycle has set its group aside. It stops being hopeful once it
        is known not to fit, until the next release."""
        self._releases = -1
        self._count_capped = 0
        self._fitting: tuple[int, Rows] = (-1, NO_ROWS)
        """The pool's count of changes, and the rows that fitted then."""
        self._uncapped: tuple[int, int, Rows] = (-1, -1, NO_ROWS)
        """The pool's counts of releases and of changes, and the rows that were uncapped then."""

    def add(
        self, group: "Group", demands: Sequence[Demand], own_quota: Sequence[Level], limit_ms: float
    ) -> None:
        """Gives the group its rows, which stay absent until `show`."""
        self.remove(group)
        user = self._users.setdefault(group.account.user, len(self._users))
        for demand in demands:
            row = self._spare.pop() if self._spare else len(self.groups)
            if row == self.queue.size:
                self._grow(max(16, 2 * row))
            self.groups[row] = group
            group.rows.append(row)
            for levels, wanted in zip(self._levels, (*demand, own_quota), strict=True):
                if wanted:
                    levels.put(row, wanted)
            self.queue[row], self._user[row] = group.queue.number, user
            self._limit_ms[row] = limit_ms
        self.reorder(group)

    def _grow(self, size: int) -> None:
        for levels in self._levels:
            levels.grow(size)
        self._order = [_grown(column, size) for column in self._order]
        self.queue, self._user = _grown(self.queue, size), _grown(self._user, size)
        self._limit_ms = _grown(self._limit_ms, size)
        self._present, self._capped, self._hopeful = (
            _grown(flags, size) for flags in (self._present, self._capped, self._hopeful)
        )

    def remove(self, group: "Group") -> None:
        self.hide(group)
        group.queue.moved.pop(group, None)
        while group.rows:
            row = group.rows.pop()
            for levels in self._levels:
                levels.clear(row)
            del self.groups[row]
            self._spare.append(row)

    def show(self, group: "Group", *, capped: bool, hopeful: bool) -> None:
        for row in group.rows:
            self._present[row], self._capped[row], self._hopeful[row] = True, capped, hopeful
            self._count_capped += capped
        if hopeful:
            self._fitting = -1, NO_ROWS

    def hide(self, group: "Group") -> None:
        for row in group.rows:
            self._count_capped -= self._capped.item(row)
            self._present[row] = self._capped[row] = self._hopeful[row] = False

    def reorder(self, group: "Group") -> None:
        job = group.head()
        priority, time_ms, sequence = self._order
        for row in group.rows:
            priority[row], time_ms[row] = -job.priority, -job.queued_at_ms
            sequence[row] = -job.sequence

    def any_hopeful(self) -> bool:
        """Whether some row may fit now, for all that is known without reading a gauge."""
        if not self.groups:
            return False
        return self._releases != self._pool.changes.releases or bool(self._hopeful.any())

    def fitting(self) -> Rows:
        """The rows whose demand is met now."""
        pool = self._pool
        if not self.groups:
            return NO_ROWS
        if self._releases != pool.changes.releases:
            self._releases = pool.changes.releases
            self._hopeful[:] = self._present
            if self._count_capped:
                self._hopeful &= ~self._capped
                self._hopeful[self.uncapped()] = True
        if self._fitting[0] != pool.changes.total:
            rows, supply = self._hopeful.nonzero()[0], Supply(pool, [pool.ledger])
            if rows.size:
                rows = self._met(rows, supply)
                self._hopeful[:] = False
                self._hopeful[rows] = True
            self._fitting = pool.changes.total, self._scarcity.met(rows, supply)
        return self.present(self._fitting[1])

    @property
    def any_capped(self) -> bool:
        return self._count_capped > 0

    @staticmethod
    def joined(rows: Rows, more: Rows) -> Rows:
        return np.concatenate([rows, more]) if more.size else rows

    def present(self, rows: Rows) -> Rows:
        return rows[self._present[rows]] if rows.size else rows

    def _met(self, rows: Rows, supply: Supply) -> Rows:
        return self._room.met(self._caps.met(rows, supply), supply)

    def beside(self, rows: Rows, bookings: Sequence[tuple[int, Ledger]]) -> Rows:
        """The rows that also fit beside each booking that they would outlast.

        A booking is the time until it is due, and the ledger of that time.
        """
        in_order, passed = sorted(bookings, key=lambda booking: -booking[0]), []
        for at, (due_ms, _) in enumerate(in_order):
            outlasts = self._limit_ms[rows] > due_ms
            ledgers = [self._pool.ledger, *(ledger for _, ledger in in_order[at:])]
            passed.append(self._met(rows[outlasts], Supply(self._pool, ledgers)))
            rows = rows[~outlasts]
            if not rows.size:
                break
        return np.concatenate([*passed, rows]) if passed else rows

    def uncapped(self) -> Rows:
        """The rows that a cap held back, and no longer does."""
        if not self._count_capped:
            return NO_ROWS
        pool, (releases, total, rows) = self._pool, self._uncapped
        if releases != pool.changes.releases:
            rows = self._capped.nonzero()[0]
        if total != pool.changes.total:
            rows = self._caps.met(rows, Supply(pool, [pool.ledger]))
            self._uncapped = pool.changes.releases, pool.changes.total, rows
        return rows[self._capped[rows]]

    def entitled(self, preempts_below: NDArray[Any], reclaims: NDArray[Any], use: Ledger) -> Rows:
        """The rows that may evict. The arrays are by queue, and `use` is what counts as in use."""
        rows = self._present.nonzero()[0]
        queues = self.queue[rows]
        preempts = -self._order[0][rows] < preempts_below[queues]
        others = self._own_quota.met(rows[reclaims[queues] & ~preempts], Supply(self._pool, [use]))
        return np.concatenate([rows[preempts], others])

    def fitting_in(self, rows: Rows, ledger: Ledger) -> Rows:
        return self._met(rows, Supply(self._pool, [ledger]))

    def oldest(self, rows: Rows) -> list["Group"]:
        """The groups that come first by priority and age. Only their jobs' ids tell them apart."""
        for column in self._order:
            if rows.size > 1:
                rows = ranking.tied_for_best(rows, column)
        return self.groups_of(rows)

    def oldest_of_each_user(self, rows: Rows) -> list["Group"]:
        for column in self._order:
            users, values = self._user[rows], column[rows]
            best = np.full(len(self._users), np.iinfo(np.int64).min)
            np.maximum.at(best, users, values)
            rows = rows[values == best[users]]
        return self.groups_of(rows)

    def groups_of(self, rows: Rows) -> list["Group"]:
        return [self.groups[row] for row in rows.tolist()]


def _grown(array: Array, size: int) -> Array:
    grown: Array = np.pad(array, (0, size - array.size))  # type: ignore[assignment]
    return grown
