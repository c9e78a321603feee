"""Tells what happened to each task, as the lines that `sim` and `replay` print."""

from collections.abc import Callable, Iterable
from typing import Any

from slotwise.common.units import seconds
from slotwise.scheduler.core import Core
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Allocation, Event, Job, JobAdded, JobEnded
from slotwise.scheduler.model.decisions import Reason, Why

Line = dict[str, Any]
"""`time`, `event` and `task`, and more for some events."""


def name_of(job: Job) -> str:
    return job.task or job.id


class Narrator:
    def __init__(self, tell: Callable[[Line], None]) -> None:
        self._tell = tell
        self._jobs: dict[str, Job] = {}
        self._reasons: dict[str, Reason | None] = {}
        """The reason that was last told for each pending job."""
        self._evicted: set[str] = set()
        self._new: list[Job] = []

    def catch_up(self, core: Core) -> None:
        """Takes the core's present state as already told."""
        views = list(core.jobs())
        self._jobs = {view.job.id: view.job for view in views}
        self._reasons = {
            view.job.id: view.why.reason if view.why else None for view in views if not view.running
        }
        self._evicted = {view.job.id for view in views if view.running and view.running.evicted_for}

    def event(self, core: Core, event: Event, now_ms: int) -> None:
        if isinstance(event, JobAdded):
            self._jobs[event.job.id] = event.job
            self._reasons.setdefault(event.job.id, None)
            self._new.append(event.job)
        elif isinstance(event, JobEnded) and (job := self._jobs.pop(event.job_id, None)):
            if job.id in self._reasons:
                del self._reasons[job.id]
                self._say(now_ms, "cancel", job)
            elif event.finished or job.id not in self._evicted:
                self._say(now_ms, "end", job)
            self._evicted.discard(job.id)
            if (heir := core.job(event.heir)) and heir.running:
                self._start(heir.job, heir.running.allocation, now_ms)

    def _start(self, job: Job, allocation: Allocation, now_ms: int) -> None:
        self._jobs[job.id] = job
        self._reasons.pop(job.id, None)
        hosts = {share.host: share.slots for share in allocation.hosts}
        self._say(now_ms, "start", job, {"hosts": hosts, "shared": dict(allocation.shared)})

    def cycle(self, core: Core, result: CycleResult, now_ms: int) -> None:
        for evict in result.evictions:
            self._evicted.add(evict.victim.id)
            self._say(now_ms, "evict", evict.victim, {"for": name_of(evict.for_job)})
        for start in result.starts:
            self._start(start.job, start.allocation, now_ms)
        changed = [job for change in result.reasons for job in core.jobs_in(change.group)]
        self._pend(core, [*changed, *self._new], now_ms)
        self._new = [job for job in self._new if self._reasons.get(job.id, "") is None]

    def _pend(self, core: Core, jobs: Iterable[Job], now_ms: int) -> None:
        news: list[tuple[Job, Why]] = []
        for job in jobs:
            why = core.reason_of(job.id)
            if why and self._reasons.get(job.id) != why.reason:
                self._reasons[job.id] = why.reason
                news.append((job, why))
        news.sort(key=lambda pair: (pair[0].priority, pair[0].queued_at_ms, pair[0].sequence))
        for job, why in news:
            self._say(now_ms, "pend", job, {"reason": str(why.reason), "message": why.message})

    def _say(self, now_ms: int, event: str, job: Job, details: Line | None = None) -> None:
        self._tell(
            {"time": seconds(now_ms), "event": event, "task": name_of(job), **(details or {})}
        )


def describe(line: Line) -> str:
    """A line's event in words, without its time."""
    text = f"{line['event']:<6} {line['task']}"
    match line["event"]:
        case "start":
            hosts = ", ".join(f"{host}: {slots}" for host, slots in line["hosts"].items())
            shared = ", ".join(f"{name} {amount}" for name, amount in line["shared"].items())
            return f"{text} on {{{hosts}}}" + (f" with {shared}" if shared else "")
        case "pend":
            return f"{text} on {line['reason']}: {line['message']}"
        case "evict":
            return f"{text} for {line['for']}"
    return text
