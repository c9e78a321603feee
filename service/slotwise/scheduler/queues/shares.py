"""Which of several queues is served next."""

from collections.abc import Collection, Iterable

from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import QueueNode
from slotwise.scheduler.queues.queue import ClusterQueue

Share = list[bool | float | str]


class Shares:
    """Ranks queues from the root of the tree down. One with quota to spare goes before one that
    would borrow, and then the one with the lowest dominant share over its weight."""

    def __init__(self, pool: Pool, queues: Iterable[ClusterQueue]) -> None:
        self._pool, self._counts = pool, pool.ledger.counts
        self._resizes = -1
        self._totals: list[tuple[str, int]] = []
        # A share is changed in place, which brings the rank of every queue below it up to date.
        self._shares: dict[QueueNode, Share] = {node: [] for node in pool.accounts.tree.values()}
        self._own: dict[QueueNode, Share] = {node: [] for node in self._shares if node.children}
        self._ranks = {queue: self._rank(queue.node) for queue in queues}

    def _rank(self, node: QueueNode | None) -> list[Share]:
        rank = [self._shares[step] for step in node.path] if node else []
        # A parent's own jobs compete with its children as one more child.
        return [*rank, self._own[node]] if node and node.children else rank

    def first(self, queues: Collection[ClusterQueue]) -> ClusterQueue:
        if len(queues) > 1:
            self._catch_up()
        return min(queues, key=self._ranks.__getitem__)

    def in_order(self, queues: Iterable[ClusterQueue]) -> list[ClusterQueue]:
        self._catch_up()
        return sorted(queues, key=self._ranks.__getitem__)

    def _catch_up(self) -> None:
        pool, table = self._pool, self._pool.table
        stale = {step for node in pool.changed_queues if node for step in node.path}
        pool.changed_queues.clear()
        if self._resizes != pool.changes.resizes:
            self._resizes = pool.changes.resizes
            on_hosts = table.derived(
                "pool totals", lambda: {r: int(table.total(r).sum()) for r in table.resources}
            )
            totals = [(name, total) for name, total in (on_hosts | pool.shared).items() if total]
            if totals != self._totals or not totals:
                self._totals, stale = totals, set(self._shares)
        for node in stale:
            self._shares[node][:] = self._share(node)
            if node.children:
                self._own[node][:] = self._own_share(node)

    def _share(self, node: QueueNode) -> Share:
        counts = self._counts
        idle = [node.borrowed(counts, name) < 0 for name, quota in node.quota.items() if quota]
        share = max((node.used(counts, name) / total for name, total in self._totals), default=0)
        return [not (idle and all(idle)), share / node.config.weight, node.name]

    def _own_share(self, node: QueueNode) -> Share:
        def own(name: str) -> int:
            return self._counts.get(node.own_key(name), 0)

        idle = [own(name) < quota for name, quota in node.own_quota.items() if quota]
        share = max((own(name) / total for name, total in self._totals), default=0)
        return [not (idle and all(idle)), share, node.name]
