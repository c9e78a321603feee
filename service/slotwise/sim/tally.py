"""Keeps the account of a run, simulated or recorded, and works out its figures."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.events import Allocation, Host, Job
from slotwise.sim.workload import Task

SLOWDOWN_BOUND_MS = 10_000


@dataclass(slots=True)
class TaskTally:
    """The waits and runs of one task."""

    queue: str
    user: str
    since_ms: int
    counted: bool = True
    """False for a task that was running at the start, whose wait is not known."""
    state: str = "pending"
    """`pending`, `running` or `over`."""
    begin_ms: int = 0
    """Its begin time, before which it is pending but not waiting."""
    started: bool = False
    slots: int = 0
    waited_ms: int = 0
    """All the time it spent pending before a start, after evictions too."""
    withdrawn_wait_ms: int = 0
    """The waits that ended with no start. They count if a later try starts."""
    ran_ms: int = 0
    """The length of the task's latest run."""
    slot_ms: int = 0
    evictions: int = 0
    obstacle: str = ""
    """Why it still waited when nothing more could happen."""
    given_queue: str = ""
    """The name that it last asked for, which the farm file maps to `queue`."""

    @property
    def is_served(self) -> bool:
        """False if it never started, or was left waiting for good after an eviction."""
        return self.started and self.state != "pending"

    @property
    def bounded_slowdown(self) -> float:
        return max(1.0, (self.waited_ms + self.ran_ms) / max(self.ran_ms, SLOWDOWN_BOUND_MS))


class Level(NamedTuple):
    """How things stand from `time_ms` until the next level."""

    time_ms: int
    capacity: int
    busy: int
    pending: int


@dataclass(frozen=True, slots=True)
class Figures:
    """The summary of a run. Waits are in seconds, over the tasks that started; None if none did."""

    tasks: int
    started: int
    never_started: int
    """This also counts a task that was evicted and left waiting for good."""
    mean_wait: float | None
    max_wait: float | None
    mean_bounded_slowdown: float | None
    utilization: float
    """The share of all slots in use, from the first arrival until the last task's end."""
    evictions: int


class Tally:
    """What happened to each task in a run. Telling it the same state twice changes nothing."""

    def __init__(self) -> None:
        self.tasks: dict[Task, TaskTally] = {}
        self._levels: list[Level] = []
        self._host_slots: dict[str, int] = {}
        self._capacity = self._busy = self._pending = 0
        self._first_ms: int | None = None
        self._last_ms = 0

    def set_host(self, name: str, host: Host | None, now_ms: int) -> None:
        slots = host.resources.get(SLOTS, 0) if host else 0
        self._capacity += slots - self._host_slots.get(name, 0)
        self._host_slots[name] = slots
        self._mark(now_ms)

    def queue(self, task: Task, job: Job, queue: str, now_ms: int) -> None:
        entry = self._enter(task, queue, now_ms, counted=True)
        entry.queue, entry.given_queue = queue, job.shape.queue
        entry.begin_ms = 0 if job.backoffs else job.not_before_ms
        if entry.state != "pending":
            self._move(entry, "pending", now_ms)

    def start(self, task: Task, queue: str, allocation: Allocation, now_ms: int) -> None:
        entry = self._enter(task, queue, now_ms, counted=False)
        if entry.state != "running":
            entry.slots = allocation.slots
            entry.started = True
            self._move(entry, "running", now_ms)

    def evict(self, task: Task) -> None:
        self.entry(task).evictions += 1

    def end(self, task: Task, now_ms: int) -> None:
        self._move(self.entry(task), "over", now_ms)

    def entry(self, task: Task) -> TaskTally:
        return self.tasks[task.origin or task]

    def _enter(self, task: Task, queue: str, now_ms: int, *, counted: bool) -> TaskTally:
        first = task.origin or task
        if first not in self.tasks:
            self.tasks[first] = TaskTally(queue, task.job.shape.user, now_ms, counted, "over")
        return self.tasks[first]

    def levels(self) -> list[Level]:
        """The farm's load over time, from the first arrival until the last task's end."""
        first_ms = self._first_ms or 0
        return [level for level in self._levels if first_ms <= level.time_ms <= self._last_ms]

    def figures(self) -> Figures:
        return figures_of(list(self.tasks.values()), self.capacity_ms())

    def figures_by(self, key: Callable[[TaskTally], str]) -> dict[str, Figures]:
        capacity_ms = self.capacity_ms()
        groups = defaultdict(list)
        for entry in self.tasks.values():
            groups[key(entry)].append(entry)
        return {name: figures_of(groups[name], capacity_ms) for name in sorted(groups)}

    def capacity_ms(self) -> int:
        """The farm's slots, multiplied by the time for which it had them."""
        steps = itertools.pairwise(self.levels())
        # A removed host's tasks run on, so what is busy counts as capacity too.
        return sum(max(a.capacity, a.busy) * (b.time_ms - a.time_ms) for a, b in steps)

    def _move(self, entry: TaskTally, state: str, now_ms: int) -> None:
        elapsed_ms = now_ms - entry.since_ms
        if entry.state == "pending":
            self._pending -= 1
            entry.withdrawn_wait_ms += max(0, min(elapsed_ms, now_ms - entry.begin_ms))
            if state == "running":
                entry.waited_ms += entry.withdrawn_wait_ms
                entry.withdrawn_wait_ms = 0
        elif entry.state == "running":
            self._busy -= entry.slots
            entry.ran_ms = elapsed_ms
            entry.slot_ms += entry.slots * elapsed_ms
        self._pending += state == "pending"
        self._busy += entry.slots if state == "running" else 0
        entry.state, entry.since_ms = state, now_ms
        if self._first_ms is None:
            self._first_ms = now_ms
        self._last_ms = now_ms
        self._mark(now_ms)

    def _mark(self, now_ms: int) -> None:
        if self._levels and self._levels[-1].time_ms == now_ms:
            self._levels.pop()
        self._levels.append(Level(now_ms, self._capacity, self._busy, self._pending))


def figures_of(
    tasks: Sequence[TaskTally], capacity_ms: int, timed: Sequence[TaskTally] | None = None
) -> Figures:
    """Waits and slowdown are those of `timed`, or by default of all the tasks that started."""
    started = [entry for entry in tasks if entry.counted and entry.started]
    timed = started if timed is None else timed
    waits = [entry.waited_ms / 1000 for entry in timed]
    return Figures(
        tasks=sum(entry.counted for entry in tasks),
        started=len(started),
        never_started=sum(entry.counted and not entry.is_served for entry in tasks),
        mean_wait=fmean(waits) if waits else None,
        max_wait=max(waits, default=None),
        mean_bounded_slowdown=fmean(entry.bounded_slowdown for entry in timed) if waits else None,
        utilization=sum(entry.slot_ms for entry in tasks) / (capacity_ms or 1),
        evictions=sum(entry.evictions for entry in tasks),
    )
