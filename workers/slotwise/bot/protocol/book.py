"""The leases that a bot has, kept in step with what the backend lists."""

import asyncio
import time

from slotwise.bot.attempt import AttemptRunner, ClaimedAttempt, StopRequest
from slotwise.bot.output import OutputBudget
from slotwise.bot.protocol.attempts_client import AttemptsClient
from slotwise.bot.protocol.health import SetupHealth
from slotwise.bot.protocol.lease import ABANDONED, LeaseHandler, LeaseServices, stop_for
from slotwise.bot.protocol.lines import Lines
from slotwise.bot.protocol.pacing import UpdatePacer
from slotwise.remoteworkers import bots_pb2
from slotwise.v1.scheduling_pb2 import Revocation

_DROPPED = Revocation(cause=Revocation.ABANDONED)


class LeaseBook:
    def __init__(
        self,
        attempts: AttemptsClient,
        runner: AttemptRunner,
        budget: OutputBudget,
        health: SetupHealth,
        pacer: UpdatePacer,
        address: str,
    ) -> None:
        self.listed: dict[str, LeaseHandler] = {}
        """The leases of the bot's session, which each update lists."""
        self.completed: list[LeaseHandler] = []
        """Those of them that are COMPLETED, until the backend drops them."""
        self.working: dict[LeaseHandler, asyncio.Task[None]] = {}
        """The leases that have begun and are not completed, even those of an earlier session."""
        self.lines = Lines(self.listed, self._start, self._note_given_back)
        self.busy_at = time.monotonic()
        self.takes_leases_ahead = True
        self.eviction: StopRequest | None = None
        self.restart_error = ""
        """While the session is an earlier bot's, every other lease of it fails with this."""
        self._pacer = pacer
        self._low_water = 0
        """When no more leases ahead than this are left, the bot asks for more at once."""
        self._services = LeaseServices(
            attempts,
            runner,
            budget,
            health,
            pacer.send_now,
            self.lines.pass_room_on,
            self._note_completed,
            address,
        )

    def resume(self, attempt: ClaimedAttempt, session: str) -> None:
        """Delivers an earlier bot's attempt, and lists its lease if that is of this session."""
        offer = bots_pb2.Lease(id=attempt.lease_id, placement=attempt.placement)
        lease = LeaseHandler(offer, attempt.session, self._services, attempt)
        self._start(lease)
        if attempt.session == session:
            self.listed[lease.id] = lease

    def list_in(self, update: bots_pb2.BotSession) -> list[LeaseHandler]:
        """Adds every lease to the update, and returns those that it completes."""
        add_entry = update.leases.add
        for name, lease in self.listed.items():
            entry = add_entry()
            entry.CopyFrom(lease.entry)
            entry.id = name
        self._low_water = self.lines.waiting // 2
        return self.completed[:]

    def absorb(
        self, reply: bots_pb2.BotSession, session: str, completed: list[LeaseHandler]
    ) -> None:
        """Applies the backend's reply to an update that completed these leases."""
        leases, offers = self.listed, {offer.id: offer for offer in reply.leases[:]}
        # The backend may offer a task that was given back to the same bot again, at once.
        dropped = {
            lease
            for lease in completed
            if lease.id not in offers
            or (lease.entry.given_back and offers[lease.id].state != bots_pb2.COMPLETED)
        }
        ahead = []
        for name, offer in offers.items():
            lease = leases.get(name)
            if lease is None or lease in dropped:
                lease = leases[name] = LeaseHandler(offer, session, self._services)
                if not self._accept(lease):
                    ahead.append(lease)
            elif offer.state == bots_pb2.CANCELLED:
                self._revoke(lease, offer.revocation)
        for name in leases.keys() - offers.keys():
            if leases[name] not in dropped:
                self._revoke(leases[name], _DROPPED)
        # A lease ahead may be behind one that this reply drops.
        self.lines.add(ahead)
        for lease in dropped:
            self.lines.forget(lease)
            if leases[lease.id] is lease:
                del leases[lease.id]
        self.completed = [lease for lease in self.completed if lease not in dropped]
        self._low_water = self.lines.waiting // 2

    def abandon(self) -> None:
        """Forgets the session's leases, and asks every command to stop."""
        self.lines.give_back_all()
        for lease in self.listed.values():
            self.lines.forget(lease)
        self.listed.clear()
        self.completed.clear()
        for lease in self.working:
            lease.stop(ABANDONED)

    def _accept(self, lease: LeaseHandler) -> bool:
        """Starts a new lease or gives it back. Returns False if it belongs in a line instead."""
        offer = lease.offer
        is_revoked = offer.state == bots_pb2.CANCELLED
        if self.restart_error:
            # The earlier bot may have claimed it, so not even a lease ahead can be given back.
            lease.fail(self.restart_error)
        elif offer.behind or (is_revoked and offer.revocation.cause == Revocation.TAKEN_BACK):
            if self.takes_leases_ahead and not is_revoked:
                return False
            self.lines.give_back(lease)
            return True
        elif self.eviction:
            lease.stop(self.eviction)
        if is_revoked:
            lease.revoke(stop_for(offer.revocation))
        self._start(lease)
        return True

    def _revoke(self, lease: LeaseHandler, revocation: Revocation) -> None:
        if self.lines.is_waiting(lease):
            self.lines.give_back(lease)
        elif revocation.cause != Revocation.TAKEN_BACK:
            lease.revoke(stop_for(revocation))
            self.lines.give_back_behind(lease)

    def _start(self, lease: LeaseHandler) -> None:
        self.working[lease] = lease.begin()

    def _note_completed(self, lease: LeaseHandler) -> None:
        del self.working[lease]
        self.busy_at = time.monotonic()
        if self.listed.get(lease.id) is lease:
            self.completed.append(lease)
        if self.lines.waiting > self._low_water and self.lines.is_busy_after(lease):
            self._pacer.send_soon()
        else:
            self._pacer.send_now()

    def _note_given_back(self, lease: LeaseHandler) -> None:
        self.completed.append(lease)
        self._pacer.send_now()
