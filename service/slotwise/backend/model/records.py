"""What the leader keeps in memory."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from slotwise.backend.model.requirements import Requirement
from slotwise.backend.parsing.parser import Reading
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.events import Allocation, Host, Job
from slotwise.v1 import scheduling_pb2

_KEPT_BODIES_BYTES = 16 * 1024 * 1024


class Timeouts(NamedTuple):
    """A reservation's limits in time. None is no limit."""

    start_by_ms: int | None
    match_ms: int | None
    execution_ms: int | None
    """This and `end_by_ms` are None for our own reservations, whose bots keep the time limit."""
    end_by_ms: int | None


@dataclass(slots=True, eq=False)
class Reservation:
    job: Job
    created_ms: int
    timeouts: Timeouts | None
    body: bytes | None
    """The message as it was created, less `requirement`. None if it waits in a long queue: the
    database has it."""
    requirement: Requirement | None = None
    stored: bool = False
    run: "Run | None" = None
    reading: Reading | None = None
    """Keeps its parsed request at hand for the scheduler, while it waits."""

    def mark_stored(self, reservations: int) -> None:
        """Lets go of the body if keeping those of all `reservations` would cost too much."""
        self.stored = True
        if self.run is None and reservations * len(self.body or b"") > _KEPT_BODIES_BYTES:
            self.body = None


class Holding(StrEnum):
    """What one member of a run still holds."""

    ROOM = "room"
    CAPS = "licences"
    """Its bot was lost and may still be running the command, which goes on counting against
    licences, limits, quota and its array's throttle."""
    NOTHING = "nothing"


@dataclass(slots=True, eq=False)
class Lease:
    reservation: Reservation
    run: "Run"
    rank: int
    host: str
    holding: Holding = Holding.ROOM
    awaited: bool = True
    """The reservation does not end before this lease does."""
    revocation: scheduling_pb2.Revocation | None = None

    # The rest is not stored: the bot's next update brings it back.
    sent: bool = False
    revocation_sent: bool = False
    listed: bool = False
    """The bot has shown that it knows of the lease, if only as PENDING."""
    acknowledged: bool = False
    unreported_since_ms: int | None = None
    """On the awake clock. None while the bot's updates list it as theirs."""


@dataclass(slots=True, eq=False)
class Run:
    """A reservation that has been placed. It lasts until all that it held is free."""

    allocation: Allocation
    started_ms: int
    leases: list[Lease] = field(default_factory=list)
    awaited: int = 0
    holding: int = 0
    """How many leases are awaited, and how many hold anything."""
    ready: bool = False
    """Every member of the gang has claimed."""
    outcome: reservations_pb2.Reservation | None = None
    decided: bool = False
    """The outcome's status is final, and the leases that are left have been revoked."""
    settled: bool = True
    """The service knows how each lease that is over went."""
    evicted_for: str = ""
    hold_until_ms: int = 0
    """When lost members stop counting against their caps."""

    @property
    def ended(self) -> bool:
        return not self.awaited


@dataclass(slots=True, eq=False)
class Poll:
    """An update that waits for its answer."""

    answer: asyncio.Future[bots_pb2.BotSession]
    brief: bool
    """The bot needs no copy of what it already knows."""
    until_ms: int
    strays: tuple[str, ...] = ()
    """Leases that it lists and does not have."""
    refusal: Exception | None = None


@dataclass(slots=True, eq=False)
class Bot:
    """A bot's name, and its session if it has one. Times are on the awake clock unless noted."""

    name: str
    token_id: int
    description: bots_pb2.BotSession
    host: Host
    session: str | None = None
    last_seen_ms: int = 0
    """On the database's clock, as `drain_deadline_ms` is."""
    draining: bool = False
    drain_deadline_ms: int | None = None
    heard_ms: int = 0
    online_ms: int | None = None
    """When it was last online, if ever."""
    lately_online: bool = False
    """That was within `online_window`, which a restart then starts afresh."""
    poll: Poll | None = None
    polling_until_ms: int | None = None
    """It gets new leases while this is set. The time counts only while no poll is open."""
    leases: dict[str, Lease] = field(default_factory=dict)
    lost_leases: dict[str, Lease] = field(default_factory=dict)
    strays_told: tuple[str, ...] = ()
    in_core: Host | None = None
    """What the scheduler was last told."""

    @property
    def online(self) -> bool:
        return bool(self.session) and self.description.status in (bots_pb2.OK, bots_pb2.MAINTENANCE)

    @property
    def accepting(self) -> bool:
        polling = self.polling_until_ms is not None
        return polling and self.description.status == bots_pb2.OK and not self.draining
