"""Running a session of the scheduler, and acting on its decisions."""

from dataclasses import replace

import structlog

from slotwise.backend import metrics
from slotwise.backend.reservations import assignments
from slotwise.backend.state.pool import State
from slotwise.backend.store.changes import ValueKind
from slotwise.scheduler.events import HostRemoved, HostSet
from slotwise.scheduler.model.decisions import Evict
from slotwise.v1.scheduling_pb2 import Eviction

log = structlog.get_logger()

MAX_STARTS = 1000
"""In one session, so that bots are heard between the parts of a big burst."""


def schedule(state: State, max_starts: int | None = MAX_STARTS) -> None:
    _report_hosts(state)
    if state.absent and state.awake_ms < state.regroup_by_ms:
        return
    state.absent.clear()
    if not state.session_due:
        wake_ms = state.core.next_wake_ms()
        if wake_ms is None or wake_ms > state.now_ms:
            return
    with metrics.SESSION_SECONDS.time():
        result = (state.recorder or state.core).cycle(state.now_ms, max_starts=max_starts)
    state.session_due = result.more
    for job_id, error in result.errors.items():
        task = state.reservations[job_id].job.task or job_id
        log.error("scheduling a task raised an error", task=task, exc_info=error)
    for key, value in result.memory.items():
        state.changes.values[ValueKind.MEMORY, key] = value
    for start in result.starts:
        assignments.start(state, state.reservations[start.job.id], start.allocation)
    for eviction in result.evictions:
        _evict(state, eviction)


def _report_hosts(state: State) -> None:
    """Once a tick, so that a change that is undone within it costs the scheduler nothing."""
    for bot in state.changed_hosts:
        host = replace(bot.host, accepting=bot.accepting) if bot.session else None
        if host != bot.in_core:
            bot.in_core = host
            state.tell(HostSet(host) if host else HostRemoved(bot.name))
    state.changed_hosts.clear()


def _evict(state: State, decision: Evict) -> None:
    victim = state.reservations[decision.victim.id]
    assert victim.run is not None
    victim.run.evicted_for = decision.for_job.id
    state.save(victim)
    if decision.action == "reclaim":
        cause, message = Eviction.RECLAIMED, "another queue took back the quota that it had lent"
    else:
        cause, message = Eviction.PREEMPTED, "a more urgent task needed its room"
    for_task = decision.for_job.task or decision.for_job.id
    assignments.evict(state, victim.run, Eviction(cause=cause, for_task=for_task, message=message))
