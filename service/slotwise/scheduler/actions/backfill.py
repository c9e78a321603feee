"""Bookings: the promise of a future start to the first job of each backfilling queue.

A booking lasts one cycle, and is worked out only once a later job could start. A job that
would outlast it must also fit in its projection: the pool at that time, the booked job included.
Users know a booking as a reservation.
"""

from collections.abc import Callable
from typing import NamedTuple

from slotwise.scheduler.events import NEVER, Allocation, Job
from slotwise.scheduler.placement.diagnosis import Diagnosis
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.plugin_set import PluginError, PluginSet
from slotwise.scheduler.pool.ledger import Ledger, TentativeCharges
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.queue import ClusterQueue, Group

UNKNOWN = NEVER - 1
"""The time of a booking that waits for jobs with no time limit."""
_QUEUES_TIMES_PROMPT = 64
_PROJECTIONS_KEPT = 8


class Booking(NamedTuple):
    job: Job
    group: Group
    allocation: Allocation
    at_ms: int
    ledger: Ledger


class Bookings:
    """One cycle's bookings. Each binds every job that is tried after it has come into force.

    The first few are *prompt*, and do so at once: all of them with up to 8 queues, and fewer with
    more, as each must be worked out before any start. The rest are *latent*, until a later job of
    their own queue is about to pass.
    """

    def __init__(self, pool: Pool, plugins: PluginSet, now_ms: int, queues: int) -> None:
        self._pool, self._plugins, self._now_ms = pool, plugins, now_ms
        self._most_prompt = max(1, _QUEUES_TIMES_PROMPT // (queues or 1))
        self.in_force = 0
        self._unsettled: list[Group] = []
        self._latent: dict[ClusterQueue, Group] = {}
        self._made: list[Booking] = []
        self._tentative = TentativeCharges()
        self._fault: Exception | None = None

    @property
    def next_is_prompt(self) -> bool:
        return self.in_force < self._most_prompt

    def book(self, group: Group) -> None:
        if self.next_is_prompt:
            self.in_force += 1
            self._unsettled.append(group)
        else:
            self._latent[group.queue] = group

    def enforce(self, queue: ClusterQueue) -> bool:
        """Brings the queue's latent booking into force. False if it has none."""
        group = self._latent.pop(queue, None)
        if group:
            self.in_force += 1
            self._unsettled.append(group)
        return group is not None

    def settle(self) -> list[Booking]:
        """Works out the bookings that are in force. Call it before any start or eviction."""
        if fault := self._fault:
            self._fault = None
            raise fault
        while self._unsettled:
            group = self._unsettled.pop(0)
            try:
                made = self._work_out(group)
            except PluginError:
                continue  # It is this job's failure, not that of the one which is being tried.
            if made:
                self._tentative.charge([made.ledger], group.account, made.allocation)
                self._made.append(made)
        return self._made

    def settle_between_tries(self) -> list[Booking]:
        """As `settle`, but an error is kept for the next try, which reports it as its own."""
        try:
            return self.settle()
        except Exception as error:
            self._fault = error
            return self._made

    def keep_counting(self, victim: Run) -> None:
        """Call before an eviction. The room beside a booking must not grow during a cycle, or a job
        whose turn has passed could fit after all."""
        ledgers = [booking.ledger for booking in self._made if victim.end_ms > booking.at_ms]
        self._tentative.charge(ledgers, victim.account, victim.held)

    def outlasted_by(self, time_limit_ms: int) -> list[Booking]:
        end_ms = self._now_ms + time_limit_ms if time_limit_ms else NEVER
        return [booking for booking in self.settle() if end_ms > booking.at_ms]

    def close(self) -> None:
        if self._made:
            self._tentative.roll_back()
            self._pool.keep_projections(max(_PROJECTIONS_KEPT, len(self._made)))

    def _work_out(self, group: Group) -> Booking | None:
        pool, shape, now_ms = self._pool, group.key.shape, self._now_ms
        forecast, projection = pool.projection(len(self._made))
        search = Search(shape, pool.room(group.account, projection.ledger), self._plugins)
        search.least, search.sparing = True, pool.ledger
        overdue, found = forecast.ended_by(now_ms), {}

        def time_after(ended: int) -> int:
            return forecast.ends[ended - 1][0] if ended > overdue else now_ms

        def fits_after(ended: int) -> bool:
            if (time_ms := time_after(ended)) not in found:
                forecast.move(projection, time_ms)
                search.start_ms = time_ms
                found[time_ms] = search.place(group.need)
            return found[time_ms] is not None

        # Starting from last cycle's answer is quick, but sound only if there is just one answer.
        guess = overdue
        diagnosis = Diagnosis(pool, self._plugins, shape, group.need, group.account)
        if diagnosis.is_monotone() and not pool.table.with_windows:
            guess = max(overdue, forecast.ended_by(projection.horizon_ms))
        with TentativeCharges() as earlier:
            for other in self._made:
                ledgers = [projection.ledger, pool.idle]
                earlier.charge(ledgers, other.group.account, other.allocation)
            ended = _first_true(fits_after, overdue, len(forecast.ends), guess)
            at_ms = UNKNOWN if ended is None else time_after(ended)
            forecast.move(projection, at_ms)
            allocation = found.get(at_ms) or self._nearest_to_free(group, projection.ledger)
        if allocation is None:
            return None
        return Booking(group.head(), group, allocation, at_ms, projection.ledger)

    def _nearest_to_free(self, group: Group, ledger: Ledger) -> Allocation | None:
        """Picks the hosts nearest to having room. They can only drain, so the pick is stable."""
        room = self._pool.room(group.account, self._pool.idle)
        search = Search(group.key.shape, room, self._plugins)
        search.least, search.idle, search.nearest_to = True, True, ledger
        return search.place(group.need)


def _first_true(is_true: Callable[[int], bool], low: int, high: int, guess: int) -> int | None:
    """The least number from `low` to `high` that holds, by ever longer steps from a guess."""
    step = 1
    if is_true(guess):
        false, true = guess - 1, guess
        while false >= low and is_true(false):
            true, false, step = false, max(low - 1, false - step), step * 2
    else:
        false, true = guess, min(high, guess + 1)
        while not is_true(true):
            if true == high:
                return None
            false, true, step = true, min(high, true + step), step * 2
    while true - false > 1:
        middle = (false + true) // 2
        false, true = (false, middle) if is_true(middle) else (middle, true)
    return true
