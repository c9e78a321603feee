"""Which of several queues is served next."""

from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import QueueNode

Share = tuple[bool, float, str]


class Shares:
    """Ranks queues from the root of the tree down. One with quota to spare goes before one that
    would borrow, and then the one with the lowest dominant share over its weight."""

    def __init__(self, pool: Pool) -> None:
        self._counts = pool.ledger.counts
        table = pool.table
        on_hosts = table.derived(
            "pool totals", lambda: {name: int(table.total(name).sum()) for name in table.resources}
        )
        self._totals = [(name, total) for name, total in (on_hosts | pool.shared).items() if total]
        self._shares: dict[QueueNode, Share] = {}

    def rank(self, node: QueueNode | None) -> list[Share]:
        """The queue's sort key. The lowest is served first."""
        if node is None:
            return []
        rank = [self._shares.get(step) or self._share(step) for step in node.path]
        # A parent's own jobs compete with its children as one more child.
        return [*rank, self._own_share(node)] if node.children else rank

    def forget(self, node: QueueNode | None) -> None:
        """Drops the cached rank of a queue whose use has changed."""
        for step in node.path if node else ():
            self._shares.pop(step, None)

    def _share(self, node: QueueNode) -> Share:
        counts = self._counts
        idle = [node.borrowed(counts, name) < 0 for name, quota in node.quota.items() if quota]
        share = max((node.used(counts, name) / total for name, total in self._totals), default=0)
        found = self._shares[node] = not (idle and all(idle)), share / node.config.weight, node.name
        return found

    def _own_share(self, node: QueueNode) -> Share:
        def own(name: str) -> int:
            below = sum(child.used(self._counts, name) for child in node.children)
            return node.used(self._counts, name) - below

        idle = [own(name) < quota for name, quota in node.config.quota.items() if quota]
        share = max((own(name) / total for name, total in self._totals), default=0)
        return not (idle and all(idle)), share, node.name
