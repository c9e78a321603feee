"""Which numbered units of each device are taken."""

import itertools
from dataclasses import replace

from slotwise.farmfile.model import MAX_DEVICE_UNITS, Farm
from slotwise.scheduler.events import Allocation, HostShare
from slotwise.scheduler.pool.hosts import HostTable


class Devices:
    """The device units in use. On a host with over `MAX_DEVICE_UNITS`, they get no numbers."""

    def __init__(self, farm: Farm, table: HostTable) -> None:
        self._table = table
        self.names = frozenset(filter(farm.is_device, ["gpu", *farm.resources]))
        self.taken: dict[tuple[str, str], set[int]] = {}

    def numbered(self, allocation: Allocation) -> Allocation:
        """The allocation with the lowest free units. They stay free until `take`."""
        return replace(allocation, hosts=tuple(map(self._numbered, allocation.hosts)))

    def _numbered(self, share: HostShare) -> HostShare:
        devices, capacity = [], self._table.by_name[share.host].resources
        for resource, amount in share.records:
            if resource in self.names and capacity.get(resource, 0) <= MAX_DEVICE_UNITS:
                taken = self.taken.get((share.host, resource), ())
                free = itertools.filterfalse(taken.__contains__, itertools.count())
                devices.append((resource, tuple(itertools.islice(free, amount))))
        return replace(share, devices=tuple(devices))

    def take(self, allocation: Allocation) -> None:
        for share in allocation.hosts:
            for resource, units in share.devices:
                self.taken.setdefault((share.host, resource), set()).update(units)

    def give_back(self, allocation: Allocation) -> None:
        for share in allocation.hosts:
            for resource, units in share.devices:
                self.taken[share.host, resource].difference_update(units)
