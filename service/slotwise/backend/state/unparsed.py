"""Reservations that stay out of the scheduler until their request has been parsed."""

import itertools
from collections import deque
from collections.abc import Iterator

from slotwise.backend.model.records import Reservation
from slotwise.backend.parsing.parser import Reading


class Unread:
    """The reservations that wait for each parse, in the order they came."""

    def __init__(self) -> None:
        self._waiting: dict[Reading, dict[Reservation, bool]] = {}
        self.ready: deque[Reading] = deque()
        """The parses that have finished, whose reservations may now join the scheduler."""

    def add(self, reservation: Reservation, *, is_new: bool) -> None:
        """Adds a reservation. `is_new` is False if an earlier leader accepted it."""
        reading = reservation.reading
        assert reading is not None
        self._waiting.setdefault(reading, {})[reservation] = is_new

    def discard(self, reservation: Reservation) -> bool:
        """Removes the reservation, and returns whether it was waiting."""
        reading = reservation.reading
        if reading not in self._waiting or self._waiting[reading].pop(reservation, None) is None:
            return False
        if not self._waiting[reading]:
            del self._waiting[reading]
        return True

    def __contains__(self, reservation: Reservation) -> bool:
        return reservation.reading in self._waiting and (
            reservation in self._waiting[reservation.reading]
        )

    def note_finished(self, reading: Reading) -> None:
        self.ready.append(reading)

    def take_ready(self, limit: int) -> Iterator[tuple[Reservation, bool]]:
        """Removes and yields the reservations whose parse has finished, with their `is_new`."""
        while self.ready and limit:
            taken = list(itertools.islice(self._waiting.get(self.ready[0], {}).items(), limit))
            if len(taken) < limit:
                self.ready.popleft()
            limit -= len(taken)
            for reservation, is_new in taken:
                self.discard(reservation)
                yield reservation, is_new
