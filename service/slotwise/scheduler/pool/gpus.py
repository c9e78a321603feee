"""Every GPU of the pool in one array, host after host. Amounts are in thousandths of a GPU."""

from collections.abc import Iterator

import numpy as np

from slotwise.common.units import GPU, PARTS_PER_GPU, to_count
from slotwise.farmfile.model import MAX_DEVICE_UNITS
from slotwise.scheduler.events import HostShare
from slotwise.scheduler.pool.hosts import Amounts, Columns, HostTable


class GpuLayout:
    """Where each host's GPUs are in the array. A host with over `MAX_DEVICE_UNITS` has none."""

    def __init__(self, table: HostTable) -> None:
        counts = table.total(GPU) // PARTS_PER_GPU
        self.counts: Amounts = np.where(counts <= MAX_DEVICE_UNITS, counts, 0)
        self.starts: Amounts = self.counts.cumsum() - self.counts
        self.size = int(self.counts.sum())
        self._hosts = self.counts.nonzero()[0]

    def span(self, column: int) -> slice:
        start = self.starts.item(column)
        return slice(start, start + self.counts.item(column))

    def positions(self, columns: Columns) -> tuple[Columns, Columns]:
        """The GPUs of these hosts, and where each host's begin in that list."""
        counts = self.counts[columns]
        firsts = counts.cumsum() - counts
        return np.arange(counts.sum()) + (self.starts[columns] - firsts).repeat(counts), firsts

    def by_host(self, combine: np.ufunc, values: Amounts) -> Amounts:
        """A value for each GPU, combined into one for each host. A host with none gets 0."""
        combined = np.zeros(self.counts.size, np.int64)
        combined[self._hosts] = combine.reduceat(values, self.starts[self._hosts])
        return combined

    def for_one_task(self, free: Amounts, at_most: Amounts) -> Amounts:
        """The most that a task could get on each host: its unused GPUs, or else part of one."""
        unused = self.by_host(np.add, free * (free == PARTS_PER_GPU))
        most = np.maximum(unused, self.by_host(np.maximum, free))
        return np.where(self.counts > 0, np.minimum(most, at_most), at_most)


def gpu_layout(table: HostTable) -> GpuLayout:
    return table.derived("gpu layout", lambda: GpuLayout(table))


def gpus_held(share: HostShare) -> Iterator[tuple[int, int]]:
    """The number of each GPU that a job holds on a host, and how much of it."""
    for resource, numbers in share.devices:
        if resource == GPU:
            each = min(to_count(GPU, dict(share.records)[GPU]), PARTS_PER_GPU)
            yield from ((number, each) for number in numbers)
