"""Which numbered units of each device are taken."""

import itertools
from dataclasses import replace

from slotwise.common.units import GPU
from slotwise.farmfile.model import MAX_DEVICE_UNITS, Farm
from slotwise.scheduler.events import Allocation, HostShare
from slotwise.scheduler.pool.hosts import HostTable


class Devices:
    """The device units in use. On a host with over `MAX_DEVICE_UNITS`, they get no numbers.

    GPUs are not among them. They can be shared, so the search picks them, by the ledger.
    """

    def __init__(self, farm: Farm, table: HostTable) -> None:
        self._table = table
        self.names = frozenset(filter(farm.is_device, farm.resources)) - {GPU}
        self._gpu_is_device = farm.is_device(GPU)
        self.taken: dict[tuple[str, str], set[int]] = {}

    def numbered(self, allocation: Allocation) -> Allocation:
        """The allocation with the lowest free units. They stay free until `take`."""
        return replace(allocation, hosts=tuple(map(self._numbered, allocation.hosts)))

    def _numbered(self, share: HostShare) -> HostShare:
        devices, capacity = list(share.devices), self._table.by_name[share.host].resources
        for resource, amount in share.records:
            if resource in self.names and capacity.get(resource, 0) <= MAX_DEVICE_UNITS:
                taken = self.taken.get((share.host, resource), ())
                free = itertools.filterfalse(taken.__contains__, itertools.count())
                devices.append((resource, tuple(itertools.islice(free, int(amount)))))
        return replace(share, devices=tuple(sorted(devices)))

    def lacks_gpu_numbers(self, allocation: Allocation) -> bool:
        """Whether it was made while `gpu` was no device, or by a release that chose GPUs later."""
        hosts = self._table.by_name
        return self._gpu_is_device and any(
            GPU in dict(share.records) and GPU not in dict(share.devices)
            for share in allocation.hosts
            if share.host in hosts and hosts[share.host].resources.get(GPU, 0) <= MAX_DEVICE_UNITS
        )

    def take(self, allocation: Allocation) -> None:
        for share in allocation.hosts:
            for resource, units in share.devices:
                if resource != GPU:
                    self.taken.setdefault((share.host, resource), set()).update(units)

    def give_back(self, allocation: Allocation) -> None:
        for share in allocation.hosts:
            for resource, units in share.devices:
                if resource != GPU:
                    self.taken[share.host, resource].difference_update(units)
