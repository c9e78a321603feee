"""The reservations that the leader has in memory."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping

from slotwise.backend.model.records import Reservation
from slotwise.backend.model.requirements import Requirement
from slotwise.backend.state.deadlines import Deadlines
from slotwise.backend.state.ended import EndedIds
from slotwise.backend.state.journal import Journal
from slotwise.backend.state.unparsed import UnparsedReservations
from slotwise.common.load import names_load_index


class ReservationTable(dict[str, Reservation]):
    """The reservations that are queued or still use something, by id."""

    def __init__(
        self,
        loaded: Mapping[str, Reservation],
        unparsed: UnparsedReservations,
        ended_ids: EndedIds,
        journal: Journal,
    ) -> None:
        super().__init__(loaded)
        self.unparsed = unparsed
        self.deadlines: Deadlines[Reservation] = Deadlines()
        self.gang_deadlines: Deadlines[Reservation] = Deadlines()
        """When each gang must be ready, on the awake clock."""
        self.load_readers: set[str] = set()
        """The ids of those whose request names a load index."""
        self._journal = journal
        self._ended_ids = ended_ids
        self._ended: dict[str, bool] = {}
        self._arrivals = 0
        # Every reservation shares this one bound method, as there may be millions.
        self._note_change = journal.note_reservation
        for reservation in loaded.values():
            self._adopt(reservation)

    def add(self, reservation: Reservation) -> None:
        self[reservation.job.id] = reservation
        self._adopt(reservation)
        reservation.note_change()

    def _adopt(self, reservation: Reservation) -> None:
        reservation.on_change = self._note_change
        if (request := reservation.job.shape.request) and names_load_index(request):
            self.load_readers.add(reservation.job.id)

    def forget(self, reservation: Reservation) -> None:
        reservation_id, changes = reservation.job.id, self._journal.changes
        del self[reservation_id]
        self.load_readers.discard(reservation_id)
        reservation.on_change = None
        changes.reservations.pop(reservation_id, None)
        if reservation.stored:
            changes.dropped[reservation_id] = reservation
        self.deadlines.disarm(reservation)

    def next_arrival(self) -> int:
        """Returns a rising number, which orders the reservations that have no task id."""
        self._arrivals += 1
        return self._arrivals

    def start_tick(self, ended: dict[str, bool]) -> None:
        """Takes the database's answer to `has_ended`, for the ids that this tick's calls name."""
        self._ended = ended

    def has_ended(self, reservation_id: str) -> bool | None:
        """Returns True if it ran its course, False if it is only a tombstone, and else None."""
        return self._ended_ids.was_settled(reservation_id) or self._ended.get(reservation_id)

    def record_end(self, reservation: Reservation, outcome: bytes, *, reconcile: bool) -> None:
        reservation_id, changes = reservation.job.id, self._journal.changes
        unstored_body = None if reservation.stored else reservation.body
        changes.end(reservation_id, outcome, unstored_body, reservation.requirement)
        self._ended[reservation_id] = True
        if reconcile:
            changes.to_reconcile.append(reservation_id)

    def record_settled(self, reservation: Reservation) -> None:
        """Notes an end that is not stored, since the API has the result and nobody will ask."""
        self._ended_ids.note_settled(reservation.job.id)

    def add_tombstone(self, reservation_id: str) -> None:
        """Notes that an id was cancelled before it was created."""
        self._journal.changes.end(reservation_id, b"", None, None)
        self._ended[reservation_id] = False

    def replace_tombstone(
        self, reservation_id: str, outcome: bytes, body: bytes, requirement: Requirement | None
    ) -> None:
        self._journal.changes.end(reservation_id, outcome, body, requirement)
        self._ended[reservation_id] = True


class EndWatchers:
    """The calls that wait for a reservation to end."""

    def __init__(self) -> None:
        self._by_id: dict[str, set[asyncio.Future[None]]] = {}

    def __iter__(self) -> Iterator[asyncio.Future[None]]:
        return (watcher for some in self._by_id.values() for watcher in some)

    def add(self, reservation_id: str, ended: asyncio.Future[None]) -> None:
        waiting = {one for one in self._by_id.get(reservation_id, ()) if not one.done()}
        self._by_id[reservation_id] = waiting | {ended}

    def take(self, ids: Iterable[str]) -> list[asyncio.Future[None]]:
        return [one for key in ids for one in self._by_id.pop(key, ())] if self._by_id else []
