"""Reads what happened in a recording as a workload that can be run again, and as a tally."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple

from slotwise.recording.decode import Batch, Checkpoint
from slotwise.recording.narrator import name_of
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.scheduler import events
from slotwise.scheduler.events import Allocation, Event, Host, Job, RunningJob, Shape, Snapshot
from slotwise.sim.engine import queue_of, simulate
from slotwise.sim.tally import Tally
from slotwise.sim.workload import Clearance, Task, Workload

FALLBACK_RUN_MS = 60_000


@dataclass(frozen=True, slots=True)
class RecordedRun:
    workload: Workload
    tally: Tally
    """What happened; past the recording's end, what would have with no more arrivals."""
    assumptions: list[str]


def read_run(recording: Recording) -> RecordedRun:
    entries = recording.entries()
    first = next(entries)
    assert isinstance(first, Checkpoint)
    reader = _Reader(first, is_simulated=not recording.header.pool)
    for entry in entries:
        if isinstance(entry, Batch):
            reader.batch(entry)
        elif entry.restart:
            reader.restart(entry)
    assumptions = reader.assume_the_unknown()
    fixed = recording.header.fixed_sessions
    if reader.live:
        replay = Replay(recording, len(recording.segments) - 1)
        while replay.step():
            pass
        rest = Workload(_only(replay.core.snapshot(), reader.live), (), reader.now_ms, reader.live)
        simulate(replace(rest, cycles_ms=() if fixed else None), tally=reader.tally)
    cycles_ms = recording.cycle_times_ms if fixed else None
    workload = Workload(
        _only(first.snapshot, reader.present),
        reader.arrivals,
        first.time_ms,
        reader.present,
        reader.changes,
        cycles_ms,
        clearances=sorted(reader.clearances, key=lambda one: one.time_ms),
    )
    return RecordedRun(workload, reader.tally, assumptions)


def _only(snapshot: Snapshot, live: Mapping[str, Task]) -> Snapshot:
    """The snapshot without the jobs that a later try of their task has replaced.

    No job is lined up in it, as a simulation starts every job by a cycle.
    """
    return replace(
        snapshot,
        lined_up=(),
        pending=tuple(job for job in snapshot.pending if job.id in live),
        running=tuple(run for run in snapshot.running if run.job.id in live),
    )


class _Ending(NamedTuple):
    """How a task's latest job ended. What that meant shows only if the task comes back."""

    task: Task
    time_ms: int
    ran_ms: int | None
    """None if it was waiting."""
    finished: bool
    is_victim: bool
    """Whether the scheduler evicted it."""
    clearances: list[Clearance]
    """One for each of its hosts that was out of service."""


class _Reader:
    def __init__(self, first: Checkpoint, *, is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self.clearances: list[Clearance] = []
        self.now_ms = first.time_ms
        self.tally = Tally()
        self.live: dict[str, Task] = {}
        self.arrivals: list[Task] = []
        self.changes: list[tuple[int, Event]] = []
        self._farm = first.snapshot.farm
        self._hosts: dict[str, Host] = {}
        self._stopped: set[str] = set()
        self._used_ids: set[str] = set()
        self._started_ms: dict[str, int] = {}
        self._evicted_ms: dict[str, int] = {}
        self._tries: list[Task] = []
        self._latest_id: dict[tuple[str, int], str] = {}
        """The id of each task's latest job. This and `_endings` are keyed by `_identity`."""
        self._endings: dict[tuple[str, int], _Ending] = {}
        self._replaced: set[str] = set()
        """The jobs that still held room when their task was queued again."""
        self._allocations: dict[str, Allocation] = {}
        self._on_host: defaultdict[str, set[Task]] = defaultdict(set)
        self._cut_runs_ms: defaultdict[Task, list[int]] = defaultdict(list)
        """The lengths of the runs that evictions cut short."""
        self._graces: dict[Task, int] = {}
        self._timed: set[Task] = set()
        """The tasks whose run time is known."""
        self.restart(first)
        self.present = dict(self.live)
        self.arrivals.clear()
        self.changes.clear()

    def batch(self, batch: Batch) -> None:
        for time_ms, event in batch.events:
            self.now_ms = max(self.now_ms, time_ms)
            self._event(event)
        self.now_ms = max(self.now_ms, batch.time_ms)
        if batch.cycle:
            for job_id, allocation in batch.cycle.starts:
                self._start(job_id, allocation, self.now_ms)
            for eviction in batch.cycle.evictions:
                if eviction.victim_id in self._started_ms:
                    self._evicted_ms[eviction.victim_id] = self.now_ms
                    self.tally.evict(self.live[eviction.victim_id])

    def restart(self, checkpoint: Checkpoint) -> None:
        """Catches up with whatever changed while no backend was recording."""
        self.now_ms = max(self.now_ms, checkpoint.time_ms)
        state = checkpoint.snapshot
        for event in self._setting_changes(state):
            self._event(event)
        pending, running = {job.id for job in state.pending}, {run.job.id for run in state.running}
        for job_id in list(self.live):
            if job_id not in running and (job_id not in pending or job_id in self._started_ms):
                self._end(job_id, finished=False)
        for run in state.running:
            self._find_running(run)
        for job in state.pending:
            self._add(job)

    def _setting_changes(self, state: Snapshot) -> list[Event]:
        names, stopped = {host.name for host in state.hosts}, set(state.stopped_queues)
        return [
            *([events.FarmApplied(state.farm)] if state.farm != self._farm else []),
            *(events.SharedCountSet(*pair) for pair in sorted(state.shared_counts.items())),
            *(events.HostRemoved(name) for name in self._hosts if name not in names),
            *(events.HostSet(host) for host in state.hosts if self._hosts.get(host.name) != host),
            *map(events.QueueStopped, sorted(stopped - self._stopped)),
            *map(events.QueueResumed, sorted(self._stopped - stopped)),
        ]

    def _event(self, event: Event) -> None:
        match event:
            case events.JobAdded(job):
                return self._add(job)
            case events.JobEnded(job_id, finished, heir):
                self._end(job_id, finished=finished)
                # A job that a later try has replaced keeps its room until now.
                allocation = self._allocations.pop(job_id, None)
                return self._start(heir, allocation, self.now_ms) if heir and allocation else None
            case (
                events.MemberEnded()
                | events.JobRetimed()
                | events.JobsLinedUp()
                | events.JobReturned()
            ):
                return None
            case events.HostSet(host):
                self._hosts[host.name] = host
                self.tally.set_host(host.name, host, self.now_ms)
            case events.HostRemoved(name):
                self._hosts.pop(name, None)
                self.tally.set_host(name, None, self.now_ms)
            case events.FarmApplied(farm):
                self._farm = farm
            case events.QueueStopped(queue):
                self._stopped.add(queue)
            case events.QueueResumed(queue):
                self._stopped.discard(queue)
        return self.changes.append((self.now_ms, event))

    def _identity(self, job: Job) -> tuple[str, int]:
        """What the jobs of one task share. A scenario may give two tasks the same name."""
        return name_of(job), job.sequence if self._is_simulated else 0

    def _task_for(self, job: Job) -> Task:
        task = self.live.get(job.id) or self._arrive(job)
        if (job.shape, job.priority) != (task.job.shape, task.job.priority):
            task.job = replace(task.job, shape=job.shape, priority=job.priority)
        task.withdrawn_at_ms = None
        self.live[job.id] = task
        return task

    def _arrive(self, job: Job) -> Task:
        """The task behind a new job: a new one, one that was evicted, or a later try of one."""
        identity = self._identity(job)
        if (earlier_id := self._latest_id.get(identity)) in self.live:
            self._replaced.add(earlier_id)
            self._end(earlier_id, finished=False)
        self._latest_id[identity] = job.id
        ending = self._endings.pop(identity, None)
        if ending and self._take_back_evicted(ending, job):
            return ending.task
        unique_id = job.id if job.id not in self._used_ids else f"{job.id}/{len(self._used_ids)}"
        self._used_ids.add(unique_id)
        task = Task(replace(job, id=unique_id), self.now_ms, runs_ms=0)
        self._tries.append(task)
        if ending is None:
            self.arrivals.append(task)
            return task
        task.origin = ending.task.origin or ending.task
        if ending.ran_ms is None:
            ending.task.after_withdrawal = task
        else:
            ending.task.after_run = self.now_ms - ending.time_ms, task
        return task

    def _take_back_evicted(self, ending: _Ending, job: Job) -> bool:
        """Whether the task was evicted. Only the scheduler's evictions are recorded as such."""
        if ending.is_victim or ending.ran_ms is None or not ending.clearances:
            return ending.is_victim
        task = ending.task
        if ending.finished and job.queued_at_ms <= task.job.queued_at_ms:
            return False
        self.clearances += ending.clearances
        self.tally.evict(task)
        self._cut_short(task, ending.ran_ms)
        return True

    def _add(self, job: Job) -> None:
        if job.id not in self._started_ms and job.id not in self._replaced:
            self.tally.queue(self._task_for(job), job, queue_of(self._farm, job), self.now_ms)

    def _find_running(self, run: RunningJob) -> None:
        if run.job.id in self._replaced:
            return
        self._task_for(run.job)
        self._start(run.job.id, run.allocation, min(run.started_at_ms, self.now_ms))
        if run.evicted_for:
            self._evicted_ms.setdefault(run.job.id, self.now_ms)

    def _start(self, job_id: str, allocation: Allocation, started_ms: int) -> None:
        self._allocations[job_id] = allocation
        if task := self.live.get(job_id):
            self._started_ms.setdefault(job_id, started_ms)
            for share in allocation.hosts:
                self._on_host[share.host].add(task)
            self.tally.start(task, queue_of(self._farm, task.job), allocation, self.now_ms)

    def _end(self, job_id: str, *, finished: bool) -> None:
        task, now_ms = self.live.pop(job_id, None), self.now_ms
        if task is None:
            return
        self.tally.end(task, now_ms)
        started_ms = self._started_ms.pop(job_id, None)
        evicted_ms = self._evicted_ms.pop(job_id, None)
        ran_ms = None if started_ms is None else now_ms - started_ms
        is_victim = evicted_ms is not None and not finished
        if evicted_ms is not None:
            self._graces[task] = max(self._graces.get(task, 0), now_ms - evicted_ms)
        if ran_ms is None:
            task.withdrawn_at_ms = now_ms
        elif is_victim:
            self._cut_short(task, ran_ms)
            task.withdrawn_at_ms = now_ms
        else:
            self._time(task, ran_ms, finished=finished)
        self._endings[self._identity(task.job)] = _Ending(
            task, now_ms, ran_ms, finished, is_victim, self._leave_hosts(job_id, task)
        )

    def _leave_hosts(self, job_id: str, task: Task) -> list[Clearance]:
        allocation = self._allocations.get(job_id)
        names = [share.host for share in allocation.hosts] if allocation else []
        for name in names:
            self._on_host[name].discard(task)
        return [
            Clearance(self.now_ms, name, frozenset(self._on_host[name]))
            for name in names
            if not self._is_in_service(name)
        ]

    def _is_in_service(self, name: str) -> bool:
        host = self._hosts.get(name)
        if host is None or not host.accepting:
            return False
        return not any(one.start_ms <= self.now_ms < one.end_ms for one in host.windows)

    def _cut_short(self, task: Task, ran_ms: int) -> None:
        self._cut_runs_ms[task].append(ran_ms)
        self._timed.discard(task)
        task.runs_ms, task.finishes, task.resumes = max(self._cut_runs_ms[task]) + 1, True, False

    def _time(self, task: Task, ran_ms: int, *, finished: bool) -> None:
        """Notes a whole run. One far shorter than an earlier part must have taken up from it."""
        cut_runs_ms = self._cut_runs_ms.get(task, ())
        longest_ms = max(cut_runs_ms, default=-1)
        task.finishes, task.resumes = finished, 2 * ran_ms < longest_ms
        task.runs_ms = sum(cut_runs_ms) + ran_ms if task.resumes else max(ran_ms, longest_ms + 1)
        self._timed.add(task)

    def assume_the_unknown(self) -> list[str]:
        """Fills in the run times and graces that the recording never showed, and says how."""
        for job_id, started_ms in self._started_ms.items():
            task = self.live[job_id]
            task.runs_ms = max(task.runs_ms, self.now_ms - started_ms + 1)
        samples: dict[Shape | None, list[int]] = defaultdict(list)
        for task in self._timed:
            samples[task.job.shape].append(task.runs_ms)
            samples[None].append(task.runs_ms)
        medians = {shape: median_low(times) for shape, times in samples.items()}
        usual_grace_ms = median_low(self._graces.values()) if self._graces else 0
        bases: Counter[tuple[str, str]] = Counter()
        for task in reversed(self._tries):
            task.grace_ms = self._graces.get(task, usual_grace_ms)
            if later := task.after_withdrawal:
                # Had this try started, it would have done the work of the next.
                task.runs_ms = max(task.runs_ms, later.runs_ms)
                task.finishes, task.after_run = later.finishes, later.after_run
            elif task not in self._timed:
                basis, runs_ms = _estimate(task.job.shape, medians)
                task.runs_ms = max(task.runs_ms, runs_ms)
                has_left = task.withdrawn_at_ms is not None
                bases["left the queue unfinished" if has_left else "never finished", basis] += 1
        return [
            f"{count:,} task{'s' * (count > 1)} {fate} in the recording; assumed to run "
            f"for {basis}, or as long as seen if that is longer"
            for (fate, basis), count in reversed(bases.items())
        ]


def _estimate(shape: Shape, medians: dict[Shape | None, int]) -> tuple[str, int]:
    if shape in medians:
        return "the median time of like tasks", medians[shape]
    if shape.time_limit_ms:
        return "the time limit", shape.time_limit_ms
    if None in medians:
        return "the median time of all tasks", medians[None]
    return "one minute", FALLBACK_RUN_MS
