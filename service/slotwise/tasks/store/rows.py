"""The TaskToRun row: all that can change about an unfinished task."""

from dataclasses import dataclass, fields
from enum import StrEnum
from operator import attrgetter

from slotwise.db.database import Row
from slotwise.v1.stored_pb2 import Claims


class TaskState(StrEnum):
    WAITING = "WAITING"
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"
    EXPIRED = "EXPIRED"
    NO_RESOURCE = "NO_RESOURCE"
    BOT_DIED = "BOT_DIED"
    ERROR = "ERROR"
    SKIPPED = "SKIPPED"


class ArraySetting(StrEnum):
    """What can be changed on an array, or on one of its elements."""

    HELD = "held"
    QUEUE = "queue"
    PRIORITY = "priority"


UNFINISHED = frozenset({TaskState.WAITING, TaskState.PENDING, TaskState.RUNNING})

UNMADE = "UNMADE"
"""In an array's counts, the elements that have no row yet."""


@dataclass(slots=True)
class ToRun:
    """Times are seconds since the epoch, on the database's clock.

    An array has a row of its own, which counts its elements and holds what they inherit.
    """

    key: int
    state: str
    user_name: str
    pool: str
    queue: str
    """The queue of the farm file that it is in."""
    priority: int
    to_run_id: int = 0
    """Rises with each try, so that word about an earlier one is recognised."""
    slice_index: int = 0
    reservation_id: str | None = None
    secret: str | None = None
    queued_at: float | None = None
    expires_at: float | None = None
    attempts: int = 0
    retries_used: int = 0
    resubmits: int = 0
    """How often a bot has failed this slice before the command could start."""
    backoffs: int = 0
    avoid_bots: list[str] | None = None
    held: bool = False
    blocked: bool = False
    """By its dependencies."""
    watched: bool = False
    """Some task depends on it."""
    cancel_requested: bool = False
    cancel_forced: bool = False
    """Its command is to get no grace."""
    skip_reason: str | None = None
    array_counts: dict[str, int] | None = None
    queue_alias: str | None = None
    """The name that was given, if its namespace maps that name to `queue`."""
    changes: dict[str, int] | None = None
    """By `ArraySetting`. An array counts how often each was changed. An element that was changed by
    itself notes that count, and keeps its own value until the count rises."""
    claims: Claims | None = None

    @property
    def reapable(self) -> bool:
        return self.state == TaskState.PENDING and self.reservation_id is not None

    @property
    def is_running(self) -> bool:
        """Whether it has a command that runs, which an array's own row never has."""
        return self.state == TaskState.RUNNING and self.array_counts is None

    @property
    def given_queue(self) -> str:
        return self.queue_alias or self.queue

    @property
    def settings(self) -> dict[ArraySetting, object]:
        return {
            ArraySetting.HELD: self.held,
            ArraySetting.QUEUE: self.given_queue,
            ArraySetting.PRIORITY: self.priority,
        }

    def set_queue(self, given: str, queue: str) -> None:
        self.queue, self.queue_alias = queue, None if given == queue else given

    def inherit(self, head: "ToRun") -> None:
        """Takes each setting that was changed on its array later than on itself."""
        own = self.changes or {}
        newer = {name for name, count in (head.changes or {}).items() if count > own.get(name, 0)}
        if ArraySetting.HELD in newer:
            self.held = head.held
        if ArraySetting.QUEUE in newer:
            self.set_queue(head.given_queue, head.queue)
        if ArraySetting.PRIORITY in newer:
            self.priority = head.priority

    @classmethod
    def from_row(cls, row: Row) -> "ToRun":
        to_run = cls(*row[:-1])
        if row[-1] is not None:
            to_run.claims = Claims.FromString(row[-1])
        return to_run

    def to_row(self) -> dict[str, object]:
        """Without the zeros, which most fields are."""
        pairs = zip(_PLAIN_FIELDS, _plain_values(self), strict=False)
        row = {name: value for name, value in pairs if value}
        if self.claims is not None:
            row["claims"] = self.claims.SerializeToString()
        return row


_FIELDS = [field.name for field in fields(ToRun)]
_PLAIN_FIELDS = _FIELDS[:-1]
_plain_values = attrgetter(*_PLAIN_FIELDS)

COLUMN_COUNT = len(_FIELDS)
COLUMNS = ", ".join(
    f"date_part('epoch', {name})" if name.endswith("_at") else name for name in _FIELDS
)
"""What `ToRun.from_row` reads."""
