"""Deciding which earmarked jobs can start, and which have lost their room."""

import contextlib
from collections.abc import Iterator

from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.events import Allocation, Shape
from slotwise.scheduler.plugins.plugin_set import PluginError
from slotwise.scheduler.pool.earmarks import Earmark
from slotwise.scheduler.pool.hosts import HostTable
from slotwise.scheduler.pool.ledger import TentativeCharges
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.job_list import age


def resolve(allocator: Allocator, backlog: Backlog) -> Iterator[tuple[Earmark, Allocation | None]]:
    """Yields each earmark that is over, with where its job may now start, if anywhere.

    The caller deals with one before it asks for the next. Victims of several jobs exit in any
    order, so a job takes its room as soon as that is really free, whoever freed it.
    """
    pool = allocator.pool
    awaited = {run.evicted_for for run in pool.victims.exiting.values()}
    earmarks = sorted(
        pool.earmarks.values(), key=lambda h: (h.job.id in awaited, h.job.priority, age(h.job))
    )
    as_it_is, settled = pool.ledger.copy(), pool.ledger.copy()
    for earmark in earmarks:
        as_it_is.charge(earmark.account, earmark.allocation, -1)
        settled.charge(earmark.account, earmark.allocation, -1)
    for run in pool.victims.exiting.values():
        settled.charge(run.account, run.held, -1)
    waiting = []
    for earmark in earmarks:
        _, account, allocation = earmark
        barred = account.refusal or backlog.why_stopped(backlog.queues[account.queue])
        if (
            barred
            or pool.devices.lacks_gpu_numbers(allocation)
            or _meets_a_window(pool.table, earmark)
            or not pool.room(account, settled).admits(allocation)
        ):
            yield earmark, None
            continue
        settled.charge(account, allocation, 1)
        if pool.room(account, as_it_is).admits(allocation):
            as_it_is.charge(account, allocation, 1)
            yield earmark, allocation
        else:
            waiting.append(earmark)
    no_room_for: set[Shape] = set()
    for earmark in waiting:
        if earmark.job.shape not in no_room_for:
            if found := _elsewhere(allocator, backlog, earmark):
                yield earmark, found
            else:
                no_room_for.add(earmark.job.shape)


def _meets_a_window(table: HostTable, earmark: Earmark) -> bool:
    hosts = [table.column[s.host] for s in earmark.allocation.hosts if s.host in table.with_windows]
    limit_ms = earmark.job.shape.time_limit_ms
    return bool(hosts and table.calendar.first_clash(hosts, table.now_ms, limit_ms))


def _elsewhere(allocator: Allocator, backlog: Backlog, earmark: Earmark) -> Allocation | None:
    pool, shape = allocator.pool, earmark.job.shape
    with TentativeCharges() as tentative, contextlib.suppress(PluginError):
        tentative.charge([pool.ledger], earmark.account, earmark.allocation, -1)
        return allocator.search(shape, pool.room(earmark.account)).place(backlog.need(shape))
    return None
