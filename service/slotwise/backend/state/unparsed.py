"""Reservations that stay out of the scheduler until their request has been parsed."""

import itertools
from collections import deque
from collections.abc import Iterator

from slotwise.backend.model.records import Reservation
from slotwise.backend.parsing.parser import RequestParse


class UnparsedReservations:
    """The reservations that wait for each parse, in the order they came."""

    def __init__(self) -> None:
        self._waiting: dict[RequestParse, dict[Reservation, bool]] = {}
        self.ready: deque[RequestParse] = deque()
        """The parses that have finished, whose reservations may now join the scheduler."""

    def add(self, reservation: Reservation, *, is_new: bool) -> None:
        """Adds a reservation. `is_new` is False if an earlier leader accepted it."""
        parse = reservation.parse
        assert parse is not None
        self._waiting.setdefault(parse, {})[reservation] = is_new

    def discard(self, reservation: Reservation) -> bool:
        """Removes the reservation, and returns whether it was waiting."""
        parse = reservation.parse
        if parse not in self._waiting or self._waiting[parse].pop(reservation, None) is None:
            return False
        if not self._waiting[parse]:
            del self._waiting[parse]
        return True

    def __contains__(self, reservation: Reservation) -> bool:
        return reservation.parse in self._waiting and (
            reservation in self._waiting[reservation.parse]
        )

    def note_finished(self, parse: RequestParse) -> None:
        self.ready.append(parse)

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
