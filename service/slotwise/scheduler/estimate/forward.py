"""Running a copy of the scheduler forward, with no more arrivals, until one job starts."""

import heapq
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from slotwise.scheduler.core import Core
from slotwise.scheduler.estimate.run_times import RunTimes
from slotwise.scheduler.events import Job, JobAdded, JobEnded, Snapshot
from slotwise.scheduler.model.decisions import Reason

MAX_CYCLES = 20_000
_STARTS_PER_CYCLE = 1000
_EXIT_MS = 1000
"""The time that a victim, or a job that is past its limit, is taken to need to exit."""
_CURED_BY_ENDS = frozenset({
    Reason.HOST_RESOURCES, Reason.SHARED_RESOURCE, Reason.LIMIT, Reason.TOPOLOGY, Reason.QUOTA,
    Reason.RESERVED, Reason.BEHIND, Reason.ARRAY_THROTTLE,
})  # fmt: skip
TOO_FAR = "too much work comes before it to look that far ahead"


class Estimate(NamedTuple):
    start_ms: int | None
    """None if it can't be known."""
    note: str
    """What it rests on, or why there is none. It names no other job or user."""


def estimate_start(
    snapshot: Snapshot,
    run_times: RunTimes,
    job_id: str,
    now_ms: int,
    is_out_of_time: Callable[[], bool] = lambda: False,
) -> Estimate:
    """When one of the snapshot's pending jobs would start."""
    future = _Future(snapshot, run_times, now_ms)
    for _ in range(MAX_CYCLES):
        if future.starts(job_id):
            return Estimate(future.now_ms, future.basis())
        if not future.advance():
            return Estimate(None, future.why_never(job_id))
        if is_out_of_time():
            break
    return Estimate(None, TOO_FAR)


class _Future:
    """A core whose jobs each end after their likely run time, or else at their time limit."""

    def __init__(self, snapshot: Snapshot, run_times: RunTimes, now_ms: int) -> None:
        self._core = Core.restore(replace(snapshot, lined_up=()))
        self._run_times, self.now_ms = run_times, now_ms
        self._ends: list[tuple[int, str]] = []
        self._victims: dict[str, Job] = {}
        self._endless: set[str] = set()
        """The running jobs with no time limit, and no like job to go by."""
        self._any_learned = self._any_by_limit = self._more = False
        for run in snapshot.running:
            if run.evicted_for:
                self._evict(run.job)
            else:
                self._run(run.job, run.started_at_ms)

    def _run(self, job: Job, started_ms: int) -> None:
        likely_ms = self._run_times.likely_ms(job.shape, self.now_ms - started_ms)
        if runs_ms := likely_ms or job.shape.time_limit_ms:
            self._any_learned |= bool(likely_ms)
            self._any_by_limit |= not likely_ms
            end_ms = started_ms + runs_ms
            end_ms = end_ms if end_ms > self.now_ms else self.now_ms + _EXIT_MS
            heapq.heappush(self._ends, (end_ms, job.id))
        else:
            self._endless.add(job.id)

    def _evict(self, job: Job) -> None:
        self._victims[job.id] = job
        self._endless.discard(job.id)
        heapq.heappush(self._ends, (self.now_ms + _EXIT_MS, job.id))

    def starts(self, job_id: str) -> bool:
        """Runs a cycle, and says whether that job started in it."""
        result = self._core.cycle(self.now_ms, max_starts=_STARTS_PER_CYCLE)
        if any(start.job.id == job_id for start in result.starts):
            return True
        self._more = result.more
        for start in result.starts:
            self._run(start.job, self.now_ms)
        for evict in result.evictions:
            self._evict(evict.victim)
        return False

    def advance(self) -> bool:
        """Goes on to the next moment at which something happens. False if nothing will."""
        if self._more:
            return True
        times_ms = [end_ms for end_ms, _ in self._ends[:1]]
        if (wake_ms := self._core.next_wake_ms()) is not None:
            times_ms.append(max(wake_ms, self.now_ms + 1))
        if not times_ms:
            return False
        now_ms = self.now_ms = min(times_ms)
        while self._ends and self._ends[0][0] <= now_ms:
            _, job_id = heapq.heappop(self._ends)
            self._core.apply(JobEnded(job_id), now_ms)
            if victim := self._victims.pop(job_id, None):
                again = replace(victim, id=f"{job_id}+", queued_at_ms=now_ms)
                self._core.apply(JobAdded(again), now_ms)
        return True

    def basis(self) -> str:
        sources = ["recent run times"] * self._any_learned + ["time limits"] * self._any_by_limit
        note = "if nothing new goes ahead of it"
        if sources:
            note = f"from {' and '.join(sources)}, {note}"
        if self._endless:
            note += "; sooner if tasks of unknown length end first"
        return note

    def why_never(self, job_id: str) -> str:
        why = self._core.fresh_reason_of(job_id, self.now_ms)
        if self._endless and (why is None or why.reason in _CURED_BY_ENDS):
            return "it waits for tasks that have no time limit, and no like task has run as long"
        return "waiting alone will not start it" + (f": {why.message}" if why else "")
