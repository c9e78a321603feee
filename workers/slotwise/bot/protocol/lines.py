"""Leases ahead: each waits, unclaimed, for the room of the lease before it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from slotwise.bot.protocol.lease import LeaseHandler


@dataclass(slots=True)
class _Line:
    """The leases that use one room, one after another."""

    holder: LeaseHandler | None
    """None while the room is free."""
    waiting: list[LeaseHandler] = field(default_factory=list)


class Lines:
    """Starts each lease ahead when its turn comes, or gives it back."""

    def __init__(
        self,
        leases: Mapping[str, LeaseHandler],
        start: Callable[[LeaseHandler], object],
        on_given_back: Callable[[LeaseHandler], None],
    ) -> None:
        self._leases = leases
        self._start = start
        self._on_given_back = on_given_back
        self._lines: dict[LeaseHandler, _Line] = {}
        self._claim_by: dict[LeaseHandler, float] = {}
        """Every lease that waits, with the last moment at which it may be claimed."""
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = float("inf")

    @property
    def waiting(self) -> int:
        return len(self._claim_by)

    def is_waiting(self, lease: LeaseHandler) -> bool:
        return lease in self._claim_by

    def is_busy_after(self, lease: LeaseHandler) -> bool:
        """Returns whether a later lease has this one's room."""
        line = self._lines.get(lease)
        return line is not None and line.holder is not None

    def add(self, leases: list[LeaseHandler]) -> None:
        """Takes in the leases ahead of one reply, which may list them in any order."""
        now, unplaced = time.monotonic(), {lease.id: lease for lease in leases}
        while unplaced:
            last_first = [unplaced.popitem()[1]]
            while before := unplaced.pop(last_first[-1].offer.behind, None):
                last_first.append(before)
            for lease in reversed(last_first):
                self._place(lease, now)

    def pass_room_on(self, lease: LeaseHandler) -> None:
        """Starts the next lease, as this one no longer needs its room."""
        if not (line := self._lines.get(lease)):
            return
        line.holder = None
        # The timer is late if the bot was frozen.
        if line.waiting and time.monotonic() > self._claim_by[line.waiting[0]]:
            self.give_back(line.waiting[0])
        if line.waiting:
            line.holder = follower = line.waiting.pop(0)
            del self._claim_by[follower]
            self._start(follower)

    def give_back(self, lease: LeaseHandler) -> None:
        """Gives back a lease that has not begun, and those behind it."""
        leases = [lease]
        if lease in self._claim_by:
            waiting = self._lines[lease].waiting
            position = waiting.index(lease)
            leases, waiting[position:] = waiting[position:], []
        for one in leases:
            self._claim_by.pop(one, None)
            one.give_back()
            self._on_given_back(one)

    def give_back_behind(self, lease: LeaseHandler) -> None:
        line = self._lines.get(lease)
        if line and line.holder is lease and line.waiting:
            self.give_back(line.waiting[0])

    def give_back_all(self) -> None:
        self._give_back_due(float("inf"))

    def forget(self, lease: LeaseHandler) -> None:
        self._lines.pop(lease, None)

    def _place(self, lease: LeaseHandler, now: float) -> None:
        before = self._leases.get(lease.offer.behind)
        within = lease.offer.claim_within
        claim_by = now + within.seconds + within.nanos / 1e9
        if before is None or before.is_withdrawn or claim_by <= now:
            self.give_back(lease)
            return
        if not (line := self._lines.get(before)):
            line = self._lines[before] = _Line(before if before.needs_room else None)
        self._lines[lease] = line
        if line.holder:
            line.waiting.append(lease)
            self._claim_by[lease] = claim_by
            self._look_again_at(claim_by)
        else:
            line.holder = lease
            self._start(lease)

    def _look_again_at(self, moment: float) -> None:
        """One timer serves all the leases, since nearly all are claimed in time."""
        if moment < self._timer_at:
            if self._timer:
                self._timer.cancel()
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(moment - time.monotonic(), self._on_timer)
            self._timer_at = moment

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, float("inf")
        self._give_back_due(time.monotonic())
        self._look_again_at(min(self._claim_by.values(), default=float("inf")))

    def _give_back_due(self, now: float) -> None:
        for lease in [lease for lease, claim_by in self._claim_by.items() if claim_by <= now]:
            if lease in self._claim_by:
                self.give_back(lease)
