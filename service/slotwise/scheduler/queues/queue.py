"""A cluster queue, and its groups of pending jobs."""

import math
from collections.abc import Callable

from slotwise.farmfile.model import Queue
from slotwise.scheduler.events import Job, Shape
from slotwise.scheduler.model.decisions import Allowance, GroupKey, Why
from slotwise.scheduler.placement.demand import Demand
from slotwise.scheduler.plugins.orders import Fair, Priority
from slotwise.scheduler.plugins.plugin_set import PluginError, PluginSet
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import QueueNode
from slotwise.scheduler.queues.job_list import JobList, age
from slotwise.scheduler.queues.line import Line, Place
from slotwise.scheduler.request.model import Need, is_costly


class Group(JobList):
    """Pending jobs that differ only in age. They wait together, and only the oldest is tried."""

    __slots__ = (
        "_need",
        "_need_of",
        "account",
        "allowance",
        "demands",
        "error",
        "indexed",
        "is_costly",
        "is_parked",
        "key",
        "no_victims_at",
        "queue",
        "rows",
        "why",
    )  # fmt: skip

    account: Account
    queue: "ClusterQueue"

    def __init__(self, key: GroupKey, need_of: Callable[[Shape], Need]) -> None:
        super().__init__()
        self.key = key
        self.is_costly = is_costly(key.shape)
        self._need_of = need_of
        self._need: Need | None = None
        self.why: Why | None = None
        """The group's reason to wait, as last reported."""
        self.allowance: Allowance | None = None
        """Set if bookings stopped its last try."""
        self.is_parked = False
        """Whether it is in the index, or dormant."""
        self.rows: list[int] = []
        """Its rows in the index."""
        self.demands: list[Demand] | None = None
        """The demand of each option of its request, once a try has failed."""
        self.indexed: list[Demand] | None = None
        """What its rows have: all of `demands`, or just what last stopped it."""
        self.error: Exception | None = None
        """The error of a plugin that failed to rank the group, for as long as it fails."""
        self.no_victims_at = -1
        """The pool's count of changes when a search for victims last found none."""

    @property
    def need(self) -> Need:
        """The parsed request. It is made at the first try, so that queueing is always cheap."""
        need = self._need = self._need or self._need_of(self.key.shape)
        return need

    def reset(self) -> None:
        """Forgets all that was worked out under an earlier farm file."""
        self._need, self.no_victims_at, self.rows = None, -1, []
        self.is_parked, self.demands, self.indexed = False, None, None
        self.allowance = None


class ClusterQueue:
    """The pending groups of one queue of the farm file, and their order."""

    def __init__(self, number: int, node: QueueNode | None, pool: Pool, plugins: PluginSet) -> None:
        """Jobs whose queue or namespace does not exist wait in one with no node."""
        self.number, self.node = number, node
        self.name = node.name if node else ""
        self.config = node.config if node else Queue()
        self.evicts = self.config.reclaim or self.config.preempt
        self.groups: dict[Group, None] = {}
        self.active, self.leaders = Line(self), Line(self)
        """The groups to try in the next cycle, and the parked ones that might book room."""
        self.untold: dict[Group, None] = {}
        """The active groups that have been given no reason since they became so."""
        self.moved: dict[Group, None] = {}
        """The groups whose oldest job has changed since the index was told."""
        self._history = pool.history
        self._hooks = plugins.order_hooks(self.config)
        self.is_fifo = all(type(plugin) is Priority for _, plugin in self._hooks)
        self.orders_by_user = all(type(plugin) in (Priority, Fair) for _, plugin in self._hooks)
        """Whether each user's groups go by priority and age."""
        self.order_varies = any(plugin.order_varies for _, plugin in self._hooks)
        self._now_ms = 0

    def place_of(self, job: Job, now_ms: int) -> Place:
        if self.is_fifo:
            return [(job.priority,)], age(job)
        return PluginSet.task_rank(self._hooks, job, self._history, now_ms), age(job)

    def place_of_group(self, group: Group, now_ms: int) -> Place:
        group.error = None
        try:
            return self.place_of(group.head(), now_ms)
        except PluginError as error:
            group.error = error
            return [(-math.inf,)], age(group.head())

    def place_now(self, group: Group) -> Place:
        return self.place_of_group(group, self._now_ms)

    def begin_cycle(self, now_ms: int) -> None:
        self._now_ms = now_ms
        if self.order_varies:
            self.active.begin_cycle()
            self.leaders.begin_cycle()
