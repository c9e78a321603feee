"""The TaskToRun row: all that can change about an unfinished task."""

from dataclasses import dataclass, fields
from enum import StrEnum
from operator import attrgetter

from slotwise.db.database import Row
from slotwise.v1.stored_pb2 import Claims


class State(StrEnum):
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


UNFINISHED = frozenset({State.WAITING, State.PENDING, State.RUNNING})

UNMADE = "UNMADE"
"""In an array's counts, the elements that have no row yet."""


@dataclass(slots=True)
class ToRun:
    """Times are seconds since the epoch, on the database's clock.

    An array has a row of its own, which counts its elements and holds what new ones inherit.
    """

    key: int
    state: str
    user_name: str
    pool: str
    queue: str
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
    claims: Claims | None = None

    @property
    def reapable(self) -> bool:
        return self.state == State.PENDING and self.reservation_id is not None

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
