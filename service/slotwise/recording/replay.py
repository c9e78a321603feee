"""Runs a recording on a fresh core, and compares its decisions with the recorded ones."""

import contextlib
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from slotwise.common.errors import InputError, quoted
from slotwise.recording.decode import Batch, Checkpoint, Evicted, RecordedCycle, Started
from slotwise.recording.narrator import Line, Narrator, name_of
from slotwise.recording.reader import Recording
from slotwise.scheduler.core import SCHEDULER_VERSION, Core
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Allocation, Event, JobAdded, Snapshot
from slotwise.scheduler.model.trace import JobTrace


class Difference(NamedTuple):
    """Where a replay first departs from its recording. The fields are keys of `--json` output."""

    session: int
    """The number of the cycle."""
    time_ms: int
    recorded: str
    replayed: str


class Replay:
    """A position in a recording: just after cycle number `cycles`, which counts from 1.

    Where another version of the scheduler made the recording, the core is given the recorded
    decisions, and works out only the reasons. With `verify` it makes its own all the same.
    """

    def __init__(self, recording: Recording, segment: int = 0, *, verify: bool = False) -> None:
        self.recording, self._verify = recording, verify
        self.met_other_scheduler = False
        """Whether another version of the scheduler made any part that has been replayed."""
        self.difference: Difference | None = None
        """The first difference from the recording that has been met."""
        self.decisions = 0
        self._narrator: Narrator | None = None
        self._open(segment)

    def narrate(self, tell: Callable[[Line], None] | None) -> None:
        """Tells of everything that happens from here on; None stops that."""
        self._narrator = Narrator(tell) if tell else None
        if self._narrator:
            self._narrator.catch_up(self.core)

    def step(self, trace: Collection[str] = ()) -> CycleResult | None:
        """Runs the next cycle, tracing the tasks of these names. None at the end."""
        for entry in self._entries:
            with _refusing_nonsense(entry.time_ms):
                if isinstance(entry, Checkpoint):
                    self._checkpoint(entry)
                    continue
                for time_ms, event in entry.events:
                    self._apply(event, time_ms)
                if entry.cycle:
                    return self._cycle(entry, entry.cycle, trace)
        self._past_last_cycle = True
        return None

    def seek(self, cycle: int) -> None:
        """Goes to just after that cycle, in either direction; 0 is the start."""
        segment = self.recording.segment_before(cycle)
        skips_ahead = self.recording.segments[segment].cycles_before > self.cycles
        if cycle < self.cycles or self._past_last_cycle or skips_ahead:
            self._open(segment)
        while self.cycles < cycle and self.step():
            pass

    def rewind(self) -> None:
        """Goes back to the last snapshot, which is safe even from the middle of a cycle."""
        self._open(self.recording.segment_before(self.cycles))

    def next_change(self, task: str) -> int | None:
        """Runs on to the next cycle that leaves the task in another state, and gives its number.

        If the task only ends after the last cycle, that is one more than the last number.
        """
        before, running = self._state_of(task), True
        while running:
            running = self.step() is not None
            if self._state_of(task) != before:
                return self.cycles + (not running)
        return None

    def trace(self, task: str, cycle: int) -> JobTrace | None:
        """Runs that cycle with tracing on. None unless the task was pending in it."""
        self.seek(cycle - 1)
        result = self.step(trace=[task])
        return result.traces[0] if result and result.traces else None

    def _state_of(self, task: str) -> object:
        job_id = self.job_ids.get(task)
        view = self.core.job(job_id or "")
        return job_id, view and (view.running, view.why and view.why.reason)

    def _open(self, segment: int) -> None:
        self._entries = self.recording.entries(segment)
        self._past_last_cycle = False
        self.cycles = self.recording.segments[segment].cycles_before
        self.job_ids: dict[str, str] = {}
        """The latest job of each task seen so far, by the task's name."""
        first = next(self._entries)
        assert isinstance(first, Checkpoint)
        with _refusing_nonsense(first.time_ms):
            self._restore(first)

    def _restore(self, checkpoint: Checkpoint) -> None:
        snapshot, by_other = checkpoint.snapshot, checkpoint.scheduler_version != SCHEDULER_VERSION
        self.met_other_scheduler |= by_other
        self._follows = by_other and not self._verify
        self.core = Core.restore(snapshot)
        self.now_ms = checkpoint.time_ms
        for job in itertools.chain((run.job for run in snapshot.running), snapshot.pending):
            self.job_ids[name_of(job)] = job.id
        if self._narrator:
            self._narrator.catch_up(self.core)

    def _checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.restart or self._follows:
            self._restore(checkpoint)
            return
        recorded, replayed = _parts(checkpoint.snapshot), _parts(self.core.snapshot())
        for part in (part for part in recorded if recorded[part] != replayed[part]):
            self._differ(f"a snapshot of the {part}", f"reaches other {part}")
            self._restore(checkpoint)
            return

    def _apply(self, event: Event, time_ms: int) -> None:
        self.now_ms = time_ms
        self.core.apply(event, time_ms)
        if isinstance(event, JobAdded):
            self.job_ids[name_of(event.job)] = event.job.id
        if self._narrator:
            self._narrator.event(self.core, event, time_ms)

    def _cycle(self, batch: Batch, recorded: RecordedCycle, trace: Collection[str]) -> CycleResult:
        self.now_ms = batch.time_ms
        traced = [self.job_ids[task] for task in trace if task in self.job_ids]
        if self._follows:
            result = self.core.follow(self.now_ms, recorded.starts, recorded.evictions, traced)
        else:
            result = self.core.cycle(
                self.now_ms, max_starts=recorded.max_starts, cuts=recorded.cuts, trace=traced
            )
        self.cycles += 1
        self.decisions += len(recorded.starts) + len(recorded.evictions)
        replayed: list[Started | Evicted] = [
            *(Started(start.job.id, _bare(start.allocation)) for start in result.starts),
            *(Evicted(one.victim.id, one.for_job.id, one.action) for one in result.evictions),
        ]
        expected: list[Started | Evicted] = [*recorded.starts, *recorded.evictions]
        for before, now in itertools.zip_longest(expected, replayed):
            if before != now:
                self._differ(self._describe(before), self._describe(now))
                break
        if self._narrator:
            self._narrator.cycle(self.core, result, self.now_ms)
        return result

    def _differ(self, recorded: str, replayed: str) -> None:
        if self.difference is None:
            self.difference = Difference(self.cycles, self.now_ms, recorded, replayed)

    def _describe(self, decision: Started | Evicted | None) -> str:
        def name(job_id: str) -> str:
            view = self.core.job(job_id)
            return name_of(view.job) if view else f"unknown job {job_id}"

        if decision is None:
            return "no further decision"
        if isinstance(decision, Evicted):
            return f"{decision.action} {name(decision.victim_id)} for {name(decision.for_id)}"
        parts = [
            f"{share.host} {dict(share.records)}"
            + (f" {dict(share.devices)}" * bool(share.devices))
            for share in decision.allocation.hosts
        ]
        shared = f" with {dict(decision.allocation.shared)}" if decision.allocation.shared else ""
        return f"start {name(decision.job_id)} on {', '.join(parts)}{shared}"


@contextlib.contextmanager
def _refusing_nonsense(time_ms: int) -> Iterator[None]:
    """Turns the core's errors into `InputError`, as a file can hold what no backend would send."""
    try:
        yield
    except (ValueError, OverflowError, LookupError, TypeError) as error:
        cause = quoted(error, 200)
        raise InputError(f"the recording can't be replayed at {time_ms} ms: {cause}") from error


def _bare(allocation: Allocation) -> Allocation:
    return replace(allocation, annotations=()) if allocation.annotations else allocation


def _parts(snapshot: Snapshot) -> dict[str, object]:
    """Its fields in a form that compares equal whatever their order."""
    return {
        "settings": (snapshot.farm, set(snapshot.stopped_queues), dict(snapshot.shared_counts)),
        "hosts": {host.name: host for host in snapshot.hosts},
        "pending tasks": (set(snapshot.pending), set(snapshot.lined_up)),
        "running tasks": {
            replace(run, allocation=_bare(run.allocation)) for run in snapshot.running
        },
        "usage figures": json.loads(json.dumps(dict(snapshot.memory))),
    }
