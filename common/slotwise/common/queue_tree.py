"""Reading a pool's queues as a tree."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from slotwise.v1.pools_pb2 import PoolUsage


def in_tree_order(queues: Iterable[PoolUsage.Queue]) -> list[tuple[int, PoolUsage.Queue]]:
    """Each queue with its depth, after its parent. One whose parent is not given is a root."""
    by_name = {queue.name: queue for queue in queues}
    children: defaultdict[str, list[PoolUsage.Queue]] = defaultdict(list)
    for _, queue in sorted(by_name.items(), reverse=True):
        children[queue.parent if queue.parent in by_name else ""].append(queue)
    ordered = []
    stack = [(0, queue) for queue in children[""]]
    while stack:
        depth, queue = stack.pop()
        ordered.append((depth, queue))
        stack += [(depth + 1, child) for child in children[queue.name]]
    return ordered


class Totals(NamedTuple):
    running: int
    pending: int
    oldest_wait_seconds: float


def totals(usage: PoolUsage) -> Totals:
    """Sums over the queues. A queue's figures include those of the visible queues below it."""
    roots, covered_below = [], math.inf
    for depth, queue in in_tree_order(usage.queues):
        if depth <= covered_below:
            covered_below = depth if queue.running or queue.pending else math.inf
            roots.append(queue)
    return Totals(
        sum(queue.running for queue in roots),
        sum(queue.pending for queue in roots),
        max((queue.oldest_wait.ToMilliseconds() / 1000 for queue in roots), default=0),
    )
