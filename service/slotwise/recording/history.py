"""Answers `why` for the past, by replaying the stored recording.

`stored` is the recorder's chunks joined together, from one that starts a segment. These calls use
the CPU for up to `max_seconds`, so a server runs them off its event loop.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from slotwise.common.errors import InputError
from slotwise.recording.decode import Checkpoint
from slotwise.recording.narrator import name_of
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.scheduler.events import Job, JobAdded, JobEnded, Shape
from slotwise.scheduler.model.decisions import Reason, Why
from slotwise.scheduler.model.trace import JobTrace, render

MAX_HOLDERS = 10
MAX_SPANS = 200

Visible = Callable[[Job], bool]
_HIDDEN = Job(id="", shape=Shape(), task="(hidden)")


@dataclass(slots=True)
class WaitSpan:
    """A stretch of a wait that had one cause."""

    start_ms: int
    end_ms: int
    reason: Reason
    message: str
    """The reason's message, with the numbers as they were at the span's start."""
    holders: list[str] = field(default_factory=list)
    """Some of the tasks that held what it needed, among those the caller may see."""


@dataclass(slots=True)
class WaitTimeline:
    spans: list[WaitSpan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be found out."""

    @property
    def longest(self) -> WaitSpan | None:
        return max(self.spans, key=lambda span: span.end_ms - span.start_ms, default=None)


def wait_timeline(
    stored: bytes, task: str, visible: Visible, *, now_ms: int = 0, max_seconds: float = 20
) -> WaitTimeline:
    """Every wait of the task with this name. One that has not ended lasts until `now_ms`."""
    deadline = time.monotonic() + max_seconds
    if not stored:
        return WaitTimeline(notes=["the recording does not reach back to this task's wait"])
    recording = Recording.from_chunks(stored)
    cycles = _pending_cycles(recording, task)
    if cycles is None:
        return WaitTimeline(notes=["the recording does not hold this task's wait"])
    first, last = cycles
    replay = Replay(recording, recording.segment_before(first))
    builder = _TimelineBuilder(replay, task, visible)
    while replay.cycles < last and replay.step():
        builder.observe()
        if time.monotonic() > deadline or len(builder.timeline.spans) > MAX_SPANS:
            builder.timeline.notes.append("the wait is too long to replay whole; this is its start")
            break
    else:
        builder.close(now_ms)
    if replay.difference:
        builder.timeline.notes.append(_DIVERGED)
    if replay.met_other_scheduler:
        builder.timeline.notes.append(_OTHER_SCHEDULER)
    return builder.timeline


def trace_at(stored: bytes, task: str, time_ms: int, visible: Visible) -> str:
    """How the last cycle up to that time dealt with the task. `InputError` if none did."""
    recording = Recording.from_chunks(stored) if stored else None
    if recording is None or time_ms < recording.segments[0].time_ms:
        raise InputError("the recording does not reach back to that time")
    cycle = recording.cycles_until(time_ms)
    replay = Replay(recording, recording.segment_before(cycle))
    trace = replay.trace(task, cycle) if cycle else None
    if trace is None:
        # It may have come since that cycle, and be waiting for its first.
        trace = replay.trace(task, cycle + 1)
        if trace is None or trace.job.queued_at_ms > time_ms:
            raise InputError(f"task {task} was not waiting at that time")
    when = datetime.fromtimestamp(trace.time_ms / 1000, UTC).isoformat(" ", "milliseconds")
    notes = [_DIVERGED] * bool(replay.difference) + [_OTHER_SCHEDULER] * replay.met_other_scheduler
    return "\n  ".join([render(_redacted(trace, visible), when), *notes])


_DIVERGED = "the replay decided differently from the recording, so this may not be what happened"
_OTHER_SCHEDULER = "another version of the scheduler decided this; the reasons are this version's"


def _redacted(trace: JobTrace, visible: Visible) -> JobTrace:
    victims = [one if visible(one.job) else replace(one, job=_HIDDEN) for one in trace.victims]
    return replace(trace, victims=victims)


def _pending_cycles(recording: Recording, task: str) -> tuple[int, int] | None:
    """The first and last cycle worth replaying. Decoding is far cheaper than scheduling."""
    first, last, cycles = 0, 0, 0
    pending: set[str] = set()
    for entry in recording.entries():
        waited = bool(pending)
        if isinstance(entry, Checkpoint):
            pending = {job.id for job in entry.snapshot.pending if name_of(job) == task}
        else:
            for _, event in entry.events:
                if isinstance(event, JobAdded) and name_of(event.job) == task:
                    pending.add(event.job.id)
                elif isinstance(event, JobEnded):
                    pending -= {event.job_id, event.heir}
        if waited or pending:
            first, last = first or cycles + 1, cycles + 1
        if not isinstance(entry, Checkpoint) and entry.cycle:
            cycles += 1
            if pending:
                pending -= {start.job_id for start in entry.cycle.starts}
    return (first, last) if first else None


class _TimelineBuilder:
    def __init__(self, replay: Replay, task: str, visible: Visible) -> None:
        self._replay = replay
        self._task = task
        self._visible = visible
        self._open: WaitSpan | None = None
        self._reported: Why | None = None
        self._cycles_since_report = 0
        self.timeline = WaitTimeline()
        if task in replay.job_ids:
            self.timeline.notes.append("the task's earlier history is no longer recorded")

    def observe(self) -> None:
        core, now_ms = self._replay.core, self._replay.now_ms
        job_id = self._replay.job_ids.get(self._task, "")
        why = core.reason_of(job_id)
        if self._open:
            self._open.end_ms = now_ms
        if why is None:
            # A restarted core has no reason for a job until it tries it again.
            self._open = self._open if core.group_of(job_id) else None
            return
        if not (self._open and self._reported) or _cause(why) != _cause(self._reported):
            self._reported, self._cycles_since_report = why, 0
            self._begin_span(why)
        self._cycles_since_report += 1
        # Details change as a span goes on; looking at cycles 1, 2, 4, 8... keeps that cheap.
        if self._cycles_since_report.bit_count() == 1:
            self._look_closely(job_id)

    def _begin_span(self, why: Why) -> None:
        now_ms, spans = self._replay.now_ms, self.timeline.spans
        if spans and spans[-1].start_ms == now_ms:
            spans.pop()
        self._open = WaitSpan(now_ms, now_ms, why.reason, why.message)
        spans.append(self._open)

    def _look_closely(self, job_id: str) -> None:
        """The scheduler reports only a new reason, and one reason has several causes."""
        assert self._open
        told = Why(self._open.reason, self._open.message)
        fresh = self._replay.core.fresh_reason_of(job_id, self._replay.now_ms)
        if fresh and fresh.reason == told.reason and _cause(fresh) != _cause(told):
            self._begin_span(fresh)
        self._add_holders(self._open, job_id)

    def close(self, now_ms: int) -> None:
        if self._open:
            still_waits = self._replay.core.group_of(self._replay.job_ids[self._task]) is not None
            self._open.end_ms = max(self._replay.now_ms, now_ms if still_waits else 0)

    def _add_holders(self, span: WaitSpan, job_id: str) -> None:
        explanation = self._replay.core.explain(job_id, self._replay.now_ms, span.reason)
        holders = explanation.holders if explanation else ()
        names = [name_of(holder.job) for holder in holders if self._visible(holder.job)]
        span.holders = list(dict.fromkeys(span.holders + names))[:MAX_HOLDERS]


def _cause(why: Why) -> tuple[Reason, str]:
    """What a job waits for, apart from the numbers, which change all the time."""
    return why.reason, re.sub(r"\b[0-9][0-9.]*\w*", "", why.message)
