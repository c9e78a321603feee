"""Which pending jobs may be lined up to take over a running job's room.

The answer errs towards none, since a job that is not lined up only starts a little later.
"""

import contextlib
from collections.abc import Iterator

from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.events import Allocation, Job
from slotwise.scheduler.placement.diagnosis import Obstacle, Prospect
from slotwise.scheduler.pool.ledger import TentativeCharges
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.queue import Group

MAX_GROUPS = 64
"""With more groups than this, finding out which is next would cost more than it saves."""


def followers(allocator: Allocator, backlog: Backlog, run: Run, most: int) -> list[Job] | None:
    """Up to `most` more jobs that would start in the run's room, or None if no like job would."""
    pool, now_ms = allocator.pool, allocator.now_ms
    queued, lined_up = backlog.groups_like(run.job)
    group = lined_up or queued
    if group is None or len(backlog.groups) > MAX_GROUPS or not _may_pass_on(pool, run):
        return None
    rivals = [one for one in backlog.groups.values() if one is not queued and not one.key.job_id]
    if group.is_costly or backlog.why_stopped(group.queue) or _place(allocator, group):
        return None
    with _as_if_ended(pool, run):
        if not _is_same_room(_place(allocator, group), run.held):
            return None
        queue, later = group.queue, []
        place = queue.place_of(group.head(), now_ms)
        for rival in rivals:
            if rival.queue is not queue:
                is_earlier = backlog.shares.first((queue, rival.queue)) is rival.queue
            elif not (is_earlier := (theirs := queue.place_of(rival.head(), now_ms)) < place):
                later.append(theirs)
            if is_earlier and _contends(allocator, backlog, rival):
                return None
        if queued is None:
            return None if rivals else []
        if rivals:
            # A cycle sees only the jobs that stay queued. They keep the group's place in the order.
            most = min(most, (queued.size - (lined_up.size if lined_up else 0)) // 2)
        jobs = queued.oldest(max(0, most))
        if later:
            first = min(later)
            return [job for job in jobs if queue.place_of(job, now_ms) < first]
        return jobs


def _may_pass_on(pool: Pool, run: Run) -> bool:
    """A job that is lined up starts at no known time, so it could run into a window."""
    return not (
        len(run.allocation.hosts) > 1
        or run.evicted_for
        or pool.earmarks
        or run.allocation.hosts[0].host in pool.table.with_windows
        or pool.devices.lacks_gpu_numbers(run.allocation)
    )


def _place(allocator: Allocator, group: Group) -> Allocation | None:
    if allocator.barred(group):
        return None
    return allocator.search(group.key.shape, allocator.pool.room(group.account)).place(group.need)


def _is_same_room(found: Allocation | None, held: Allocation) -> bool:
    return (
        found is not None
        and found.shared == held.shared
        and [(one.host, one.records) for one in found.hosts]
        == [(one.host, one.records) for one in held.hosts]
    )


def _contends(allocator: Allocator, backlog: Backlog, rival: Group) -> bool:
    """Whether a group that goes first could take the room, book it, or block its queue."""
    if backlog.why_stopped(rival.queue):
        return False
    if rival.is_costly or not isinstance(outcome := allocator.attempt(rival), Obstacle):
        return True
    strict = rival.queue.config.strategy == "strict"
    return outcome.prospect > (Prospect.SIDELINED if strict else Prospect.CAPPED)


@contextlib.contextmanager
def _as_if_ended(pool: Pool, run: Run) -> Iterator[None]:
    def count(change: int) -> None:
        pool.changed_queues.add(run.account.node)
        if run.job.array:
            pool.in_array[run.job.array] += change
        if pool.history.keeps_usage:
            pool.history.slots[run.account.user] += change * run.held.slots

    with TentativeCharges() as tentative:
        tentative.release(pool.ledger, [run])
        count(-1)
        try:
            yield
        finally:
            count(1)
