"""Why one job waits, worked out afresh as the next cycle would."""

import contextlib
import heapq
from collections.abc import Iterator

from slotwise.common.units import from_count
from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.scheduler.actions.allocate import Allocator, behind
from slotwise.scheduler.actions.backfill import UNKNOWN
from slotwise.scheduler.events import Job
from slotwise.scheduler.explain.tracer import trace_members
from slotwise.scheduler.model.decisions import LINED_UP, Reason, Why
from slotwise.scheduler.model.trace import Check, MemberTrace
from slotwise.scheduler.model.views import Explanation, Holder
from slotwise.scheduler.placement.diagnosis import Obstacle, Prospect
from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.pool.ledger import counted, totals
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.job_list import age
from slotwise.scheduler.queues.queue import ClusterQueue, Group

_MAX_HOLDERS = 10
_FOR_WANT_OF_ROOM = frozenset({
    Reason.HOST_RESOURCES, Reason.SHARED_RESOURCE, Reason.LIMIT, Reason.QUOTA, Reason.TOPOLOGY,
})  # fmt: skip


def explain(
    allocator: Allocator, backlog: Backlog, job: Job, holders_of: Reason | None = None
) -> Explanation:
    group = backlog.group_of(job)
    why = why_now(allocator, backlog, group)
    members = trace_members(allocator, group)
    failed = next((member for member in members if member.outcome == "failed"), None)
    shown = failed or next(iter(members), None)
    booking = next((each for each in allocator.bookings.settle() if each.job is job), None)
    held = allocator.pool.earmarks.get(job.id) or booking
    return Explanation(
        job=job,
        reason=why.reason if why else None,
        message=why.message if why else "it fits, and starts when its turn comes",
        queue=group.queue.name,
        position=_position(allocator, group, job),
        pending=sum(each.size for each in group.queue.groups),
        hosts=len(allocator.pool.table.by_name),
        ruled_out=tuple(shown.ruled_out) if shown else (),
        holders=_holders(allocator, group, holders_of or (why.reason if why else None), failed),
        reserved_hosts=tuple(share.host for share in held.allocation.hosts) if held else (),
        reserved_start_ms=booking.at_ms if booking and booking.at_ms < UNKNOWN else None,
    )


def why_now(allocator: Allocator, backlog: Backlog, group: Group) -> Why | None:
    """A group's reason to wait, given the bookings of those ahead of it. None if it fits."""
    job, queue = group.head(), group.queue
    if backlog.is_lined_up(job.id):
        return LINED_UP
    if job.is_early(allocator.now_ms) or job.id in allocator.pool.earmarks:
        return allocator.why_alone(group)
    if why := backlog.why_stopped(queue):
        return allocator.why_untried(group, why)
    backlog.waiting.wake_dormant()
    for earlier in backlog.shares.in_order(backlog.with_groups):
        if earlier is queue or not allocator.bookings.next_is_prompt:
            break
        books = earlier.config.strategy == "backfill" and not backlog.why_stopped(earlier)
        if books and (first := _first(allocator, backlog, earlier, None)):
            allocator.bookings.book(first)
    first = _first(allocator, backlog, queue, group)
    if queue.config.strategy == "strict":
        if allocator.pool.earmarks.any_in(queue.name) or first not in (None, group):
            return allocator.why_untried(group, behind(queue))
        return allocator.current_why(group)
    if first and first is not group:
        allocator.bookings.book(first)
    why = allocator.current_why(group)
    if first is group:
        allocator.bookings.book(group)
        allocator.bookings.enforce(queue)
    return why


def _first(
    allocator: Allocator, backlog: Backlog, queue: ClusterQueue, last: Group | None
) -> Group | None:
    """The group that books room or blocks its queue, looking no further than `last`."""
    if queue.config.strategy == "best_effort":
        return None
    least = Prospect.HOPELESS if queue.config.strategy == "strict" else Prospect.LACKS_ROOM
    index = backlog.waiting.index
    uncapped = {group for group in index.groups_of(index.uncapped()) if group.queue is queue}
    groups = [*queue.active.groups, *queue.leaders.groups, *uncapped]
    end = queue.place_of_group(last, allocator.now_ms) if last else None
    places = [(queue.place_of_group(group, allocator.now_ms), group) for group in groups]
    for place, group in sorted(places, key=lambda each: each[0]):
        if end and place > end:
            break
        with contextlib.suppress(Exception):  # That group's own reason gives the error.
            outcome = allocator.attempt(group)
            if isinstance(outcome, Obstacle) and outcome.prospect >= least:
                return group
    return None


def _position(allocator: Allocator, own: Group, job: Job) -> int:
    queue, ahead = own.queue, 0
    rank = queue.place_of_group(own, allocator.now_ms)[0]
    for group in queue.groups:
        other = queue.place_of_group(group, allocator.now_ms)[0]
        if other <= rank:
            ahead += group.size if other < rank else group.count_older(age(job))
    return ahead + 1


def _holders(
    allocator: Allocator, group: Group, reason: Reason | None, failed: MemberTrace | None
) -> tuple[Holder, ...]:
    pool = allocator.pool
    holders: Iterator[Holder] = iter(())
    if reason == Reason.AWAITING_EVICTION:
        victims = (r for r in pool.victims.exiting.values() if r.evicted_for == group.key.job_id)
        holders = (Holder(run.job, SLOTS, totals(run.held).get(SLOTS, 0)) for run in victims)
    elif reason == Reason.ARRAY_THROTTLE:
        elements = (run for run in pool.running.values() if run.job.array == group.key.array)
        holders = (Holder(run.job, TASKS, 1) for run in elements)
    elif failed and reason in _FOR_WANT_OF_ROOM:
        if check := next((c for c in failed.checks if c.reason == reason and not c.passed), None):
            holders = _pool_holders(allocator, group, check)
        elif reason != Reason.SHARED_RESOURCE:
            holders = _host_holders(allocator, group)
    return tuple(heapq.nsmallest(_MAX_HOLDERS, holders, key=lambda h: (-h.amount, age(h.job))))


def _pool_holders(allocator: Allocator, group: Group, check: Check) -> Iterator[Holder]:
    """The jobs that use up the limit, quota or shared resource which stops the group."""
    account, resource = group.account, check.resource
    key = None
    if check.kind == "limit":
        key = next(cap.key for cap in account.caps[resource] if cap.limit == check.name)
    elif check.kind == "quota" and account.node:
        key = account.node.path[0].key(resource)
    return (
        Holder(run.job, resource, from_count(resource, amount))
        for run in allocator.pool.running.values()
        if key is None or key in run.account.counters[resource]
        if (amount := totals(run.held).get(resource))
    )


def _host_holders(allocator: Allocator, group: Group) -> Iterator[Holder]:
    """The jobs on the group's hosts that use the resource which most of those hosts lack."""
    room = allocator.pool.room(group.account)
    names = room.table.names
    lacking = [
        (
            int((allowed & (room.usable(t.resource) < t.total(part.largest_bucket))).sum()),
            t,
            allowed,
        )
        for part in group.need.parts
        for allowed in [selection(part, room).fixed]
        for t in part.on_host
    ]
    _, term, allowed = max(lacking, key=lambda each: (each[0], each[1].resource == SLOTS))
    hosts = {names[at] for at in allowed.nonzero()[0].tolist()}
    for run in allocator.pool.running.values():
        shares = (share for share in run.held.hosts if share.host in hosts)
        if amount := sum(counted(share.records).get(term.resource, 0) for share in shares):
            yield Holder(run.job, term.resource, from_count(term.resource, amount))
