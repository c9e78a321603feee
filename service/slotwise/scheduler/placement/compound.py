"""The thorough search for a compound whose members crowd each other out."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.events import Allocation
from slotwise.scheduler.plugins.placement import cu_units, domains
from slotwise.scheduler.pool.hosts import Amounts, Columns
from slotwise.scheduler.pool.ledger import TentativeCharges
from slotwise.scheduler.request.model import Part

if TYPE_CHECKING:
    from slotwise.scheduler.placement.search import Search

MAX_STEPS = 40_000
"""A step is a look at one host. It is a count and not a time, so that a replay stops there too."""
_STEPS_PER_MEMBER = 10
_STEPS_PER_PLACEMENT = 30

_Buckets = list[tuple[int, int]]
"""Pairs of a host's column and the slots that go there."""


class CutShortError(Exception):
    """The search ended with neither a placement nor a proof that there is none."""


class CompoundSearch:
    """Backtracks over every way to place the members, the one with least room to spare first."""

    def __init__(self, search: "Search", parts: Sequence[Part]) -> None:
        self._search, self._room, self._parts = search, search.room, parts
        self._resources = sorted({term.resource for part in parts for term in part.on_host})
        self._steps_left = MAX_STEPS
        # A `select` reads the hosts as they are before any member is placed, so order is no matter.
        self._eligible = {part: search.eligible(part) for part in parts}

    def run(self) -> list[Allocation] | None:
        """Each member's allocation at its fewest slots, or None if it is proved not to fit."""
        if not self._sums_allow():
            return None
        if self._search.plugins.splits_its_own_way:
            raise CutShortError
        placed = self._place(list(self._parts))
        return [placed[part] for part in self._parts] if placed else None

    def _sums_allow(self) -> bool:
        """Whether the hosts that the members may use have enough of each resource between them."""
        room, needs = self._room, dict.fromkeys(self._resources, 0)
        usable = ~room.table.everywhere
        for part in self._parts:
            usable = usable | self._eligible[part]
            for term in part.on_host:
                needs[term.resource] += term.total(part.slots)
        return all(
            np.maximum(room.usable(resource)[usable], 0).sum(dtype=float) >= amount
            for resource, amount in needs.items()
        )

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise CutShortError

    def _place(self, parts: list[Part]) -> dict[Part, Allocation] | None:
        if not parts:
            return {}
        search, room = self._search, self._room
        self._spend(_STEPS_PER_MEMBER * len(parts))
        capacities = [
            search.capacity(part, search.unvetoed(part, self._eligible[part])) for part in parts
        ]
        spare = [int(each.sum()) - part.slots for part, each in zip(parts, capacities, strict=True)]
        if min(spare) < 0 or not _enough_slots_to_share(parts, capacities, room.usable(SLOTS)):
            return None
        at = spare.index(min(spare))
        part, rest = parts[at], parts[:at] + parts[at + 1 :]
        with contextlib.closing(self._allocations(part, capacities[at], capacities)) as choices:
            for allocation in choices:
                with TentativeCharges() as tentative:
                    tentative.charge(room.ledgers, room.account, allocation, as_task=False)
                    if (placed := self._place(rest)) is not None:
                        return placed | {part: allocation}
        return None

    def _allocations(
        self, part: Part, capacity: Amounts, of_all: list[Amounts]
    ) -> Generator[Allocation, None, None]:
        """Every way to place one member, from the hosts that the fewest others could use."""
        room, hosts = self._room, capacity.nonzero()[0]
        rivals = np.count_nonzero([each[hosts] for each in of_all], axis=0)
        keys = self._search.keys(part, part.largest_bucket, hosts)
        preferences = [-key[hosts] for key in reversed(keys)]
        roomiest = -np.minimum(capacity[hosts], part.slots)
        hosts = hosts[np.lexsort([*preferences, roomiest, rivals])]
        traits = [*of_all, *self._traits()]

        def kind(host: int) -> tuple[object, ...]:
            return tuple(each.item(host) for each in traits)

        for buckets in self._splits(part, hosts.tolist(), capacity[hosts], kind):
            self._spend(_STEPS_PER_PLACEMENT)
            columns, sizes = zip(*sorted(buckets, key=lambda each: -each[1]), strict=True)
            allocation = self._search.allocate(part, sizes, columns)
            if self._search.within_pool(part, part.slots, len(sizes)) and (
                not (room.limited and room.account.subset_caps)
                or all(check.passed for check in room.checks_on(allocation))
            ):
                yield allocation

    def _traits(self) -> Iterator[Amounts | Columns]:
        """With the members' capacities, all that tells one host from another."""
        room = self._room
        yield from (room.usable(resource).copy() for resource in self._resources)
        yield from (room.hosts_of(cap) * 1 for cap in room.account.subset_caps)
        for part in self._parts:
            yield from (units for units, _ in self._spans(part))

    def _spans(self, part: Part) -> list[tuple[Columns, int]]:
        """Each grouping of the hosts that binds the member, and how many groups it may span."""
        member, table, spans = part.member, self._room.table, []
        if self._search.topology and member.same:
            spans.append((domains(table, member.same), 1))
        if self._search.topology and member.cu and member.cu.max_units:
            units = cu_units(table, member.cu.label, self._search.plugins.topology)
            spans.append((units, member.cu.max_units))
        return spans

    def _splits(
        self, part: Part, hosts: list[int], capacity: Amounts, kind: Callable[[int], object]
    ) -> Iterator[_Buckets]:
        """Every way to deal the slots out. Of hosts that are alike, only the first is tried."""
        from_here, spans = capacity[::-1].cumsum()[::-1], self._spans(part)

        def choices(start: int, left: int, taken: _Buckets) -> Iterator[tuple[int, int]]:
            seen = set()
            for at in range(start, len(hosts)):
                if from_here.item(at) < left:
                    return
                self._spend(1)
                host = hosts[at]
                if (alike := kind(host)) in seen:
                    continue
                seen.add(alike)
                if all(len({*(u[h] for h, _ in taken), u[host]}) <= most for u, most in spans):
                    for size in _sizes(part, left, capacity.item(at)):
                        self._spend(1)
                        yield at, size

        taken: _Buckets = []
        stack = [(choices(0, part.slots, taken), part.slots)]
        while stack:
            del taken[len(stack) - 1 :]
            choice, left = next(stack[-1][0], None), stack[-1][1]
            if choice is None:
                stack.pop()
                continue
            taken.append((hosts[choice[0]], choice[1]))
            if left == choice[1]:
                yield taken.copy()
            else:
                stack.append((choices(choice[0] + 1, left - choice[1], taken), left - choice[1]))


def _sizes(part: Part, left: int, capacity: int) -> Sequence[int]:
    """The buckets that `span` allows on one host, largest first."""
    if part.one_host:
        return [left] if left <= capacity else []
    if part.ptile:
        return [size for size in (part.ptile, left % part.ptile) if 0 < size <= min(left, capacity)]
    return range(min(left, capacity) // part.block * part.block, 0, -part.block)


def _enough_slots_to_share(parts: list[Part], capacities: list[Amounts], slots: Amounts) -> bool:
    """Whether, for each member's hosts, the members that have no others fit in their slots."""
    usable = np.array(capacities) > 0
    if len(parts) ** 2 * slots.size > 2**22:
        return True
    confined = np.asarray((usable[None, :, :] <= usable[:, None, :]).all(axis=2))
    return bool((confined @ [part.slots for part in parts] <= usable @ np.maximum(slots, 0)).all())
