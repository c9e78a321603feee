"""The rows of the `task_to_run` table, which hold all that can change about unfinished tasks.

Times are seconds since the epoch, on the database's clock.
"""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from itertools import compress
from operator import attrgetter
from typing import Any

import orjson
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import ARRAY, JSON

from slotwise.db.schema.tasks import task_to_run
from slotwise.db.statements import columns_sql
from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt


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
    TIME_LIMIT = "time_limit"


UNFINISHED = frozenset({TaskState.WAITING, TaskState.PENDING, TaskState.RUNNING})

UNMADE = "UNMADE"
"""In an array's counts, the elements that have no row yet."""

Contents = tuple[tuple[Any, ...], bytes | None, bytes | None]
"""A copy of a row that nothing can alter: its values, its lists and mappings as JSON, and its
serialised claims. An array's is all JSON. `row_from` makes a row of it again."""


@dataclass(slots=True)
class _Unfinished:
    """The fields that a task and an array have in common."""

    key: int
    state: str
    user_name: str
    pool: str
    queue: str
    """The queue of the farm file that it is in."""
    priority: int
    queue_alias: str | None = None
    """The queue name that the user gave, if their namespace maps that name to `queue`."""
    queued_at: float | None = None
    held: bool = False
    blocked: bool = False
    """Whether it still waits for the tasks that it depends on."""
    watched: bool = False
    """Whether another task depends on it."""
    start_watched: bool = False
    """Whether another task may be waiting for it to start."""
    cancel_requested: bool = False
    cancel_forced: bool = False
    """Whether a cancel took away the command's grace."""
    skip_reason: str | None = None
    changes: dict[str, int] | None = None
    """A count for each `ArraySetting`. An array counts how often the setting was changed. An
    element that was changed by itself notes that count, and keeps its own value until it rises."""
    time_limit_ms: int | None = None
    """Set by a move, in place of the time limit that it was submitted with."""
    suspended: int = 0
    """How many of its commands are suspended: at most one, unless it is an array."""

    @property
    def given_queue(self) -> str:
        return self.queue_alias or self.queue

    @property
    def settings(self) -> dict[ArraySetting, object]:
        return {
            ArraySetting.HELD: self.held,
            ArraySetting.QUEUE: self.given_queue,
            ArraySetting.PRIORITY: self.priority,
            ArraySetting.TIME_LIMIT: self.time_limit_ms,
        }

    def set_queue(self, given: str, queue: str) -> None:
        self.queue, self.queue_alias = queue, None if given == queue else given

    def newer_settings(self, head: "LiveRow") -> set[str]:
        """The settings that were changed on its array later than on itself."""
        own = self.changes or {}
        return {name for name, count in (head.changes or {}).items() if count > own.get(name, 0)}

    def inherit(self, head: "LiveRow") -> None:
        """Takes each of its array's newer settings."""
        newer = self.newer_settings(head)
        if ArraySetting.HELD in newer:
            self.held = head.held
        if ArraySetting.QUEUE in newer:
            self.set_queue(head.given_queue, head.queue)
        if ArraySetting.PRIORITY in newer:
            self.priority = head.priority
        if ArraySetting.TIME_LIMIT in newer:
            self.time_limit_ms = head.time_limit_ms


@dataclass(slots=True)
class ToRun(_Unfinished):
    """The TaskToRun row of one command: a plain task, or an element of an array."""

    to_run_id: int = 0
    """The number of the current try, by which news of an earlier try is recognised."""
    slice_index: int = 0
    reservation_id: str | None = None
    secret: str | None = None
    expires_at: float | None = None
    attempts: int = 0
    retries_used: int = 0
    resubmits: int = 0
    """How often a bot has failed this slice before the command could start."""
    backoffs: int = 0
    avoid_bots: list[str] | None = None
    claims: Claims | None = None

    @property
    def reapable(self) -> bool:
        """Whether a bot may claim it."""
        return self.state == TaskState.PENDING and self.reservation_id is not None

    def to_row(self) -> dict[str, object]:
        row = _without_zeros(_TO_RUN_FIELDS, _to_run_values(self))
        if self.claims is not None:
            row["claims"] = self.claims.SerializeToString()
            if self.state == TaskState.RUNNING:
                row["bots"] = bots_of(self.claims.attempt)
        return row

    def contents(self) -> Contents:
        """A value that differs after any change to the row, however deep."""
        claims = None if self.claims is None else self.claims.SerializeToString()
        # Most rows have no list or mapping, and their values need no copying.
        containers = _to_run_containers(self)
        copied = _to_json(containers) if any(containers) else None
        return _to_run_values(self), copied, claims


@dataclass(slots=True)
class ArrayRow(_Unfinished):
    """The row of a whole array. It counts the elements, and holds the settings they inherit."""

    array_counts: dict[str, int] = field(default_factory=dict)
    """The number of elements in each state, and of those that are `UNMADE`. In an
    `UnlockedChange` only the latter is exact, and `state` may lag too."""
    begin_told: bool | None = None
    """Whether the notice of its first element's start has been queued."""

    @property
    def state_of_unmade(self) -> TaskState:
        return TaskState.WAITING if self.held or self.blocked else TaskState.PENDING

    def element(self, key: int, state: str) -> ToRun:
        """A new row for one of its elements."""
        row = ToRun(key, state, self.user_name, self.pool, self.queue, self.priority)
        row.held, row.blocked, row.queue_alias = self.held, self.blocked, self.queue_alias
        row.time_limit_ms = self.time_limit_ms
        return row

    def to_row(self) -> dict[str, object]:
        return _without_zeros(_ARRAY_FIELDS, _array_values(self))

    def contents(self) -> Contents:
        return (), _to_json(_array_values(self)), None

    def count(self, state: str, difference: int) -> None:
        self.array_counts[state] = self.array_counts.get(state, 0) + difference

    def sum_up(self) -> bool:
        """Sets its state from those of its elements. Gives False if they have all ended."""
        counts = self.array_counts = {s: n for s, n in self.array_counts.items() if n}
        if TaskState.RUNNING in counts:
            self.state = TaskState.RUNNING
        elif TaskState.PENDING in counts:
            self.state = TaskState.PENDING
        elif UNMADE in counts:
            self.state = self.state_of_unmade
        elif TaskState.WAITING in counts:
            self.state = TaskState.WAITING
        else:
            return False
        return True


LiveRow = ToRun | ArrayRow
"""The row of anything that has not ended."""

_TO_RUN_FIELDS = [one.name for one in fields(ToRun) if one.name != "claims"]
_ARRAY_FIELDS = [one.name for one in fields(ArrayRow)]
_to_run_values, _array_values = attrgetter(*_TO_RUN_FIELDS), attrgetter(*_ARRAY_FIELDS)
_CONTAINERS = [
    name for name in _TO_RUN_FIELDS if isinstance(task_to_run.c[name].type, ARRAY | JSON)
]
_to_run_containers = attrgetter(*_CONTAINERS)


def _to_json(values: object) -> bytes:
    # orjson's own result keeps a buffer of some KiB, which is too much to cache.
    return bytes(memoryview(orjson.dumps(values, option=orjson.OPT_NON_STR_KEYS)))


def _without_zeros(names: list[str], values: tuple[object, ...]) -> dict[str, object]:
    """Most fields are zero, and a column that is left out gets its default."""
    return dict(zip(compress(names, values), filter(None, values), strict=True))


def row_from(contents: Contents) -> LiveRow:
    values, copied, claims = contents
    if not values:
        return ArrayRow(*orjson.loads(copied or b""))
    row = ToRun(*values)
    if copied:
        for name, container in zip(_CONTAINERS, orjson.loads(copied), strict=True):
            setattr(row, name, container)
    if claims is not None:
        row.claims = Claims.FromString(claims)
    return row


def record_with(*extra_columns: str) -> Callable[..., Any]:
    """The row type of a query that selects `LIVE_COLUMNS` and these. See `live_row`."""
    return namedtuple("Record", [*task_to_run.c.keys(), *extra_columns])


LIVE_COLUMNS = columns_sql(task_to_run, record_with())


def live_row(record: Any) -> LiveRow:
    if record.array_counts is not None:
        return ArrayRow(*_array_values(record))
    row = ToRun(*_to_run_values(record))
    if record.claims is not None:
        row.claims = Claims.FromString(record.claims)
    return row


def bots_of(attempt: Attempt) -> list[str]:
    hosts = attempt.allocation.hosts
    # A claim names the attempt's bot after its first host.
    return [share.host for share in hosts] if len(hosts) > 1 else [attempt.bot]


def is_running(row: LiveRow) -> bool:
    """Whether the row has a command that runs, which an array's own row never has."""
    return row.state == TaskState.RUNNING and isinstance(row, ToRun)


def is_suspended(row: LiveRow) -> bool:
    """Whether a task is suspended, or all of an array's running elements are."""
    running = row.array_counts.get(TaskState.RUNNING) if isinstance(row, ArrayRow) else 1
    return row.suspended == running


def unmade(row: LiveRow | None) -> int:
    """The number of an array's elements that have no row yet. It is zero for anything else."""
    return row.array_counts.get(UNMADE, 0) if isinstance(row, ArrayRow) else 0


def seconds_of(time: Timestamp | Duration) -> float:
    """Several times faster than protobuf's own conversions, which check the range first."""
    return time.seconds + time.nanos / 1e9


def set_time(timestamp: Timestamp, seconds: float) -> None:
    """Rounds to a microsecond, as the database does, so a time is the same once it is stored."""
    timestamp.seconds, timestamp.nanos = divmod(round(seconds * 1e6) * 1000, 10**9)
