"""The least that a job needs of the pool, as levels of gauges."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slotwise.farmfile.model import SLOTS
from slotwise.request.model import Clause
from slotwise.scheduler.placement import gauges
from slotwise.scheduler.placement.gauges import Gauge, Supply
from slotwise.scheduler.placement.select import bound_of, selection
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.request.model import HostFilter, Need, Part, PlacementOption

Level = tuple[Gauge, float]
"""A gauge, and the least that it must read."""

_ANY_HOST = HostFilter((), (), "")
_SLOTS_FREE = gauges.SlotsFree()
_MAX_PARTS_GAUGED = 4


class Demand(NamedTuple):
    """What one option of a request needs. It can't start unless all of it is met."""

    caps: Sequence[Level] = ()
    """Limits, quota and a throttle. While one is not met, the job may not book room either."""
    room: Sequence[Level] = ()
    scarcity: Sequence[Level] = ()
    """What only more load can bring about."""

    def first_unmet(self, supply: Supply) -> "Demand | None":
        """The part of the demand that is behind the job's present reason to wait."""
        for gauge, amount in self.caps:
            if gauge.read(supply) < amount:
                return Demand(caps=[(gauge, amount)])
        for gauge, amount in self.room:
            if gauge.read(supply) < amount:
                return Demand(room=[(gauge, amount)])
        return None


def demand_of(pool: Pool, account: Account, option: PlacementOption, *, any_split: bool) -> Demand:
    """`any_split` says that a plugin may split the slots in ways that `span` does not."""
    caps: list[Level] = []
    room: list[Level] = []
    scarcity: list[Level] = []
    for resource, amount in option.least(any_split=any_split).items():
        for cap in account.caps.get(resource, ()):
            caps.append((gauges.CapLeft(cap.key, cap.amount), amount))
        if (node := account.node) and resource in account.quota:
            if (ceiling := node.ceiling(resource)) is not None:
                caps.append((gauges.CapLeft(node.key(resource), ceiling), amount))
            if ceiling is None or node.parent:  # A root has nobody to borrow from.
                caps.append((gauges.QuotaLeft(node, resource, or_own=True), amount))
                room.append((gauges.QuotaLeft(node, resource, or_own=False), amount))
        if resource in pool.shared:
            room.append((gauges.SharedFree(resource), amount))
    room.append((_SLOTS_FREE, option.slots))
    for part in option.parts[:_MAX_PARTS_GAUGED]:
        for level in _on_hosts(pool, account, part, 1 if any_split else part.largest_bucket):
            if not isinstance(level[0], gauges.Scarcity):
                room.append(level)
            elif len(option.parts) == 1:  # One member's load can be what another selects.
                scarcity.append(level)
    return Demand(caps, room, scarcity)


def own_quota_for(account: Account, need: Need) -> list[Level]:
    """The part of its queue's own quota that must be unused for a job to reclaim."""
    node = account.node
    assert node is not None
    least = [option.least(any_split=True) for option in need.options]
    return [
        (gauges.CapLeft(node.key(resource), node.quota[resource]), amount)
        for resource in sorted(node.limited)
        if (amount := min((each.get(resource, 0) for each in least), default=0))
    ]


def _on_hosts(pool: Pool, account: Account, part: Part, bucket: int) -> Iterator[Level]:
    wanted, fixed = part.filter, part.member.select
    on_any_host = not (any(wanted) or account.host_caps or account.exclusive)
    if on_any_host and bucket == len(part.on_host) == 1:
        return
    on_load: Sequence[Clause] = ()
    if part.is_costly:
        wanted, fixed = _ANY_HOST, ()  # Working its hosts out must wait for the job's turn.
    elif fixed:
        _, rising, erratic = selection(part, pool.room(account))
        on_load = rising + erratic
        fixed = tuple(clause for clause in fixed if clause not in on_load)
        wanted = wanted._replace(select=tuple(clause.text for clause in fixed))
    hosts = gauges.HostChoice(wanted, tuple(account.host_caps), account.exclusive)
    if not on_any_host:
        yield gauges.InAll(hosts, SLOTS, 0, fixed, account), part.slots
    for term in part.on_host:
        if term.resource == SLOTS:
            if bucket > 1 and len(part.on_host) == 1:
                yield gauges.OnOneHost(hosts, SLOTS, 1, fixed, account), bucket
            continue
        if term.per_slot and (bucket < part.slots or bucket == 1):
            slots = min(part.slots, gauges.WIDEST_SPREAD)
            yield gauges.ForEachSlot(hosts, term.resource, slots, fixed, account), term.per_slot
        if bucket > 1 or not term.per_slot:
            yield gauges.OnOneHost(hosts, term.resource, bucket, fixed, account), term.total(bucket)
    hosts = hosts._replace(caps=())  # A `select` reads what is free, whatever the caps.
    for resource, sign, amount in filter(None, map(bound_of, on_load)):
        if resource not in pool.shared:
            kind = gauges.OnOneHost if sign > 0 else gauges.Scarcity
            yield kind(hosts, resource, 1, fixed, account), sign * amount
