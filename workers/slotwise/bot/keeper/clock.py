"""The clock that a command's time limit counts by."""

import time
from typing import TYPE_CHECKING

from slotwise.bot.keeper.task_view import seconds

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

NEVER = float("inf")


class CommandClock:
    """The clock reads the seconds that a command has run, not counting its suspensions."""

    def __init__(self, task: "Task") -> None:
        self.limit = seconds(task.time_limit) or NEVER
        self._warning = task.warning_signal
        self._is_warned, self._overtime = True, 0.0
        if task.HasField("warning_signal"):
            self._is_warned = not self._warning.name
            self._overtime = seconds(self._warning.overtime)
        self._zero = time.monotonic()
        self._stopped_at: float | None = None

    def now(self) -> float:
        return time.monotonic() - self._zero if self._stopped_at is None else self._stopped_at

    def seconds_until(self, reading: float) -> float:
        return NEVER if self.is_suspended else reading - self.now()

    @property
    def is_suspended(self) -> bool:
        return self._stopped_at is not None

    def set_suspended(self, suspended: bool) -> None:
        now = self.now()
        self._zero, self._stopped_at = time.monotonic() - now, now if suspended else None

    def set_limit(self, limit: float) -> None:
        """A command that was warned is warned again, if the new limit leaves time for that."""
        self.limit = limit
        if self._warning.name and limit - seconds(self._warning.before) > self.now():
            self._is_warned = False

    @property
    def warn_at(self) -> float:
        return NEVER if self._is_warned else self.limit - seconds(self._warning.before)

    def note_warning(self) -> None:
        self._is_warned = True

    @property
    def terminate_at(self) -> float:
        return self.limit + self._overtime

    @property
    def is_in_overtime(self) -> bool:
        return self.terminate_at > self.limit and self.now() >= self.limit
