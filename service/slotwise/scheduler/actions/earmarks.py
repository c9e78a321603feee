"""Deciding which earmarked jobs can start, and which have lost their room."""

from collections.abc import Callable, Iterator

from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.events import Allocation, Shape
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.plugin_set import PluginError
from slotwise.scheduler.pool.earmarks import Earmark
from slotwise.scheduler.pool.ledger import TentativeCharges
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.job_list import age


def resolve(
    allocator: Allocator, backlog: Backlog, is_stopped: Callable[[Earmark], bool]
) -> Iterator[tuple[Earmark, Allocation | None]]:
    """Each hold that is over, with where its job may now start, if anywhere.

    The caller deals with one before it asks for the next. Victims of several holds exit in any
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
        if is_stopped(earmark) or not pool.room(earmark.account, settled).admits(
            earmark.allocation
        ):
            yield earmark, None
            continue
        settled.charge(earmark.account, earmark.allocation, 1)
        if pool.room(earmark.account, as_it_is).admits(earmark.allocation):
            as_it_is.charge(earmark.account, earmark.allocation, 1)
            yield earmark, earmark.allocation
        else:
            waiting.append(earmark)
    no_room_for: set[Shape] = set()
    for earmark in waiting:
        if earmark.job.shape not in no_room_for:
            if allocation := _elsewhere(allocator, backlog, earmark):
                yield earmark, allocation
            else:
                no_room_for.add(earmark.job.shape)


def _elsewhere(allocator: Allocator, backlog: Backlog, earmark: Earmark) -> Allocation | None:
    pool, shape = allocator.pool, earmark.job.shape
    with TentativeCharges() as tentative:
        tentative.charge([pool.ledger], earmark.account, earmark.allocation, -1)
        try:
            return Search(shape, pool.room(earmark.account), allocator.plugins).place(
                backlog.need(shape)
            )
        except PluginError:
            return None
