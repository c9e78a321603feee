"""Runs a workload on the scheduler core, with a virtual clock."""

import heapq
import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from slotwise.farmfile.model import Farm
from slotwise.recording import frames
from slotwise.recording.narrator import Line, Narrator
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import (
    Event,
    HostRemoved,
    HostSet,
    Job,
    JobAdded,
    JobEnded,
    RunningJob,
)
from slotwise.sim.tally import Tally
from slotwise.sim.workload import Clearance, Task, Workload

_INSTANTS_BETWEEN_REPORTS = 500
_MAX_IDLE_WAKES = 1000


class _Timer(NamedTuple):
    time_ms: int
    order: int
    action: str
    """`finish`, `exit` (a victim's grace is over) or `withdraw`."""
    job: Job


def simulate(
    workload: Workload,
    *,
    tell: Callable[[Line], None] | None = None,
    record: Callable[[bytes], object] | None = None,
    progress: Callable[[int], None] | None = None,
    tally: Tally | None = None,
    cache: bool = True,
) -> Tally:
    """Runs until nothing more can happen.

    `tell` gets each start, pend, eviction and end; `record` the bytes of a recording; `progress`
    the number of tasks that are over. `tally` carries on the account of an earlier run.
    """
    tally = tally or Tally()
    engine = _Engine(workload, Core.restore(workload.start, cache=cache), tally, tell, bool(record))
    if record:
        record(frames.header("", fixed_sessions=workload.cycles_ms is not None))
    running = True
    while running:
        running = all(engine.advance() for _ in range(_INSTANTS_BETWEEN_REPORTS))
        if record and engine.recorder:
            record(b"".join(chunk.data for chunk in engine.recorder.take()))
        if progress:
            progress(engine.tasks_over)
    engine.note_stranded()
    if record:
        record(frames.end_mark())
    return tally


def queue_of(farm: Farm, job: Job) -> str:
    return farm.cluster_queue(job.shape.namespace, job.shape.queue) or job.shape.queue


class _Engine:
    def __init__(
        self,
        workload: Workload,
        core: Core,
        tally: Tally,
        tell: Callable[[Line], None] | None,
        recording: bool,
    ) -> None:
        self._core = core
        self._tally = tally
        self._now_ms = workload.start_ms
        self._narrator = Narrator(tell) if tell else None
        self.recorder = Recorder(core, self._now_ms, segment_age_ms=None) if recording else None
        self._driver = self.recorder or core
        self._arrivals = deque(workload.arrivals)
        self._changes = deque(workload.changes)
        self._cycles_ms = None if workload.cycles_ms is None else deque(workload.cycles_ms)
        self._tasks = dict(workload.present)
        self._clearances = deque(workload.clearances)
        self._later_tries: list[tuple[int, int, Task, Job]] = []
        self._on_host: defaultdict[str, dict[str, RunningJob]] = defaultdict(dict)
        """By host, the jobs started there that a clearance could evict, unless they have ended."""
        self._done_ms: Counter[Task] = Counter()
        """The progress of each task that resumes."""
        self._started_ms: dict[str, int] = {}
        """When each running job of such a task started."""
        self._exiting: set[str] = set()
        self._waiting: set[str] = set()
        self._timers: list[_Timer] = []
        self._order = itertools.count()
        self._cycle_due = bool(workload.start.pending)
        self._idle_wakes = 0
        self.tasks_over = 0
        for host in workload.start.hosts:
            tally.set_host(host.name, host, self._now_ms)
        for job in workload.start.pending:
            self._wait(job)
        for run in workload.start.running:
            self._run(run)
        if self._narrator:
            self._narrator.catch_up(core)

    def advance(self) -> bool:
        """Deals with the next instant: ends, then changes, then arrivals, then a cycle."""
        time_ms = self._next_time_ms()
        if time_ms is None:
            return False
        now_ms = self._now_ms = max(self._now_ms, time_ms)
        while self._timers and self._timers[0].time_ms <= now_ms:
            self._fire(heapq.heappop(self._timers))
        while self._changes and self._changes[0][0] <= now_ms:
            self._change(self._changes.popleft()[1])
        while self._clearances and self._clearances[0].time_ms <= now_ms:
            self._clear(self._clearances.popleft())
        while self._later_tries and self._later_tries[0][0] <= now_ms:
            self._add(*heapq.heappop(self._later_tries)[2:])
        while self._arrivals and self._arrivals[0].at_ms <= now_ms:
            task = self._arrivals.popleft()
            self._add(task, task.job)
        if self._cycles_ms is None:
            self._cycle()
        elif self._cycles_ms and self._cycles_ms[0] <= now_ms:
            self._cycles_ms.popleft()
            self._cycle()
        return True

    def note_stranded(self) -> None:
        """Tells the tally why each task that is still waiting can't start."""
        for job_id in self._waiting:
            if why := self._core.reason_of(job_id):
                self._tally.entry(self._tasks[job_id]).obstacle = why.message

    def _next_time_ms(self) -> int | None:
        while self._timers and self._is_stale(self._timers[0]):
            heapq.heappop(self._timers)
        times = []
        if self._timers:
            times.append(self._timers[0].time_ms)
        for upcoming in (self._changes, self._clearances, self._later_tries):
            if upcoming:
                times.append(upcoming[0][0])
        if self._arrivals:
            times.append(self._arrivals[0].at_ms)
        if self._cycles_ms:
            times.append(self._cycles_ms[0])
        elif self._cycles_ms is None:
            # A plugin may ask to be woken for ever; with nothing else to come, that has to end.
            self._idle_wakes = 0 if times else self._idle_wakes + 1
            wake_ms = self._core.next_wake_ms()
            if self._cycle_due:
                times.append(self._now_ms)
            elif wake_ms is not None and self._idle_wakes < _MAX_IDLE_WAKES:
                times.append(max(wake_ms, self._now_ms + 1))
        return min(times, default=None)

    def _cycle(self) -> None:
        result = self._driver.cycle(self._now_ms)
        self._cycle_due = result.more
        for error in result.errors.values():
            logging.getLogger(__name__).error("scheduling a task raised an error", exc_info=error)
        for start in result.starts:
            self._run(RunningJob(start.job, start.allocation, self._now_ms))
        for evict in result.evictions:
            task = self._tasks[evict.victim.id]
            self._tally.evict(task)
            self._exiting.add(evict.victim.id)
            self._set_timer(self._now_ms + task.grace_ms, "exit", evict.victim)
        if self._narrator:
            self._narrator.cycle(self._core, result, self._now_ms)

    def _add(self, task: Task, job: Job) -> None:
        self._tasks[job.id] = task
        self._apply(JobAdded(job))
        self._wait(job)

    def _wait(self, job: Job) -> None:
        task = self._tasks[job.id]
        self._waiting.add(job.id)
        self._tally.queue(task, job, queue_of(self._core.farm, job), self._now_ms)
        if task.withdrawn_at_ms is not None and task.withdrawn_at_ms >= self._now_ms:
            self._set_timer(task.withdrawn_at_ms, "withdraw", job)

    def _run(self, run: RunningJob) -> None:
        job, task = run.job, self._tasks[run.job.id]
        self._waiting.discard(job.id)
        self._tally.start(task, queue_of(self._core.farm, job), run.allocation, self._now_ms)
        left_ms = task.runs_ms
        if task.resumes:
            left_ms -= self._done_ms[task]
            self._started_ms[job.id] = run.started_at_ms
        self._set_timer(run.started_at_ms + left_ms, "finish", job)
        for share in run.allocation.hosts if self._clearances else ():
            self._on_host[share.host][job.id] = run
        if run.evicted_for:
            self._exiting.add(job.id)
            self._set_timer(self._now_ms + task.grace_ms, "exit", job)

    def _set_timer(self, time_ms: int, action: str, job: Job) -> None:
        heapq.heappush(self._timers, _Timer(time_ms, next(self._order), action, job))

    def _is_stale(self, timer: _Timer) -> bool:
        return timer.job.id not in (self._waiting if timer.action == "withdraw" else self._tasks)

    def _fire(self, timer: _Timer) -> None:
        if not self._is_stale(timer):
            self._end(timer.job, timer.action)

    def _end(self, job: Job, action: str) -> None:
        task, now_ms = self._tasks.pop(job.id), self._now_ms
        self._waiting.discard(job.id)
        self._exiting.discard(job.id)
        self._apply(JobEnded(job.id, finished=action == "finish" and task.finishes))
        if task.resumes:
            self._done_ms[task] += now_ms - self._started_ms.pop(job.id, now_ms)
        if action == "exit":
            self._add(task, replace(job, id=f"{job.id}+", queued_at_ms=now_ms))
            return
        self._tally.end(task, now_ms)
        if action == "finish" and task.after_run:
            pause_ms, later = task.after_run
            self._try_again(task, later, now_ms + pause_ms)
        elif action == "withdraw" and task.after_withdrawal:
            self._try_again(task, task.after_withdrawal, task.after_withdrawal.at_ms)
        else:
            self.tasks_over += 1

    def _try_again(self, task: Task, later: Task, time_ms: int) -> None:
        keeps_its_place = later.job.queued_at_ms <= task.job.queued_at_ms
        job = later.job if keeps_its_place else replace(later.job, queued_at_ms=time_ms)
        heapq.heappush(self._later_tries, (time_ms, next(self._order), later, job))

    def _clear(self, clearance: Clearance) -> None:
        for job_id, run in self._on_host.pop(clearance.host, {}).items():
            task = self._tasks.get(job_id)
            if task in clearance.spared:
                self._on_host[clearance.host][job_id] = run
            elif task and job_id not in self._exiting:
                self._tally.evict(task)
                self._end(run.job, "exit")

    def _change(self, event: Event) -> None:
        self._apply(event)
        if isinstance(event, HostSet):
            self._tally.set_host(event.host.name, event.host, self._now_ms)
        elif isinstance(event, HostRemoved):
            self._tally.set_host(event.name, None, self._now_ms)

    def _apply(self, event: Event) -> None:
        self._driver.apply(event, self._now_ms)
        if self._narrator:
            self._narrator.event(self._core, event, self._now_ms)
