"""The changes that the leader has made in memory and has yet to commit."""

from slotwise.backend.model.records import Reservation
from slotwise.backend.store.changes import Changes


class Journal:
    """The place where every part of the leader's memory notes what the next commit must store."""

    def __init__(self) -> None:
        self.changes = Changes()

    def note_reservation(self, reservation: Reservation) -> None:
        self.changes.reservations[reservation.job.id] = reservation

    def take(self) -> Changes:
        taken, self.changes = self.changes, Changes()
        return taken
