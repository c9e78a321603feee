"""The tree of cluster queues, and how much each may use."""

from collections.abc import Mapping

from slotwise.common.units import to_count
from slotwise.farmfile.model import Farm, Queue

CounterKey = tuple[str, ...]
Counts = Mapping[CounterKey, int]


class QueueNode:
    """A cluster queue. Its use takes in that of the queues below it."""

    def __init__(self, name: str, config: Queue, parent: "QueueNode | None") -> None:
        self.name = name
        self.config = config
        self.parent = parent
        self.own_quota, self._borrow, self._lend = (
            {resource: to_count(resource, amount) for resource, amount in amounts.items()}
            for amounts in (config.quota, config.borrow, config.lend)
        )
        self.children: list[QueueNode] = []
        self.path: tuple[QueueNode, ...] = (*parent.path, self) if parent else (self,)
        """The queues from the root down to this one."""
        self.limited: frozenset[str] = frozenset()
        """The resources that some quota in the tree names."""
        self.quota: dict[str, int] = {}
        """The queue's own quota, plus that of all the queues below it."""
        self._pooled: dict[str, int] = {}  # its own quota, and what its children lend
        self._kept: dict[str, int] = {}  # the part of that which it never lends
        self._keepers: list[QueueNode] = []  # children at or above a queue that limits lending

    def key(self, resource: str) -> CounterKey:
        return ("queue", self.name, resource)

    def own_key(self, resource: str) -> CounterKey:
        """The counter of a parent's own jobs, without those of the queues below it."""
        return ("own", self.name, resource)

    def used(self, counts: Counts, resource: str) -> int:
        return counts.get(("queue", self.name, resource), 0)

    def borrowed(self, counts: Counts, resource: str) -> int:
        """How far the queue is over its quota. It is negative while quota lies idle."""
        return self.used(counts, resource) - self.quota[resource]

    def is_borrowing(self, counts: Counts) -> bool:
        return any(self.borrowed(counts, resource) > 0 for resource in self.limited)

    def headroom(self, counts: Counts, resource: str) -> int:
        """How much more of a limited resource it may take."""
        drawn = self._drawn(counts, resource)
        pooled, kept = self._pooled[resource], self._kept[resource]
        if self.parent is None:
            return max(0, pooled - drawn)
        from_above = self.parent.headroom(counts, resource)
        if resource in self._borrow:
            allowed = pooled + self._borrow[resource] - max(drawn, kept)
            from_above = max(0, min(from_above, allowed))
        return max(0, kept - drawn) + from_above

    def ceiling(self, resource: str) -> int | None:
        """The most that it may ever use, where its own settings say so."""
        if self._keepers or (self.parent and resource not in self._borrow):
            return None
        return self.quota[resource] + (self._borrow[resource] if self.parent else 0)

    def _drawn(self, counts: Counts, resource: str) -> int:
        """Its use, less what the queues below cover from quota that they keep to themselves."""
        drawn = self.used(counts, resource)
        for child in self._keepers:
            passed_up = max(0, child._drawn(counts, resource) - child._kept[resource])
            drawn -= child.used(counts, resource) - passed_up
        return drawn

    def subtree(self) -> list["QueueNode"]:
        """This queue and all below it, each parent before its children."""
        return [self, *(node for child in self.children for node in child.subtree())]

    def _add_up(self, limited: frozenset[str]) -> None:
        self.limited = limited
        for child in self.children:
            child._add_up(limited)
        self._keepers = [child for child in self.children if child.config.lend or child._keepers]
        for resource in sorted(limited):
            own = self.own_quota.get(resource, 0)
            self.quota[resource] = own + sum(child.quota[resource] for child in self.children)
            pooled = own + sum(c._pooled[resource] - c._kept[resource] for c in self.children)
            self._pooled[resource] = pooled
            self._kept[resource] = max(0, pooled - self._lend.get(resource, pooled))


def build_tree(farm: Farm) -> dict[str, QueueNode]:
    """Every queue by name, each parent before its children."""
    below: dict[str | None, list[str]] = {}
    for name, config in farm.queues.items():
        below.setdefault(config.parent, []).append(name)

    def grow(name: str, parent: QueueNode | None) -> QueueNode:
        node = QueueNode(name, farm.queues[name], parent)
        node.children = [grow(child, node) for child in below.get(name, ())]
        return node

    nodes: dict[str, QueueNode] = {}
    for name in below[None]:
        root = grow(name, None)
        tree = root.subtree()
        root._add_up(frozenset(resource for node in tree for resource in node.config.quota))
        nodes |= {node.name: node for node in tree}
    return nodes
