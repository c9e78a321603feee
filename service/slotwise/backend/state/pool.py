"""The leader's memory of its pool. Only the leader's loop may touch it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from slotwise.backend.model.records import Bot, Poll, Reservation
from slotwise.backend.model.requirements import Constraints
from slotwise.backend.model.validation import ShapeChecker
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.deadlines import Deadlines
from slotwise.backend.state.unparsed import Unread
from slotwise.backend.store.changes import RECONFIGURED, Changes, PoolRow, ValueKind
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Event


def ms(seconds: float) -> int:
    return round(seconds * 1000)


@dataclass(slots=True, eq=False)
class State:
    settings: BackendSettings
    core: Core
    recorder: Recorder | None
    pool_row: PoolRow
    shapes: ShapeChecker
    reservations: dict[str, Reservation]
    unread: Unread
    bots: dict[str, Bot]
    stopped_queues: set[str]
    recorded_bytes: int
    now_ms: int
    awake_ms: int
    """The two clocks of `Term`, as of this tick."""

    reservation_deadlines: Deadlines[Reservation] = field(default_factory=Deadlines)
    drain_deadlines: Deadlines[Bot] = field(default_factory=Deadlines)
    bot_deadlines: Deadlines[Bot] = field(default_factory=Deadlines)
    gang_deadlines: Deadlines[Reservation] = field(default_factory=Deadlines)
    """This and `bot_deadlines` are on the awake clock."""

    end_watchers: dict[str, set[asyncio.Future[None]]] = field(default_factory=dict)
    last_match: dict[Constraints, Bot] = field(default_factory=dict)
    arrivals: int = 0
    session_due: bool = True
    absent: set[Bot] = field(default_factory=set)
    """Bots that planning waits for, since without them it would evict needlessly."""
    regroup_by_ms: int = 0
    unheard: set[Bot] = field(default_factory=set)
    """Bots with a session from an earlier term, which have yet to find this leader."""

    changes: Changes = field(default_factory=Changes)
    ended_before: dict[str, bool] = field(default_factory=dict)
    """Of the ids that this tick's calls name, those that have ended; False for a tombstone."""
    changed_hosts: dict[Bot, None] = field(default_factory=dict)
    to_answer: dict[Bot, None] = field(default_factory=dict)
    replaced_polls: list[tuple[Bot, Poll]] = field(default_factory=list)

    def tell(self, event: Event) -> None:
        (self.recorder or self.core).apply(event, self.now_ms)
        self.session_due = True

    def save(self, reservation: Reservation) -> None:
        self.changes.reservations[reservation.job.id] = reservation

    def save_bot(self, bot: Bot) -> None:
        self.changes.bots[bot.name] = bot
        self.changed_hosts[bot] = None

    def forget(self, reservation: Reservation) -> None:
        reservation_id = reservation.job.id
        del self.reservations[reservation_id]
        self.changes.reservations.pop(reservation_id, None)
        if reservation.stored:
            self.changes.dropped.append(reservation_id)
        self.reservation_deadlines.disarm(reservation)

    def record_end(self, reservation: Reservation, outcome: bytes, *, reconcile: bool) -> None:
        reservation_id = reservation.job.id
        unstored_body = None if reservation.stored else reservation.body
        self.changes.end(reservation_id, outcome, unstored_body, reservation.requirement)
        self.ended_before[reservation_id] = True
        if reconcile:
            self.changes.to_reconcile.append(reservation_id)

    def learn_resources(self, names: Iterable[str]) -> None:
        known = self.pool_row.known_resources
        if not known.issuperset(names):
            self.publish(replace(self.pool_row, known_resources=known.union(names)))

    def publish(self, row: PoolRow) -> None:
        self.pool_row = self.changes.pool_row = row

    def mark_reconfigured(self) -> None:
        self.changes.values[ValueKind.MARK, RECONFIGURED] = self.now_ms
