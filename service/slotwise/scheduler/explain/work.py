"""The jobs behind the numbers in the operators' tables."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

from slotwise.scheduler.events import Job
from slotwise.scheduler.model.views import WorkFilter, WorkView
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.ledger import counted, totals
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.queue import Group


def work(pool: Pool, backlog: Backlog, wanted: WorkFilter, start: int, count: int) -> WorkView:
    """Running jobs come first, oldest first. Pending ones follow by group, from the oldest.

    The cost grows with the running jobs and the groups, and not with the backlog.
    """
    runs = [run for run in pool.running.values() if wanted.running and _run_matches(run, wanted)]
    groups = [group for group in _groups(backlog) if wanted.pending and _waits(group, wanted)]
    held: Counter[str] = Counter()
    for run in runs:
        held.update(_held(run, wanted.host))
    oldest = heapq.nsmallest(start + count, runs, key=lambda run: (run.started_at_ms, run.job.id))
    jobs = [run.job for run in oldest[start:]]
    jobs += _pending_page(groups, max(0, start - len(runs)), count - len(jobs))
    return WorkView(jobs, len(runs), sum(group.size for group in groups), held)


def pending_by_resource(backlog: Backlog, sees: Callable[[str], bool]) -> Counter[str]:
    """How many pending jobs of the namespaces that `sees` accepts ask for each resource."""
    pending: Counter[str] = Counter()
    for group in _groups(backlog):
        if group.key.shape.request and sees(group.key.shape.namespace):
            for resource in group.need.resources:
                pending[resource] += group.size
    return pending


def _groups(backlog: Backlog) -> Iterator[Group]:
    return (group for queue in backlog.queues.values() if queue.node for group in queue.groups)


def _pending_page(groups: list[Group], start: int, count: int) -> list[Job]:
    jobs: list[Job] = []
    for group in sorted(groups, key=lambda one: (one.head().queued_at_ms, one.head().id)):
        if start < group.size and len(jobs) < count:
            jobs += group.in_order()[start : start + count - len(jobs)]
        start = max(0, start - group.size)
    return jobs


def _held(run: Run, host: str) -> dict[str, int]:
    """What the job holds on that host, or with no host, in all."""
    if not host:
        return totals(run.held)
    return counted(one for share in run.held.hosts if share.host == host for one in share.records)


def _account_matches(account: Account, wanted: WorkFilter) -> bool:
    path = account.node.path if account.node else ()
    return wanted.sees(account.namespace) and (
        not wanted.queue or any(node.name == wanted.queue for node in path)
    )


def _run_matches(run: Run, wanted: WorkFilter) -> bool:
    return bool(
        (not wanted.host or any(share.host == wanted.host for share in run.held.hosts))
        and _account_matches(run.account, wanted)
        and (not wanted.resource or _held(run, wanted.host).get(wanted.resource))
        and (not wanted.limit or _is_under_limit(run, wanted.limit, wanted.subject))
    )


def _is_under_limit(run: Run, limit: str, subject: str) -> bool:
    account, hosts = run.account, {share.host for share in run.held.hosts}
    if any(cap.limit == limit for cap in account.host_caps):
        return subject in hosts
    return any(
        cap.key == ("limit", limit, subject, cap.resource) and (not cap.hosts or cap.hosts & hosts)
        for cap in chain(account.subset_caps, *account.caps.values())
    )


def _waits(group: Group, wanted: WorkFilter) -> bool:
    """A pending job is on no host, and counts against no limit."""
    return (
        not (wanted.host or wanted.limit)
        and _account_matches(group.account, wanted)
        and (not wanted.resource or wanted.resource in group.need.resources)
    )
