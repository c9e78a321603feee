"""The built-in plugins that order pending jobs. Where they all tie, the oldest goes first."""

import math

from slotwise.farmfile.model import Queue
from slotwise.scheduler.events import Job
from slotwise.scheduler.plugins.api import Plugin, Rank
from slotwise.scheduler.pool.memory import SHORTEST_RUN_MS, History

_PATIENCE_MS = 22 * 3_600_000


class Priority(Plugin):
    def task_order(self, job: Job, history: History, now_ms: int) -> Rank:
        return (job.priority,)


class Fair(Plugin):
    """The user with the least use for their weight first. What they hold now counts as much as
    their past, which alone would not tell of a long job until long after it had started."""

    order_varies = True

    def orders(self, queue: Queue) -> bool:
        return queue.order == "fair"

    def task_order(self, job: Job, history: History, now_ms: int) -> Rank:
        user = job.shape.user
        use = history.usage(user, now_ms) + history.slots.get(user, 0)
        return (use / self.farm.scheduler.fair_weights.get(user, 1),)


class Adaptive(Plugin):
    """Short and narrow jobs first. Size counts as a logarithm and waiting as a square, so a job of
    any size comes to the front in time. There is no deadline past which the oldest simply goes
    first, as under a long backlog that would be `fifo` just when order matters most."""

    order_varies = True

    def orders(self, queue: Queue) -> bool:
        return queue.order == "adaptive"

    def task_order(self, job: Job, history: History, now_ms: int) -> Rank:
        shape = job.shape
        typical_ms = history.typical_run_ms(shape) or shape.time_limit_ms or SHORTEST_RUN_MS
        limit_ms = shape.time_limit_ms or typical_ms
        # The limit counts double: it is certain, and it is what backfilling goes by.
        length = (math.log(min(typical_ms, limit_ms)) + 2 * math.log(limit_ms)) / 3
        size = length + math.log(max(1, shape.min_slots)) / 4
        return (size - (max(0, now_ms - job.queued_at_ms) / _PATIENCE_MS) ** 2,)
