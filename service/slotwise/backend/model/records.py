"""The records that the leader keeps in memory: reservations, leases and bots.

Assigning to one of a record's `stored_fields` is all that it takes to have it in the next commit.
"""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final, NamedTuple

from slotwise.backend.model.requirements import Requirement
from slotwise.backend.model.stored import stored_fields
from slotwise.backend.parsing.parser import RequestParse
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.events import Allocation, Host, Job, Window
from slotwise.v1 import scheduling_pb2

_KEPT_BODIES_BYTES = 16 * 1024 * 1024


class Timeouts(NamedTuple):
    """A reservation's limits in time. None is no limit."""

    start_by_ms: int | None
    match_ms: int | None
    execution_ms: int | None
    """This and `end_by_ms` are None for a reservation with a demand: its bot keeps the limit."""
    end_by_ms: int | None


@dataclass(slots=True, eq=False)
class Reservation:
    """The backend's record of a reservation that is queued or still uses something."""

    job: Final[Job]
    created_ms: Final[int]
    timeouts: Timeouts | None
    body: bytes | None
    """The message as it was created, less `requirement`. It is None in a long queue, where
    only the database keeps it."""
    requirement: Final[Requirement | None] = None
    stored: bool = False
    assignment: "Assignment | None" = None
    parse: RequestParse | None = None
    """The parse of its request. This reference keeps the result cached while it is queued."""
    on_change: "Callable[[Reservation], None] | None" = None
    """Set by the table that holds it, until it is forgotten."""

    def note_change(self) -> None:
        if self.on_change:
            self.on_change(self)

    def assign(self, allocation: Allocation, started_ms: int, behind: str = "") -> "Assignment":
        """Places it, with a lease for each host."""
        size = len(allocation.hosts)
        assignment = Assignment(
            self, allocation, started_ms, started_ms, behind, awaited=size, charged=size
        )
        assignment.leases = [
            Lease(self, assignment, rank, share.host) for rank, share in enumerate(allocation.hosts)
        ]
        self.assignment, self.parse = assignment, None
        self.note_change()
        return assignment

    def mark_stored(self, reservations: int) -> None:
        """Notes that it is committed, and drops the body if that many bodies would be too big."""
        self.stored = True
        if self.assignment is None and reservations * len(self.body or b"") > _KEPT_BODIES_BYTES:
            self.body = None

    def take_apart(self) -> None:
        """Cuts a forgotten reservation's cycles, so that it is freed without the collector."""
        if assignment := self.assignment:
            self.assignment, assignment.leases = None, []


class Charge(StrEnum):
    """What a lease still counts against in the scheduler."""

    ROOM = "room"
    """The lease uses its share of the host, and counts against the caps too. One that waits in a
    line does so only when its turn has come."""
    CAPS = "licences"
    """Its bot was lost and may still be running the command, which goes on counting against
    licences, limits, quota and its array's throttle."""
    NOTHING = "nothing"


@stored_fields("charge", "awaited", "revocation")
@dataclass(eq=False)
class Lease:
    """One bot's part of a placed reservation. A gang has one for each host."""

    reservation: Reservation
    assignment: "Assignment"
    rank: int
    host: str
    charge: Charge = Charge.ROOM
    awaited: bool = True
    """The reservation does not end before this lease does."""
    revocation: scheduling_pb2.Revocation | None = None

    # The fields below are not stored. After a failover, the bot's next update restores them.
    sent: bool = False
    revocation_sent: bool = False
    listed: bool = False
    """The bot has shown that it knows of the lease, if only as PENDING."""
    acknowledged: bool = False
    unreported_since_ms: int | None = None
    """Since when the bot has owed word of it, on the awake clock."""
    line: "Line | None" = None
    taken_back: bool = False
    """It is a lease ahead, and the bot is to give it back unless it has sent its claim."""

    def note_change(self) -> None:
        self.reservation.note_change()

    @property
    def is_waiting(self) -> bool:
        """Whether another lease still has its room. Until it passes on, this job is pending."""
        return self.line is not None and self.line.leases[0] is not self


@dataclass(slots=True, eq=False)
class Line:
    """The leases that have one room in turn. The first has it now."""

    kind: object
    """A key that is equal for the lines that the same jobs could join."""
    leases: list[Lease]
    is_open: bool = False


@stored_fields(
    "behind",
    "ready",
    "outcome",
    "decided",
    "settled",
    "evicted_for",
    "charged_until_ms",
    "retimings",
    "time_limit_ms",
)
@dataclass(eq=False)
class Assignment:
    """A reservation's place on its hosts. It lasts until none of its leases is charged."""

    reservation: Reservation
    allocation: Final[Allocation]
    started_ms: Final[int]
    has_room_since_ms: int
    """For a lease ahead this is later than `started_ms`, when it was offered. It is not stored."""
    behind: str = ""
    """For a lease ahead, the id of the lease before it, which may be gone by now."""
    leases: list[Lease] = field(default_factory=list)
    awaited: int = 0
    charged: int = 0
    """`awaited` and `charged` count the leases that are awaited, and that still have a charge."""
    ready: bool = False
    """Every member of the gang has claimed the task."""
    outcome: reservations_pb2.Reservation | None = None
    decided: bool = False
    """The outcome's status is final, and the leases that are left have been revoked."""
    settled: bool = True
    """The API has the result of every lease that is over, so the task needs no reconciling."""
    evicted_for: str = ""
    charged_until_ms: int = 0
    """When lost members stop counting against their caps."""
    retimings: int = 0
    """The number of the latest retiming. After the first, `time_limit_ms` replaces the job's."""
    time_limit_ms: int = 0

    @property
    def job(self) -> Job:
        """The job as the scheduler has it."""
        job = self.reservation.job
        return job.with_time_limit(self.time_limit_ms) if self.retimings else job

    def note_change(self) -> None:
        self.reservation.note_change()

    @property
    def ended(self) -> bool:
        return not self.awaited


@dataclass(slots=True, eq=False)
class Poll:
    """A bot's call to UpdateBotSession that waits for its answer."""

    answer: asyncio.Future[bots_pb2.BotSession]
    brief: bool
    """The bot needs no copy of what it already knows."""
    until_ms: int
    strays: tuple[str, ...] = ()
    """The ids of leases that the bot lists, but that the backend has not given it."""
    refusal: Exception | None = None
    listed: Collection[str] = ()
    """The ids of the leases that its update lists. An older update may yet arrive without them."""


class Maintenance(NamedTuple):
    """One of a bot's maintenance windows."""

    window: Window
    deadline_ms: int | None = None
    """When what still runs is evicted, if ever."""
    has_begun: bool = False


@stored_fields(
    "token_id",
    "description",
    "session",
    "draining",
    "drain_deadline_ms",
    "maintenance",
    "lately_online",
)
@dataclass(eq=False)
class Bot:
    """A bot's name, and its session if it has one. Times are on the awake clock unless noted."""

    name: str
    token_id: int
    description: bots_pb2.BotSession
    host: Host
    session: str | None = None
    last_seen_ms: int = 0
    """When the bot was last heard. This and `drain_deadline_ms` are on the database's clock.
    It is stored only along with some other change, so that a heartbeat writes nothing."""
    draining: bool = False
    drain_deadline_ms: int | None = None
    maintenance: tuple[Maintenance, ...] = ()
    """The windows that have not ended, from the earliest."""
    heard_ms: int = 0
    online_ms: int | None = None
    """When it was last online, if ever."""
    lately_online: bool = False
    """The bot was online within `online_window`. A new leader starts that window afresh."""
    poll: Poll | None = None
    polling_until_ms: int | None = None
    """The bot gets new leases while this is set. It runs out only while no poll is open."""
    leases: dict[str, Lease] = field(default_factory=dict)
    lost_leases: dict[str, Lease] = field(default_factory=dict)
    strays_told: tuple[str, ...] = ()
    takes_leases_ahead: bool = False
    load: dict[str, float] = field(default_factory=dict)
    load_labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Its load as the scheduler is to see it. Neither of the two is stored."""
    in_core: Host | None = None
    """The host as the scheduler was last told of it."""
    on_change: "Callable[[Bot], None] | None" = None
    """Set by the table that holds it, until it is forgotten."""

    def note_change(self) -> None:
        if self.on_change:
            self.on_change(self)

    @property
    def online(self) -> bool:
        return bool(self.session) and self.description.status in (bots_pb2.OK, bots_pb2.MAINTENANCE)

    @property
    def running(self) -> list[Lease]:
        """The leases that have room on it."""
        return [lease for lease in self.leases.values() if not lease.is_waiting]

    @property
    def in_window(self) -> bool:
        return bool(self.maintenance) and self.maintenance[0].has_begun

    @property
    def stays_listed(self) -> bool:
        """Whether something about it must be remembered even while it has no session."""
        return bool(self.draining or self.maintenance or self.lost_leases or self.lately_online)

    @property
    def accepting(self) -> bool:
        polling = self.polling_until_ms is not None
        return polling and self.description.status == bots_pb2.OK and not self.draining
