"""What a handler is given, and how it can end."""

from enum import StrEnum
from typing import NamedTuple


class Item(NamedTuple):
    """An item of the push queue, as a worker takes it."""

    id: int
    """The id of its row, which the items of a bundle share."""
    position: int
    items_in_row: int
    lane: str
    kind: str
    pool: str
    task_key: int | None
    reservation_id: str
    body: bytes
    tries: int
    """How often the item has been taken, this time included."""
    age_seconds: float
    taken_at: float
    """When the item was taken, in seconds since the epoch on the database's clock."""
    reapable: bool
    """For an enqueue: its task is still pending under this reservation."""
    expires_at: float | None
    """For an enqueue: its slice's expiry."""


class Outcome(StrEnum):
    OK = "ok"
    TRANSIENT = "transient"
    IGNORE = "ignore"
    FATAL = "fatal"
    UNTRIED = "untried"
    """The handler's turn ended before it got to the item, which goes straight back."""


class Verdict(NamedTuple):
    """A handler's decision about one item."""

    outcome: Outcome
    code: str = "OK"
    """The name of the gRPC status code that led to it."""
    message: str = ""
    backend_down: bool = False
    """The failure was not this item's own, so the rest of its lane would fail too."""


DONE = Verdict(Outcome.OK)
