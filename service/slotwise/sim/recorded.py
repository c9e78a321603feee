"""Reads what happened in a recording as a workload that can be run again, and as a tally."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import median_low

from slotwise.recording.decode import Batch, Checkpoint
from slotwise.recording.narrator import name_of
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.scheduler import events
from slotwise.scheduler.events import Allocation, Event, Host, Job, RunningJob, Shape, Snapshot
from slotwise.sim.engine import queue_of, simulate
from slotwise.sim.tally import Tally
from slotwise.sim.workload import Task, Workload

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
    reader = _Reader(first)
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
        rest = Workload(replay.core.snapshot(), (), reader.now_ms, reader.live)
        simulate(replace(rest, cycles_ms=() if fixed else None), tally=reader.tally)
    cycles_ms = recording.cycle_times_ms if fixed else None
    workload = Workload(
        first.snapshot, reader.arrivals, first.time_ms, reader.present, reader.changes, cycles_ms
    )
    return RecordedRun(workload, reader.tally, assumptions)


class _Reader:
    def __init__(self, first: Checkpoint) -> None:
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
        self._victims: dict[str, Task] = {}
        """Those that have exited and are not queued again yet, by name."""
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
            case events.JobEnded(job_id, finished):
                return self._end(job_id, finished=finished)
            case events.MemberEnded() | events.JobRetimed():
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

    def _task_for(self, job: Job) -> Task:
        task = self.live.get(job.id) or self._victims.pop(name_of(job), None)
        if task is None:
            unique_id = (
                job.id if job.id not in self._used_ids else f"{job.id}/{len(self._used_ids)}"
            )
            self._used_ids.add(unique_id)
            task = Task(replace(job, id=unique_id), self.now_ms, runs_ms=0)
            self.arrivals.append(task)
        elif (job.shape, job.priority) != (task.job.shape, task.job.priority):
            task.job = replace(task.job, shape=job.shape, priority=job.priority)
        task.withdrawn_at_ms = None
        self.live[job.id] = task
        return task

    def _add(self, job: Job) -> None:
        if job.id not in self._started_ms:
            self.tally.queue(self._task_for(job), queue_of(self._farm, job), self.now_ms)

    def _find_running(self, run: RunningJob) -> None:
        self._task_for(run.job)
        self._start(run.job.id, run.allocation, min(run.started_at_ms, self.now_ms))
        if run.evicted_for:
            self._evicted_ms.setdefault(run.job.id, self.now_ms)

    def _start(self, job_id: str, allocation: Allocation, started_ms: int) -> None:
        if task := self.live.get(job_id):
            self._started_ms.setdefault(job_id, started_ms)
            self.tally.start(task, queue_of(self._farm, task.job), allocation, self.now_ms)

    def _end(self, job_id: str, *, finished: bool) -> None:
        task = self.live.pop(job_id, None)
        if task is None:
            return
        self.tally.end(task, self.now_ms)
        started_ms, evicted_ms = (
            self._started_ms.pop(job_id, None),
            self._evicted_ms.pop(job_id, None),
        )
        if evicted_ms is not None:
            self._graces[task] = max(self._graces.get(task, 0), self.now_ms - evicted_ms)
        if started_ms is None:
            task.withdrawn_at_ms = self.now_ms
        elif evicted_ms is None or finished:
            task.runs_ms, task.finishes = self.now_ms - started_ms, finished
            self._timed.add(task)
        else:
            task.runs_ms = max(task.runs_ms, self.now_ms - started_ms + 1)
            task.withdrawn_at_ms = self.now_ms
            self._victims[name_of(task.job)] = task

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
        bases: Counter[str] = Counter()
        for task in self.tally.tasks:
            task.grace_ms = self._graces.get(task, usual_grace_ms)
            if task not in self._timed:
                basis, runs_ms = _estimate(task.job.shape, medians)
                task.runs_ms = max(task.runs_ms, runs_ms)
                bases[basis] += 1
        return [
            f"{count:,} task{'s' * (count > 1)} never finished in the recording; assumed to run "
            f"for {basis}, or as long as seen if that is longer"
            for basis, count in bases.items()
        ]


def _estimate(shape: Shape, medians: dict[Shape | None, int]) -> tuple[str, int]:
    if shape in medians:
        return "the median time of like tasks", medians[shape]
    if shape.time_limit_ms:
        return "the time limit", shape.time_limit_ms
    if None in medians:
        return "the median time of all tasks", medians[None]
    return "one minute", FALLBACK_RUN_MS
