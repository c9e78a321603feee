"""What is free to one account: now, or both now and when bookings fall due."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from slotwise.farmfile.model import TASKS
from slotwise.scheduler.events import Allocation, HostShare
from slotwise.scheduler.model.trace import Check
from slotwise.scheduler.pool.accounts import UNLIMITED, Account, Cap
from slotwise.scheduler.pool.gpus import gpu_layout, gpus_held
from slotwise.scheduler.pool.hosts import Amounts, Mask
from slotwise.scheduler.pool.ledger import (
    JOBS,
    Ledger,
    Row,
    counted,
    free_in_all,
    gpus_free_in_all,
    host_cap_use,
    shared_key,
    subset_cap_use,
    totals,
)
from slotwise.scheduler.pool.quota import CounterKey


class Room:
    """What one account may still take in all of some ledgers. The first one ranks hosts."""

    __slots__ = ("account", "ledgers", "limited", "shared", "table")

    def __init__(
        self, ledgers: Sequence[Ledger], account: Account, shared: Mapping[str, int]
    ) -> None:
        self.ledgers = ledgers
        self.table = ledgers[0].table
        self.account = account
        self.shared = shared
        """The pool's count of each shared resource."""
        self.limited = True
        """False to ask what would fit without limits and quota."""

    def free(self, row: Row) -> Amounts:
        ledgers = self.ledgers
        return ledgers[0].free(row) if len(ledgers) == 1 else free_in_all(ledgers, row)

    def free_gpus(self) -> Amounts:
        return gpus_free_in_all(self.ledgers)

    def free_slots(self) -> int:
        """An upper bound on the slots that a job could get."""
        return min(map(Ledger.free_slots, self.ledgers))

    def used(self, key: CounterKey) -> int:
        return max([ledger.counts.get(key, 0) for ledger in self.ledgers])

    def free_shared(self, resource: str) -> int:
        return self.shared[resource] - self.used(shared_key(resource))

    def usable(self, resource: str) -> Amounts:
        """What is free on each host, within the limits that concern hosts."""
        free = self.free(resource)
        if self.account.by_host:
            for _, left in self.host_limits(resource):
                free = np.minimum(free, left)
        return free

    def vacant(self) -> Mask:
        """The hosts with no job on them."""
        return self.free(JOBS) >= 0

    def takes_a_task(self) -> Mask:
        allowed = self.table.everywhere
        for _, left in self.host_limits(TASKS):
            allowed = allowed & (left > 0)
        return allowed

    def host_limits(self, resource: str) -> Iterator[tuple[str, Amounts]]:
        """Each limit that concerns hosts, with what it leaves on each."""
        if not self.limited:
            return
        for row in self.account.host_caps:
            if row.resource == resource:
                yield row.limit, self.free(row)
        for cap in self.account.subset_caps:
            if cap.resource == resource:
                left = cap.amount - self.used(cap.key)
                yield cap.limit, np.where(self.hosts_of(cap), left, UNLIMITED)

    def hosts_of(self, cap: Cap) -> Mask:
        return self.table.derived(cap.hosts, lambda: self.table.named(cap.hosts))

    def headroom(self, resource: str) -> int:
        """How much more the pool-wide limits, the quota and a shared count allow."""
        left = self.free_shared(resource) if resource in self.shared else UNLIMITED
        if self.limited and resource in self.account.capped:
            for cap in self.account.caps.get(resource, ()):
                left = min(left, cap.amount - self.used(cap.key))
            if resource in self.account.quota:
                left = min(left, self._quota_headroom(resource))
        return left

    def _quota_headroom(self, resource: str) -> int:
        node = self.account.node
        assert node is not None
        return min([node.headroom(ledger.counts, resource) for ledger in self.ledgers])

    def checks(self, resource: str, needs: int) -> Iterator[Check]:
        """The numbers behind `headroom`."""
        for cap in self.account.caps.get(resource, ()):
            yield Check("limit", cap.limit, resource, self.used(cap.key), cap.amount, needs)
        if (node := self.account.node) and resource in self.account.quota:
            used = self.used(node.key(resource))
            may_use = used + self._quota_headroom(resource)
            yield Check("quota", node.name, resource, used, may_use, needs, node.quota[resource])
        if resource in self.shared:
            used = self.used(shared_key(resource))
            yield Check("shared", resource, resource, used, self.shared[resource], needs)

    def checks_on(self, allocation: Allocation) -> Iterator[Check]:
        """Every limit, quota and shared count that bears on an allocation."""
        for resource, amount in totals(allocation).items():
            yield from self.checks(resource, amount)
        for row, host, amount in host_cap_use(self.account, allocation):
            at = self.table.column[host]
            if (most := row.total(self.table).item(at)) < UNLIMITED:
                used = most - self.free(row).item(at)
                yield Check("limit", f"{row.limit} on {host}", row.resource, used, most, amount)
        on_subsets = subset_cap_use(self.account, allocation)
        for cap in self.account.subset_caps:
            if amount := on_subsets[cap.key]:
                used = self.used(cap.key)
                yield Check("limit", cap.limit, cap.resource, used, cap.amount, amount)

    def admits(self, allocation: Allocation) -> bool:
        """Whether just this allocation fits."""
        column = self.table.column
        for share in allocation.hosts:
            if share.host not in column or share.host in self.table.closed:
                return False
            if self.account.exclusive and not self.vacant()[column[share.host]]:
                return False
            if not self._has_room_for(share, column[share.host]):
                return False
        return all(name in self.shared for name, _ in allocation.shared) and all(
            check.passed for check in self.checks_on(allocation)
        )

    def _has_room_for(self, share: HostShare, at: int) -> bool:
        if any(self.free(name)[at] < count for name, count in counted(share.records).items()):
            return False
        if not share.devices:
            return True
        free = self.free_gpus()[gpu_layout(self.table).span(at)]
        return all(number < free.size and free[number] >= part for number, part in gpus_held(share))

    def copies(self, allocation: Allocation) -> int:
        """How many of an allocation on one host fit."""
        (share,) = allocation.hosts
        at = self.table.column[share.host]
        most = min([self.usable(name).item(at) // n for name, n in counted(share.records).items()])
        for _, left in self.host_limits(TASKS) if self.account.by_host else ():
            most = min(most, left.item(at))
        if self.account.capped or allocation.shared:
            for resource, amount in totals(allocation).items():
                most = min(most, self.headroom(resource) // amount)
        return int(most)
