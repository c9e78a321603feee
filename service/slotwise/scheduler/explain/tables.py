"""The tables that operators see."""

from collections import Counter

from slotwise.common.units import from_count, to_count
from slotwise.farmfile.fields import Percent
from slotwise.farmfile.model import TASKS
from slotwise.scheduler.model.views import HostView, LimitView, QueueView, SharedView
from slotwise.scheduler.pool.accounts import UNLIMITED
from slotwise.scheduler.pool.ledger import Ledger, shared_key
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.backlog import Backlog


def _in_use(pool: Pool) -> Ledger:
    """The pool's ledger without its earmarks."""
    if not pool.earmarks:
        return pool.ledger
    ledger = pool.ledger.copy()
    for earmark in pool.earmarks.values():
        ledger.charge(earmark.account, earmark.allocation, -1)
    return ledger


def _amounts(counts: dict[str, int]) -> dict[str, float]:
    return {resource: from_count(resource, count) for resource, count in counts.items()}


def hosts(pool: Pool) -> list[HostView]:
    jobs = Counter(share.host for run in pool.running.values() for share in run.held.hosts)
    on_host = _in_use(pool).on_host
    return [
        HostView(
            host,
            _amounts(
                {
                    row: n
                    for row, n in on_host.get(host.name, {}).items()
                    if n and isinstance(row, str)
                }
            ),
            jobs[host.name],
        )
        for host in pool.table.in_order()
    ]


def queues(pool: Pool, backlog: Backlog, now_ms: int) -> list[QueueView]:
    use: dict[str, dict[str, int]] = {name: {} for name in pool.accounts.tree}
    for (kind, *where), amount in sorted(_in_use(pool).counts.items()):
        if kind == "queue" and amount:
            use[where[0]][where[1]] = amount
    pending: Counter[str] = Counter()
    oldest_ms = dict.fromkeys(pool.accounts.tree, now_ms)
    for name, node in pool.accounts.tree.items():
        groups = backlog.queues[name].groups
        size = sum(group.size for group in groups)
        since_ms = min((group.head().queued_at_ms for group in groups), default=now_ms)
        for step in node.path:
            pending[step.name] += size
            oldest_ms[step.name] = min(oldest_ms[step.name], since_ms)
    return [
        QueueView(
            name=name,
            parent=node.config.parent or "",
            depth=len(node.path) - 1,
            strategy=node.config.strategy,
            order=node.config.order,
            weight=node.config.weight,
            stopped=backlog.why_stopped(backlog.queues[name]) is not None,
            quota=_amounts({r: n for r, n in node.quota.items() if n or r in node.own_quota}),
            used=_amounts({r: n for r, n in use[name].items() if r != TASKS or r in node.limited}),
            borrowed=_amounts(
                {r: n - node.quota[r] for r, n in use[name].items() if n > node.quota.get(r, n)}
            ),
            pending=pending[name],
            running=use[name].get(TASKS, 0),
            oldest_wait_ms=now_ms - oldest_ms[name],
        )
        for name, node in pool.accounts.tree.items()
    ]


def limits(pool: Pool) -> list[LimitView]:
    """A limit `per` something has a row for each one that uses it, or one blank row."""
    ledger = _in_use(pool)
    rows: dict[tuple[str, str], list[tuple[str, int, int]]] = {}
    for (kind, *where), used in ledger.counts.items():
        if kind == "limit" and used:
            name, subject, resource = where
            cap = pool.farm.limits[name].max[resource]
            assert not isinstance(cap, Percent)
            rows.setdefault((name, resource), []).append((subject, used, to_count(resource, cap)))
    for row in pool.accounts.host_caps:
        caps, left = row.total(pool.table).tolist(), ledger.free(row).tolist()
        rows[row.limit, row.resource] = [
            (host, cap - free, cap)
            for host, cap, free in zip(pool.table.names, caps, left, strict=True)
            if cap < UNLIMITED
        ]
    return [
        LimitView(
            name,
            limit.per,
            subject,
            resource,
            from_count(resource, used),
            from_count(resource, cap),
        )
        for name, limit in pool.farm.limits.items()
        for resource, most in sorted(limit.max.items())
        for subject, used, cap in sorted(
            rows.get((name, resource))
            or [("", 0, 0 if isinstance(most, Percent) else to_count(resource, most))]
        )
    ]


def shared(pool: Pool) -> list[SharedView]:
    counts = _in_use(pool).counts
    return [
        SharedView(
            name, *(int(from_count(name, n)) for n in (counts.get(shared_key(name), 0), total))
        )
        for name, total in sorted(pool.shared.items())
    ]
