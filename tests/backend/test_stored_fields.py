"""Records put themselves into the next commit."""

from types import SimpleNamespace

import pytest

from slotwise.backend.model.records import Bot, Charge, Reservation
from slotwise.backend.state.bots import BotTable
from slotwise.backend.state.ended import EndedIds
from slotwise.backend.state.journal import Journal
from slotwise.backend.state.reservations import ReservationTable
from slotwise.backend.state.unparsed import UnparsedReservations
from slotwise.remoteworkers import bots_pb2
from slotwise.scheduler.events import Job, Shape


@pytest.mark.parametrize("loaded", [True, False])
def test_a_bot_is_stored_when_it_changes_but_not_for_a_heartbeat(loaded):
    journal, bot = Journal(), Bot("ant", 1, bots_pb2.BotSession(), None, lately_online=True)
    bots = BotTable({"ant": bot} if loaded else {}, journal)
    if not loaded:
        bots.add(bot)
        assert journal.take().bots == {"ant": bot}
        bots.take_changed()

    bot.last_seen_ms, bot.heard_ms, bot.lately_online = 5, 5, True
    assert not journal.changes
    assert not bots.changed

    bot.draining = True
    assert journal.take().bots == {"ant": bot}
    assert list(bots.changed) == [bot]

    bots.forget(bot)
    bot.draining = False
    assert journal.take().bots == {"ant": None}


def test_a_reservation_is_stored_when_its_assignment_or_a_lease_changes():
    journal, reservation = Journal(), Reservation(Job("r", Shape()), 0, None, b"")
    table = ReservationTable({"r": reservation}, UnparsedReservations(), EndedIds(), journal)
    assignment = reservation.assign(SimpleNamespace(hosts=[SimpleNamespace(host="ant")]), 0)
    assert journal.take().reservations == {"r": reservation}

    (lease,) = assignment.leases
    lease.sent = lease.acknowledged = True
    assert not journal.changes

    for record, field, value in (assignment, "ready", True), (lease, "charge", Charge.CAPS):
        setattr(record, field, value)
        assert journal.take().reservations == {"r": reservation}

    table.forget(reservation)
    lease.charge = Charge.NOTHING
    assert not journal.changes.reservations
