"""The sums of what is in use, and tentative charges that change them for a while."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from slotwise.common.units import GPU, PARTS_PER_GPU, to_count
from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.scheduler.events import Allocation, Record
from slotwise.scheduler.pool.accounts import Account, HostCap
from slotwise.scheduler.pool.gpus import gpu_layout, gpus_held
from slotwise.scheduler.pool.hosts import Amounts, HostTable, Scores
from slotwise.scheduler.pool.quota import CounterKey
from slotwise.scheduler.pool.running import Run

JOBS = 0
"""The row that counts the jobs on a host."""
_LOCKS = 1
"""The row that counts the exclusive ones. A host with any has no slot free."""
_FIRST_GPU = 2
"""The row of a host's GPU number 0. Its other GPUs follow."""
Row = str | HostCap | int


def shared_key(resource: str) -> CounterKey:
    return ("shared", resource)


class Ledger:
    """What is in use on each host, and under each limit, quota and shared resource.

    These are plain sums, so the order of charges never matters. A charge touches only
    dictionaries. The arrays catch up when a search next reads them, for the hosts that changed.
    Amounts are as `to_count` gives them, so GPUs are in thousandths.
    """

    def __init__(self, table: HostTable) -> None:
        self.table = table
        self.counts: defaultdict[CounterKey, int] = defaultdict(int)
        self.on_host: defaultdict[str, defaultdict[Row, int]] = defaultdict(_no_use)
        self._changed: set[str] = set()
        self._layout = -1
        self._rows: dict[Row, tuple[Amounts, Amounts]] = {}
        self._fullness: Scores = np.zeros(0)
        self._free_slots = 0
        self._free_gpus: Amounts | None = None

    @classmethod
    def with_no_slots_on(cls, table: HostTable, columns: Iterable[int]) -> Self:
        ledger = cls(table)
        for at in columns:
            ledger.on_host[table.names[at]][_LOCKS] = 1
        return ledger

    def copy(self) -> "Ledger":
        other = Ledger(self.table)
        other.counts.update(self.counts)
        other.on_host.update((host, used.copy()) for host, used in self.on_host.items())
        return other

    def charge(
        self, account: Account, allocation: Allocation, times: int, *, as_task: bool = True
    ) -> None:
        """Adds an allocation `times` over, or gives it back if that is negative.

        `as_task` is False for a part of a job, which must not count as one more task.
        """
        counts, counters = self.counts, account.counters
        for share in allocation.hosts:
            used = self.on_host[share.host]
            self._changed.add(share.host)
            if as_task:
                used[JOBS] += times
                if account.exclusive:
                    used[_LOCKS] += times
            for resource, amount in share.records:
                if resource == GPU:
                    amount = to_count(GPU, amount)
                    for number, part in gpus_held(share):
                        used[_FIRST_GPU + number] += part * times
                count = int(amount) * times
                used[resource] += count
                for key in counters[resource]:
                    counts[key] += count
        for resource, amount in allocation.shared:
            for key in (shared_key(resource), *counters[resource]):
                counts[key] += to_count(resource, amount) * times
        if as_task:
            for key in counters[TASKS]:
                counts[key] += times
        if account.by_host:
            for cap, host, count in host_cap_use(account, allocation, as_task):
                self.on_host[host][cap] += count * times
            for key, count in subset_cap_use(account, allocation, as_task).items():
                counts[key] += count * times

    def free(self, row: Row) -> Amounts:
        """What each host has free. A lowered total or an earmark can take that below zero.

        Of GPUs it is what one task could get, as the free parts of several don't add up.
        """
        if self._changed or self._layout != self.table.layout:
            self._catch_up()
        return (self._rows.get(row) or self._build(row))[1]

    def free_gpus(self) -> Amounts:
        """What is free on each GPU, in the order of `GpuLayout`."""
        self.free(GPU)
        assert self._free_gpus is not None
        return self._free_gpus

    def fullness(self) -> Scores:
        """The part of each host's slots that is in use."""
        self.free(SLOTS)
        return self._fullness

    def free_slots(self) -> int:
        """The free slots of all hosts, accepting or not."""
        self.free(SLOTS)
        return self._free_slots

    def _catch_up(self) -> None:
        if self._layout != self.table.layout:
            self._start_over()
        else:
            column = self.table.column
            for host in self._changed:
                if host in column:
                    self._refresh(column[host], self.on_host[host])
        self._changed.clear()

    def _refresh(self, at: int, used: dict[Row, int]) -> None:
        for row, (total, free) in self._rows.items():
            whole, taken = total.item(at), used.get(row, 0)
            if row == SLOTS:
                taken = max(taken, whole) if used.get(_LOCKS) else taken
                self._free_slots += max(0, whole - taken) - max(0, free.item(at))
                self._fullness[at] = taken / max(whole, 1)
            free[at] = whole - taken
        if self._free_gpus is not None and GPU in used:
            self._refresh_gpus(at, used)

    def _refresh_gpus(self, at: int, used: dict[Row, int]) -> None:
        assert self._free_gpus is not None
        span, free = gpu_layout(self.table).span(at), self._rows[GPU][1]
        rows = range(_FIRST_GPU, _FIRST_GPU + span.stop - span.start)
        if each := [PARTS_PER_GPU - used.get(row, 0) for row in rows]:
            self._free_gpus[span] = each
            free[at] = min(free.item(at), max(each.count(PARTS_PER_GPU) * PARTS_PER_GPU, *each))

    def _start_over(self) -> None:
        self._layout = self.table.layout
        self._rows.clear()
        self._free_gpus = None
        for host in [host for host, used in self.on_host.items() if not any(used.values())]:
            del self.on_host[host]
        total, free = self._build(SLOTS)
        locked = self.table.named(host for host, used in self.on_host.items() if used.get(_LOCKS))
        np.minimum(free, 0, out=free, where=locked)
        self._fullness = (total - free) / np.maximum(total, 1)
        self._free_slots = int(np.maximum(free, 0).sum())

    def _build(self, row: Row) -> tuple[Amounts, Amounts]:
        if isinstance(row, int):
            total = np.zeros(len(self.table.names), np.int64)
        else:
            total = self.table.total(row) if isinstance(row, str) else row.total(self.table)
        free, column = total.copy(), self.table.column
        for host, used in self.on_host.items():
            if used.get(row) and host in column:
                free[column[host]] -= used[row]
        self._rows[row] = total, free
        if row == GPU:
            self._free_gpus = np.full(gpu_layout(self.table).size, PARTS_PER_GPU)
            for host, used in self.on_host.items():
                if used.get(GPU) and host in column:
                    self._refresh_gpus(column[host], used)
        return total, free


def free_in_all(ledgers: Sequence[Ledger], row: Row) -> Amounts:
    """What each host has free in every one of the ledgers."""
    free = ledgers[0].free(row)
    if len(ledgers) == 1:
        return free
    for ledger in ledgers[1:]:
        free = np.minimum(free, ledger.free(row))
    if row == GPU:
        return gpu_layout(ledgers[0].table).for_one_task(gpus_free_in_all(ledgers), free)
    return free


def gpus_free_in_all(ledgers: Sequence[Ledger]) -> Amounts:
    return functools.reduce(np.minimum, map(Ledger.free_gpus, ledgers))


def counted(records: Iterable[Record]) -> dict[str, int]:
    """Records in the ledger's units."""
    return {resource: to_count(resource, amount) for resource, amount in records}


def _no_use() -> defaultdict[Row, int]:
    return defaultdict(int)


def host_cap_use(
    account: Account, allocation: Allocation, as_task: bool = True
) -> list[tuple[HostCap, str, int]]:
    return [
        (cap, share.host, amount)
        for share in allocation.hosts
        for resource, amount in (*counted(share.records).items(), (TASKS, int(as_task)))
        for cap in account.host_caps
        if cap.resource == resource
    ]


def subset_cap_use(
    account: Account, allocation: Allocation, as_task: bool = True
) -> dict[CounterKey, int]:
    use = {}
    for cap in account.subset_caps:
        shares = [share for share in allocation.hosts if share.host in cap.hosts]
        if cap.resource == TASKS:
            use[cap.key] = int(as_task and bool(shares))
        else:
            use[cap.key] = sum(counted(share.records).get(cap.resource, 0) for share in shares)
    return use


def totals(allocation: Allocation) -> dict[str, int]:
    """The sum of each resource in an allocation, in the ledger's units, with `TASKS` as 1."""
    amounts = {TASKS: 1}
    for records in (*(share.records for share in allocation.hosts), allocation.shared):
        for resource, amount in records:
            amounts[resource] = amounts.get(resource, 0) + to_count(resource, amount)
    return amounts


class TentativeCharges:
    """Charges that are all taken back when the `with` block ends, even by an error.

    A search never commits piecemeal: its caller charges the finished allocation in one step.
    """

    def __init__(self) -> None:
        self._made: list[tuple[Ledger, Account, Allocation, int, bool]] = []

    def charge(
        self,
        ledgers: Iterable[Ledger],
        account: Account,
        allocation: Allocation,
        times: int = 1,
        *,
        as_task: bool = True,
    ) -> None:
        for ledger in ledgers:
            ledger.charge(account, allocation, times, as_task=as_task)
            self._made.append((ledger, account, allocation, times, as_task))

    def release(self, ledger: Ledger, runs: Iterable[Run]) -> None:
        """Takes running jobs off a ledger, as if they had ended."""
        for run in runs:
            self.charge([ledger], run.account, run.held, -1)

    def roll_back(self) -> None:
        while self._made:
            ledger, account, allocation, times, as_task = self._made.pop()
            ledger.charge(account, allocation, -times, as_task=as_task)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.roll_back()
