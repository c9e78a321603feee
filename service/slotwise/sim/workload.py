"""What a simulation runs: a starting state, arrivals with their run times, and changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.scheduler.events import Event, Job, Snapshot

MAX_TASKS = 2_000_000
MAX_HOSTS = 100_000


@dataclass(eq=False, slots=True)
class Task:
    """One piece of work. It stays the same task when it is evicted and queued as a new job."""

    job: Job
    at_ms: int
    runs_ms: int
    """How long the task runs, counted afresh from each start."""
    grace_ms: int = 0
    withdrawn_at_ms: int | None = None
    """When the task is cancelled, if it is waiting then."""
    finishes: bool = True
    """False if its run ends by being cancelled or lost."""
    resumes: bool = False
    """Whether it keeps its progress when evicted, so that `runs_ms` is the sum of its runs."""
    origin: "Task | None" = None
    """For a later try, the first one. All the tries count as that one task."""
    after_run: "tuple[int, Task] | None" = None
    """The try that follows its run, as a retry does, and the pause before that in milliseconds."""
    after_withdrawal: "Task | None" = None
    """The try that follows if it is withdrawn, as its next slice or its release from a hold."""


class Clearance(NamedTuple):
    """A moment at which a host that was going out of service lost its tasks."""

    time_ms: int
    host: str
    spared: frozenset[Task]
    """The tasks that were seen to run on there."""


@dataclass(frozen=True, slots=True)
class Workload:
    start: Snapshot
    arrivals: Sequence[Task]
    """In order of `at_ms`."""
    start_ms: int = 0
    present: Mapping[str, Task] = field(default_factory=dict)
    """The task behind each job of `start`, by job id."""
    changes: Sequence[tuple[int, Event]] = ()
    """The changes to hosts and configuration, in order of time."""
    cycles_ms: Sequence[int] | None = None
    """The times of the cycles. None runs one after each instant in which something happened."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many entries of a log were left out, by cause."""
    clearances: Sequence[Clearance] = ()
    """In order of time."""


def milliseconds(seconds: float | None) -> int:
    return round((seconds or 0) * 1000)
