"""Gauges: numbers read off the pool, each of which a job needs to be at some level.

A job's demand is necessary for it to fit, but need not be enough. So skipping a job whose demand is
not met changes no decision. Starting a job raises no gauge but `Scarcity`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.request.model import Clause
from slotwise.scheduler.placement.select import split_filter
from slotwise.scheduler.pool.accounts import Account, HostCap
from slotwise.scheduler.pool.hosts import Amounts, Columns
from slotwise.scheduler.pool.ledger import JOBS, Ledger, Row, free_in_all, shared_key
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import CounterKey, QueueNode
from slotwise.scheduler.request.model import HostFilter

WIDEST_SPREAD = 64
"""A wider job is gauged as if it had this many slots, which bounds the cost of a reading."""
_DIVISORS = np.arange(1, WIDEST_SPREAD + 1)


class HostChoice(NamedTuple):
    """The hosts that a member may use whatever their load, and the caps that bind it on each."""

    filter: HostFilter
    caps: tuple[HostCap, ...]
    exclusive: bool


class Supply:
    """What is free in all of some ledgers. It caches, so make a new one after any change."""

    def __init__(self, pool: Pool, ledgers: Sequence[Ledger]) -> None:
        self.pool, self.ledgers = pool, ledgers
        self._open: dict[HostChoice, Columns] = {}
        self._free: dict[tuple[HostChoice, str], Amounts] = {}
        self._spreads: dict[tuple[HostChoice, str], list[float]] = {}

    def used(self, key: CounterKey) -> int:
        if len(self.ledgers) == 1:
            return self.ledgers[0].counts.get(key, 0)
        return max([ledger.counts.get(key, 0) for ledger in self.ledgers])

    def free(self, gauge: "HostGauge", resource: str) -> Amounts:
        """The free amount on each of the gauge's hosts that has a slot to give."""
        key = gauge.hosts, resource
        if key not in self._free:
            self._free[key] = self._usable(gauge.hosts, resource)[self._open_hosts(gauge)]
        return self._free[key]

    def spread(self, gauge: "HostGauge") -> list[float]:
        """For 1, 2, 3... slots, the most of the gauge's resource that each of them could have."""
        key = gauge.hosts, gauge.resource
        if key not in self._spreads:
            slots, free = self.free(gauge, SLOTS), self.free(gauge, gauge.resource)
            if free.size > WIDEST_SPREAD:
                best = np.argpartition(free, -WIDEST_SPREAD)[-WIDEST_SPREAD:]
                slots, free = slots[best], free[best]
            shares = (free[:, None] / _DIVISORS)[slots[:, None] >= _DIVISORS]
            self._spreads[key] = np.sort(shares)[: -WIDEST_SPREAD - 1 : -1].tolist()
        return self._spreads[key]

    def _open_hosts(self, gauge: "HostGauge") -> Columns:
        hosts, table = gauge.hosts, self.pool.table
        if hosts not in self._open:
            mask = self._usable(hosts, SLOTS) > 0
            if any(hosts.filter):
                room = self.pool.room(gauge.account)
                mask &= split_filter(hosts.filter, gauge.clauses, room).fixed
            if table.closed:
                mask &= table.accepting
            if hosts.exclusive:
                mask &= self.least_free(JOBS) >= 0
            for cap in hosts.caps:
                if cap.resource == TASKS:
                    mask &= self.least_free(cap) > 0
            self._open[hosts] = mask.nonzero()[0]
        return self._open[hosts]

    def _usable(self, hosts: HostChoice, resource: str) -> Amounts:
        free = self.least_free(resource)
        for cap in hosts.caps:
            if cap.resource == resource:
                free = np.minimum(free, self.least_free(cap))
        return free

    def least_free(self, row: Row) -> Amounts:
        return free_in_all(self.ledgers, row)


class Gauge(Hashable, Protocol):
    def read(self, supply: Supply) -> float: ...


@dataclass(frozen=True, slots=True)
class CapLeft:
    """What is left under a cap on one of the ledger's counters."""

    key: CounterKey
    cap: int

    def read(self, supply: Supply) -> float:
        return self.cap - supply.used(self.key)


@dataclass(frozen=True, slots=True)
class ThrottleLeft:
    array: str
    throttle: int

    def read(self, supply: Supply) -> float:
        return self.throttle - supply.pool.in_array[self.array]


@dataclass(frozen=True, slots=True)
class QuotaLeft:
    node: QueueNode
    resource: str
    or_own: bool
    """Whether to count the queue's own quota as left while others have borrowed it."""

    def read(self, supply: Supply) -> float:
        node, resource = self.node, self.resource
        left = min([node.headroom(ledger.counts, resource) for ledger in supply.ledgers])
        own = node.quota[resource] - supply.used(node.key(resource))
        return max(left, own) if self.or_own else left


@dataclass(frozen=True, slots=True)
class SharedFree:
    resource: str

    def read(self, supply: Supply) -> float:
        return supply.pool.shared[self.resource] - supply.used(shared_key(self.resource))


@dataclass(frozen=True, slots=True)
class SlotsFree:
    """The free slots of all the hosts that are accepting."""

    def read(self, supply: Supply) -> float:
        table = supply.pool.table
        if len(supply.ledgers) == 1 and not table.closed:
            return supply.ledgers[0].free_slots()
        return float(np.maximum(supply.least_free(SLOTS)[table.accepting], 0).sum())


@dataclass(frozen=True, slots=True)
class SlotsElsewhere:
    """The free slots of the accepting hosts that a job does not avoid."""

    avoided: tuple[str, ...]

    def read(self, supply: Supply) -> float:
        table = supply.pool.table
        others = table.accepting & ~table.named(self.avoided)
        return float(np.maximum(supply.least_free(SLOTS)[others], 0).sum())


@dataclass(frozen=True, slots=True)
class HostGauge:
    """The base of the gauges that read one resource on a choice of hosts."""

    hosts: HostChoice
    resource: str
    slots: int
    clauses: tuple[Clause, ...] = field(compare=False)
    """The parsed form of the filter's `select`."""
    account: Account = field(compare=False)


class InAll(HostGauge):
    """What the hosts have free between them."""

    def read(self, supply: Supply) -> float:
        return float(supply.free(self, self.resource).sum())


class OnOneHost(HostGauge):
    """The most that is free on a host which has `slots` free too."""

    def read(self, supply: Supply) -> float:
        if self.resource not in supply.pool.table.resources:
            return math.inf  # In a `select`, the name may now be that of a label.
        free = supply.free(self, self.resource)[supply.free(self, SLOTS) >= self.slots]
        return float(free.max()) if free.size else -math.inf


class ForEachSlot(HostGauge):
    """The most that each of `slots` could have, when they may go on any of the hosts."""

    def read(self, supply: Supply) -> float:
        shares = supply.spread(self)
        return shares[self.slots - 1] if self.slots <= len(shares) else -math.inf


class Scarcity(HostGauge):
    """Minus the least that is free on a host with a free slot, for such as `select[mem<100]`."""

    def read(self, supply: Supply) -> float:
        if self.resource not in supply.pool.table.resources:
            return math.inf
        free = supply.free(self, self.resource)
        return -float(free.min()) if free.size else -math.inf
