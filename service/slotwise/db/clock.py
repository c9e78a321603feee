"""The database's time, told without asking it."""

import time

_TRUSTED_SECONDS = 10.0
"""Two ordinary clocks drift apart by less than a millisecond in this time."""


class DatabaseClock:
    """This process's steady clock, set by the times that statements give back.

    It is wrong by at most the round trip of the last such statement, and the drift since.
    """

    def __init__(self) -> None:
        self._offset = 0.0
        self._trusted_until = 0.0

    @property
    def is_set(self) -> bool:
        return time.monotonic() < self._trusted_until

    def now(self) -> float:
        """In whole microseconds, which is all that a column keeps."""
        return round(time.monotonic() + self._offset, 6)

    def set(self, database_time: float, asked_at: float) -> None:
        """Takes the time that a statement has just given. `asked_at` is on the steady clock."""
        answered_at = time.monotonic()
        least, most = database_time - answered_at, database_time - asked_at
        # An offset that a quicker round trip gave is the better one, while it still fits.
        if not least <= self._offset <= most:
            self._offset = least
        self._trusted_until = answered_at + _TRUSTED_SECONDS
