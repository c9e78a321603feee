"""A cluster queue: groups of pending jobs, active or parked behind gates."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from slotwise.farmfile.model import Queue
from slotwise.scheduler.events import Job, Shape
from slotwise.scheduler.model.decisions import GroupKey, Why
from slotwise.scheduler.placement.conditions import Always, Condition
from slotwise.scheduler.plugins.api import Rank
from slotwise.scheduler.plugins.orders import Priority
from slotwise.scheduler.plugins.plugin_set import PluginError, PluginSet
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import QueueNode
from slotwise.scheduler.queues.job_list import JobList, age
from slotwise.scheduler.request.model import Need, is_costly

Place = tuple[list[Rank], tuple[int, int, str]]
"""A job's place in its queue: what the plugins say, and then its age."""
Entry = tuple[Place, int, "Group"]


class Group(JobList):
    """Pending jobs that differ only in age. They wait together, and only the oldest is tried."""

    __slots__ = (
        "_need", "_need_of", "account", "entry", "error", "gate", "is_costly", "key",
        "no_victims_at", "queue", "why",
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
        self.gate: Gate | None = None
        self.entry: Entry | None = None
        """The group's entry in its gate's heap. Any other entry for it there is stale."""
        self.error: Exception | None = None
        """The error of a plugin that failed to rank the group, for as long as it fails."""
        self.no_victims_at = -1
        """The pool's count of changes when a search for victims last found none."""

    @property
    def need(self) -> Need:
        """The parsed request. It is made at the first try, so that queueing is always cheap."""
        need = self._need = self._need or self._need_of(self.key.shape)
        return need

    def forget_need(self) -> None:
        self._need = None


class GateKey(NamedTuple):
    """What the groups behind one gate wait for. Any one of the conditions opens the gate."""

    conditions: tuple[Condition, ...]
    may_lead: bool = False
    """Whether a group here could be the first in its queue that does not fit. That group books
    room or blocks the queue, so a cycle must look at it even while the gate is closed."""
    evicts_at: int | None = None
    """The priority of its groups, if eviction could make room for them."""
    hopeless_at: int | None = None
    """For untried groups that no idle farm could hold: the hosts' layout when that was found."""


ACTIVE = GateKey((Always(), Always()))
"""The key of an open gate, for groups that no cycle has tried yet."""


class Gate:
    """Groups that wait for the same thing. Waking any number of them costs one test."""

    __slots__ = ("closed_at", "groups", "heap", "key", "ordered_in")

    def __init__(self, key: GateKey) -> None:
        self.key = key
        self.groups: dict[Group, None] = {}
        self.heap: list[Entry] = []
        self.closed_at = -1
        """The pool's count of releases when its conditions were last found false."""
        self.ordered_in = -1
        """The last cycle that sorted it, in a queue whose order varies."""

    def is_open(self, pool: Pool) -> bool:
        if self.closed_at != pool.changes.releases:
            for condition in self.key.conditions:
                if condition.met(pool):
                    return True
            self.closed_at = pool.changes.releases
        return False


class ClusterQueue:
    """The pending groups of one queue of the farm file, in order behind their gates."""

    def __init__(self, node: QueueNode | None, pool: Pool, plugins: PluginSet) -> None:
        """Jobs whose queue or namespace does not exist wait in one with no node."""
        self.node = node
        self.name = node.name if node else ""
        self.config = node.config if node else Queue()
        self.evicts = self.config.reclaim or self.config.preempt
        self.groups: dict[Group, None] = {}
        self.gates: dict[GateKey, Gate] = {}
        self._history = pool.history
        self._hooks = plugins.order_hooks(self.config)
        self.is_fifo = all(type(plugin) is Priority for _, plugin in self._hooks)
        self.order_varies = any(plugin.order_varies for _, plugin in self._hooks)
        self._unplaced: dict[Group, None] = {}
        self._serial = itertools.count()
        self._cycle = 0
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

    def park(self, group: Group, key: GateKey) -> None:
        self.unpark(group)
        gate = self.gates.get(key) or self.gates.setdefault(key, Gate(key))
        gate.groups[group] = None
        group.gate = gate
        self._unplaced[group] = None

    def unpark(self, group: Group) -> None:
        if gate := group.gate:
            del gate.groups[group]
            self._unplaced.pop(group, None)
            group.gate = group.entry = None
            if not gate.groups:
                del self.gates[gate.key]

    def touch(self, group: Group) -> None:
        """Notes that the group's oldest job, and so its place in line, may have changed."""
        if group.gate:
            self._unplaced[group] = None

    def activate_all(self) -> None:
        for group in self.groups:
            if group.gate:
                self.park(group, ACTIVE)

    def begin_cycle(self, now_ms: int) -> None:
        self._cycle += 1
        self._now_ms = now_ms
        if not self.order_varies:
            for group in self._unplaced:
                self.reorder(group)
        self._unplaced.clear()

    def reorder(self, group: Group) -> None:
        place, gate = self.place_of_group(group, self._now_ms), group.gate
        assert gate is not None
        if group.entry is None or group.entry[0] != place:
            group.entry = (place, next(self._serial), group)
            heapq.heappush(gate.heap, group.entry)
            if len(gate.heap) > 2 * len(gate.groups) + 16:
                gate.heap = sorted(each.entry for each in gate.groups if each.entry)

    def first_in(self, gate: Gate) -> Entry | None:
        if self.order_varies and gate.ordered_in != self._cycle:
            gate.ordered_in = self._cycle
            for group in gate.groups:
                group.entry = (self.place_of_group(group, self._now_ms), next(self._serial), group)
            gate.heap = sorted(group.entry for group in gate.groups if group.entry)
        while gate.heap:
            entry = gate.heap[0]
            if entry is not entry[2].entry:
                heapq.heappop(gate.heap)
            elif not self.order_varies:
                return entry
            else:
                # A start may have moved its user back since the gate was sorted.
                self.reorder(entry[2])
                if entry is entry[2].entry:
                    return entry
        return None
