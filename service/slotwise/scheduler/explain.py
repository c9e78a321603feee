"""Why one job waits, worked out afresh as the next session would."""

import contextlib
import heapq
from collections.abc import Iterator

from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.scheduler.events import Job, Reason, Why
from slotwise.scheduler.placement.diagnosis import Standing, Verdict
from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.pool.ledger import totals
from slotwise.scheduler.queues.backfill import UNKNOWN
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.group import Group, age
from slotwise.scheduler.queues.judge import Judge, behind, stopped_at
from slotwise.scheduler.queues.queue import ClusterQueue
from slotwise.scheduler.queues.shares import Shares
from slotwise.scheduler.trace import Check, MemberTrace
from slotwise.scheduler.tracer import trace_members
from slotwise.scheduler.views import Explanation, Holder

_MAX_HOLDERS = 10
_FOR_WANT_OF_ROOM = frozenset({
    Reason.HOST_RESOURCES, Reason.SHARED_RESOURCE, Reason.LIMIT, Reason.QUOTA, Reason.TOPOLOGY,
})  # fmt: skip
_CHECK_OF_REASON = {Reason.LIMIT: "limit", Reason.QUOTA: "quota", Reason.SHARED_RESOURCE: "shared"}


def explain(
    judge: Judge, backlog: Backlog, stopped: set[str], job: Job, holders_of: Reason | None = None
) -> Explanation:
    group = backlog.group_of(job)
    why = why_now(judge, backlog, stopped, group)
    members = trace_members(judge, group)
    failed = next((member for member in members if member.outcome == "failed"), None)
    shown = failed or next(iter(members), None)
    reservation = next((each for each in judge.reservations.settle() if each.job is job), None)
    held = judge.pool.holds.get(job.id) or reservation
    return Explanation(
        job=job,
        reason=why.reason if why else None,
        message=why.message if why else "it fits, and starts when its turn comes",
        queue=group.queue.name,
        position=_position(judge, group, job),
        pending=sum(each.size for each in group.queue.groups),
        hosts=len(judge.pool.table.by_name),
        ruled_out=tuple(shown.ruled_out) if shown else (),
        holders=_holders(judge, group, holders_of or (why.reason if why else None), failed),
        reserved_hosts=tuple(share.host for share in held.allocation.hosts) if held else (),
        reserved_start_ms=reservation.at_ms
        if reservation and reservation.at_ms < UNKNOWN
        else None,
    )


def why_now(judge: Judge, backlog: Backlog, stopped: set[str], group: Group) -> Why | None:
    """None if it fits."""
    job, queue = group.head(), group.queue
    backs_off = job.backoffs > 0 and job.not_before_ms > judge.now_ms
    if backs_off or job.id in judge.pool.holds:
        return judge.why_alone(group)
    if why := stopped_at(queue, stopped):
        return judge.held_back(group, why)
    shares = Shares(judge.pool)
    queues = [q for q in backlog.queues.values() if q.gates and not stopped_at(q, stopped)]
    for earlier in sorted(queues, key=lambda each: shares.turn(each.node)):
        if earlier is queue:
            break
        if earlier.config.strategy == "backfill" and (first := _first(judge, earlier, None)):
            judge.reservations.claim(first)
    first = _first(judge, queue, group)
    if queue.config.strategy == "strict":
        evicting = any(hold.account.queue == queue.name for hold in judge.pool.holds.values())
        if evicting or first not in (None, group):
            return judge.held_back(group, behind(queue))
        return judge.current_why(group)
    if first and first is not group:
        judge.reservations.claim(first)
    why = judge.current_why(group)
    if first is group:
        judge.reservations.claim(group)
    return why


def _first(judge: Judge, queue: ClusterQueue, last: Group | None) -> Group | None:
    """The group that reserves or blocks, looking no further than `last`."""
    if queue.config.strategy == "best_effort":
        return None
    least = Standing.HOPELESS if queue.config.strategy == "strict" else Standing.SHORT
    groups = [
        group
        for gate in queue.gates.values()
        for group in (gate.groups if gate.key.may_lead or gate.is_open(judge.pool) else ())
    ]
    end = queue.place_of_group(last, judge.now_ms) if last else None
    places = [(queue.place_of_group(group, judge.now_ms), group) for group in groups]
    for place, group in sorted(places, key=lambda each: each[0]):
        if end and place > end:
            break
        with contextlib.suppress(Exception):  # That group's own reason gives the error.
            outcome = judge.attempt(group)
            if isinstance(outcome, Verdict) and outcome.standing >= least:
                return group
    return None


def _position(judge: Judge, own: Group, job: Job) -> int:
    queue, ahead = own.queue, 0
    rank = queue.place_of_group(own, judge.now_ms)[0]
    for group in queue.groups:
        other = queue.place_of_group(group, judge.now_ms)[0]
        if other <= rank:
            ahead += group.size if other < rank else group.count_older(age(job))
    return ahead + 1


def _holders(
    judge: Judge, group: Group, reason: Reason | None, failed: MemberTrace | None
) -> tuple[Holder, ...]:
    pool = judge.pool
    holders: Iterator[Holder] = iter(())
    if reason == Reason.AWAITING_EVICTION:
        victims = (r for r in pool.exiting.values() if r.evicted_for == group.key.job_id)
        holders = (Holder(run.job, SLOTS, totals(run.held).get(SLOTS, 0)) for run in victims)
    elif reason == Reason.ARRAY_THROTTLE:
        elements = (run for run in pool.running.values() if run.job.array == group.key.array)
        holders = (Holder(run.job, TASKS, 1) for run in elements)
    elif failed and reason in _FOR_WANT_OF_ROOM:
        kind = _CHECK_OF_REASON.get(reason)
        if check := next((c for c in failed.checks if c.kind == kind and not c.passed), None):
            holders = _pool_holders(judge, group, check)
        elif reason != Reason.SHARED_RESOURCE:
            holders = _host_holders(judge, group)
    return tuple(heapq.nsmallest(_MAX_HOLDERS, holders, key=lambda h: (-h.amount, age(h.job))))


def _pool_holders(judge: Judge, group: Group, check: Check) -> Iterator[Holder]:
    """Those that use up the limit, quota or shared resource that stops it."""
    account, resource = group.account, check.resource
    key = None
    if check.kind == "limit":
        key = next(cap.key for cap in account.caps[resource] if cap.limit == check.name)
    elif check.kind == "quota" and account.node:
        key = account.node.path[0].key(resource)
    return (
        Holder(run.job, resource, amount)
        for run in judge.pool.running.values()
        if key is None or key in run.account.counters[resource]
        if (amount := totals(run.held).get(resource))
    )


def _host_holders(judge: Judge, group: Group) -> Iterator[Holder]:
    """Those that hold, on the hosts it may use, the resource that most of these hosts lack."""
    room = judge.pool.room(group.account)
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
    for run in judge.pool.running.values():
        shares = (share for share in run.held.hosts if share.host in hosts)
        if amount := sum(dict(share.records).get(term.resource, 0) for share in shares):
            yield Holder(run.job, term.resource, amount)
