"""Running a cycle of the scheduler, and acting on its decisions."""

from dataclasses import replace

import structlog

from slotwise.backend.model.records import Bot
from slotwise.backend.reservations import ahead, assignments
from slotwise.backend.state.load import refresh_load
from slotwise.backend.state.pool import PoolState
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Host, HostRemoved, HostSet
from slotwise.scheduler.model.decisions import Evict
from slotwise.v1.scheduling_pb2 import Eviction

log = structlog.get_logger()

MAX_STARTS = 1000
"""The most jobs that one cycle starts, so that bots are heard between the parts of a big burst."""


def schedule(state: PoolState, max_starts: int | None = MAX_STARTS) -> None:
    refresh_load(state)
    _report_hosts(state)
    if not state.regrouping.is_over(state.awake_ms):
        return
    if result := state.scheduler.cycle_if_due(state.now_ms, max_starts):
        _carry_out(state, result)
    if state.scheduler.lines_in_doubt:
        state.scheduler.lines_in_doubt = False
        ahead.review(state)
    if state.lines.to_fill:
        ahead.fill(state)


def _carry_out(state: PoolState, result: CycleResult) -> None:
    for job_id, error in result.errors.items():
        task = state.reservations[job_id].job.task or job_id
        log.error("scheduling a task raised an error", task=task, exc_info=error)
    for start in result.starts:
        assignments.start(state, state.reservations[start.job.id], start.allocation)
    for eviction in result.evictions:
        _evict(state, eviction)


def _report_hosts(state: PoolState) -> None:
    """Tells the scheduler of changed hosts. A change undone within a tick costs it nothing."""
    for bot in state.bots.take_changed():
        host = _host_of(state, bot) if bot.session else None
        if host and bot.load_labels:
            host = replace(host, labels={**bot.load_labels, **host.labels})
        if host != bot.in_core:
            bot.in_core = host
            ahead.close_lines_of(state, bot)
            state.scheduler.tell(HostSet(host) if host else HostRemoved(bot.name), state.now_ms)


def _host_of(state: PoolState, bot: Bot) -> Host:
    return replace(
        bot.host,
        accepting=bot.accepting,
        windows=tuple(one.window for one in bot.maintenance),
        set_aside=bool(state.suspects.for_everyone(bot.name)),
        set_aside_for=tuple(streak.user for streak in state.suspects.against(bot.name)),
    )


def _evict(state: PoolState, decision: Evict) -> None:
    victim = state.reservations[decision.victim.id]
    assert victim.assignment is not None
    victim.assignment.evicted_for = decision.for_job.id
    if decision.action == "reclaim":
        cause, message = Eviction.RECLAIMED, "another queue took back the quota that it had lent"
    else:
        cause, message = Eviction.PREEMPTED, "a more urgent task needed its room"
    for_task = decision.for_job.task or decision.for_job.id
    assignments.evict(
        state, victim.assignment, Eviction(cause=cause, for_task=for_task, message=message)
    )
