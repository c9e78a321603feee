"""The built-in plugins that choose hosts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from slotwise.request.model import Member
from slotwise.scheduler.events import Shape
from slotwise.scheduler.plugins.api import Ask, Hosts, Plugin
from slotwise.scheduler.pool.hosts import Amounts, Columns, HostTable, Scores


class Placement(Plugin):
    """`pack` prefers the fullest host, and `spread` the emptiest."""

    def host_score(self, shape: Shape, member: Member, hosts: Hosts) -> Scores:
        fullness = hosts.fullness()
        return fullness if self.farm.scheduler.placement == "pack" else -fullness


class SpanPlans(Plugin):
    """Splits slots as `span` says, or else over as few hosts as can hold them."""

    def plans(self, ask: Ask, capacity: Amounts) -> Iterable[Sequence[int]]:
        span, slots = ask.member.span, ask.slots
        if span and span.kind == "hosts":
            return [[slots]]
        if span and span.kind == "ptile":
            whole, rest = divmod(slots, span.count)
            return [[span.count] * whole + [rest] * bool(rest)]
        plan = _fewest_hosts(slots, capacity // span.count * span.count if span else capacity)
        return [plan] if plan else []


def _fewest_hosts(slots: int, capacity: Amounts) -> list[int] | None:
    plan: list[int] = []
    while slots:
        largest = int(capacity.max(initial=0))
        if not largest:
            return None
        roomiest = capacity == largest
        count = min(slots // largest, int(np.count_nonzero(roomiest)))
        plan += [largest] * count
        slots -= largest * count
        if 0 < slots < largest and np.count_nonzero(roomiest) > count:
            return [*plan, slots]
        capacity = capacity[~roomiest] if slots else capacity
    return plan


class Topology(Plugin):
    """Keeps a gang to hosts that agree on `same`, in the narrowest level, in the fewest `cu`."""

    def host_subsets(self, ask: Ask, subset: Columns) -> Iterator[Columns]:
        agreeing: Iterable[Columns] = [subset]
        if ask.member.same:
            agreeing = list(self._holding(ask, subset, domains(ask.hosts.table, ask.member.same)))
        levels = self.farm.scheduler.topology
        for depth in range(len(levels), -1, -1):
            for agreed in agreeing:
                units = _units(ask.hosts.table, levels[:depth]) if depth else None
                for level in [agreed] if units is None else self._holding(ask, agreed, units):
                    yield from self._fewest_units(ask, level) if ask.member.cu else [level]

    def _holding(self, ask: Ask, subset: Columns, domain_of: Columns) -> Iterator[Columns]:
        """The domains with room for the whole member: the tightest first, unless spreading."""
        domain_of = domain_of[subset]
        room = _room_by_domain(ask, subset, domain_of)
        enough = (room >= ask.slots).nonzero()[0]
        sign = 1 if self.farm.scheduler.placement == "pack" else -1
        for domain in enough[np.argsort(sign * room[enough], kind="stable")]:
            yield subset[domain_of == domain]

    def _fewest_units(self, ask: Ask, subset: Columns) -> Iterator[Columns]:
        cu = ask.member.cu
        assert cu is not None
        units = cu_units(ask.hosts.table, cu.label, self.farm.scheduler.topology)
        yield from self._holding(ask, subset, units)
        unit_of = units[subset]
        room = _room_by_domain(ask, subset, unit_of)
        roomiest = np.argsort(-room, kind="stable")[: np.count_nonzero(room)]
        most = min(cu.max_units or roomiest.size, roomiest.size)
        fewest = int(room[roomiest].cumsum().searchsorted(ask.slots)) + 1
        # Counting can promise too much when `ptile` leaves a remainder, so have more in hand.
        for count in sorted({fewest, fewest + 1, most}):
            if max(2, fewest) <= count <= most:
                yield subset[np.isin(unit_of, roomiest[:count], kind="table")]


def _room_by_domain(ask: Ask, subset: Columns, domain_of: Columns) -> Amounts:
    """How many of the member's slots each domain could take, given its `span`."""
    capacity, span = ask.capacity[subset], ask.member.span
    remainder: Amounts | int = 0
    if span and span.kind == "ptile":
        if rest := ask.slots % span.count:
            partial = (capacity >= rest) & (capacity < span.count)
            remainder = (np.bincount(domain_of, partial) > 0) * rest
        capacity = (capacity >= span.count) * span.count
    elif span and span.kind == "block":
        capacity = capacity // span.count * span.count
    return np.bincount(domain_of, capacity).astype(np.int64) + remainder


def domains(table: HostTable, labels: tuple[str, ...]) -> Columns:
    """A number for each host, the same for hosts that agree on these labels."""

    def build() -> Columns:
        joint = np.zeros(len(table.names), np.intp)
        for codes, values in map(table.label, labels):
            joint = np.unique(joint * len(values) + codes, return_inverse=True)[1]
        return joint

    return table.derived(("domains", labels), build)


def cu_units(table: HostTable, label: str | None, levels: tuple[str, ...]) -> Columns:
    """A number for each host, the same for hosts in one of the units that a `cu` counts."""
    label = label or (levels[-1] if levels else "rack")
    return _units(table, levels[: levels.index(label) + 1] if label in levels else (label,))


def _units(table: HostTable, labels: tuple[str, ...]) -> Columns:
    """As `domains`, but a host that does not say which rack it is in shares one with no other."""

    def build() -> Columns:
        labelled = table.label(labels[-1]).where(lambda _: True)
        joint = domains(table, labels)
        alone = joint.max(initial=0) + np.cumsum(~labelled)
        return np.where(labelled, joint, alone)

    return table.derived(("units", labels), build)
