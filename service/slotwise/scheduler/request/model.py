"""A shape's request, resolved against the farm file into amounts to place.

Plugins import `Member`, the part of a request that their hooks are given, from here.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slotwise.common.errors import InputError
from slotwise.common.units import GPU, from_count, to_count
from slotwise.farmfile.model import SLOTS, TASKS, Farm
from slotwise.request.model import Compound, Usage
from slotwise.request.model import Member as Member
from slotwise.request.parser import parse_request
from slotwise.request.resolve import check_gpu_shares
from slotwise.scheduler.events import Allocation, HostShare, Record, Shape
from slotwise.scheduler.model.bite import Bite

MAX_OPTIONS = 256
_PLAIN_LENGTH = 512
_PLAIN_BRANCHES = 4


def is_costly(shape: Shape) -> bool:
    """Whether one search for it may take far longer than most. This parses nothing."""
    text = shape.request
    length = len(text) + sum(len(values) for _, values in shape.constraints)
    branches = text.count("||") + text.count("{") if "{" in text or "rusage" in text.lower() else 0
    return length > _PLAIN_LENGTH or branches > _PLAIN_BRANCHES


class UsageTerm(NamedTuple):
    """How much of one resource a member takes, as `to_count` counts it."""

    resource: str
    per_slot: int = 0
    per_host: int = 0
    per_job: int = 0

    def total(self, slots: int, hosts: int = 1) -> int:
        return self.per_slot * slots + self.per_host * hosts + self.per_job


class HostFilter(NamedTuple):
    """All that decides which hosts a member may use. Members that agree on it share their masks."""

    select: tuple[str, ...]
    constraints: tuple[tuple[str, tuple[str, ...]], ...]
    host: str


class Part:
    """One member of a request, with one choice among its `rusage` alternatives."""

    def __init__(
        self, member: Member, usages: Iterable[Usage], slots: range, shape: Shape, farm: Farm
    ) -> None:
        self.member = member
        span = {member.span.kind: member.span.count} if member.span else {}
        self.ptile = span.get("ptile", 0)
        self.block = span.get("block", 1)
        self.one_host = "hosts" in span
        self.sizes = range(math.ceil(slots.start / self.block) * self.block, slots.stop, self.block)
        """The slot counts that the part accepts."""
        if not self.sizes:
            raise InputError(f"{slots.start} slots are no multiple of span[block={self.block}]")
        self.slots = self.sizes[0]
        """The fewest slots that the part accepts."""
        terms = sorted(
            [UsageTerm(SLOTS, per_slot=1), *(_term(u, farm) for u in usages if u.amount)]
        )
        self.on_host = [term for term in terms if not farm.is_shared(term.resource)]
        self.shared = [term for term in terms if farm.is_shared(term.resource)]
        self.terms = [*terms, UsageTerm(TASKS, per_job=1)]
        self.takes_gpus = any(term.resource == GPU for term in terms) and farm.is_device(GPU)
        """Whether it must be given particular GPUs."""
        select = tuple(clause.text for clause in member.select)
        self.filter = HostFilter(select, shape.constraints, shape.host)
        self.is_costly = is_costly(shape)
        self.need: Need
        """The whole request, which sets this."""

    def fewest_hosts(self, slots: int) -> int:
        return math.ceil(slots / self.ptile) if self.ptile else 1

    @property
    def largest_bucket(self) -> int:
        """The most slots that must go on one host, however the part is split."""
        if self.one_host:
            return self.slots
        return min(self.ptile, self.slots) if self.ptile else self.block

    def bite(self, slots: int) -> Bite:
        amounts = {term.resource: term.total(slots) for term in self.on_host}
        return Bite(amounts.get(GPU, 0), slots, amounts.get("mem", 0))

    def allocate(self, hosts: Sequence[str], buckets: Sequence[int]) -> Allocation:
        shares = [
            HostShare(host, self.records(slots, is_first=not at))
            for at, (host, slots) in enumerate(zip(hosts, buckets, strict=True))
        ]
        shared = [
            Record(t.resource, from_count(t.resource, t.total(sum(buckets), len(hosts))))
            for t in self.shared
        ]
        return Allocation(tuple(shares), tuple(shared))

    def records(self, slots: int, *, is_first: bool) -> tuple[Record, ...]:
        """What the part takes on one host. An amount that is per job goes on the first host."""
        records = []
        for resource, per_slot, per_host, per_job in self.on_host:
            if amount := per_slot * slots + per_host + per_job * is_first:
                records.append(
                    Record(resource, from_count(GPU, amount) if resource == GPU else amount)
                )
        return tuple(records)


class PlacementOption:
    """One way to meet a request: parts that are all placed, or none."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.slots = sum(part.slots for part in parts)
        self.fits_idle_farm: tuple[int, bool | None] = (-1, False)
        """The layout of the hosts that this was last worked out for, and the answer. That is None
        if the search was cut short."""

    def least(self, *, any_split: bool) -> dict[str, int]:
        """The least that it takes of each resource. `any_split` disregards `span`."""
        needs: dict[str, int] = {}
        for part in self.parts:
            hosts = 1 if any_split else part.fewest_hosts(part.slots)
            for term in part.terms:
                needs[term.resource] = needs.get(term.resource, 0) + term.total(part.slots, hosts)
        return needs | {TASKS: 1}


class Need:
    """What the jobs of a shape ask of the hosts, whoever they belong to."""

    def __init__(self, shape: Shape, farm: Farm) -> None:
        self.options: list[PlacementOption] = []
        self.error = ""
        """Why the request has no options, if it has none."""
        try:
            alternatives = parse_request(shape.request).alternatives
            if sum(math.prod(len(m.rusage) for m in c.members) for c in alternatives) > MAX_OPTIONS:
                raise InputError(f"its alternatives combine in more than {MAX_OPTIONS} ways")
            self.options = [o for compound in alternatives for o in _options(compound, shape, farm)]
        except InputError as error:
            self.error = str(error)
        self.parts = [part for option in self.options for part in option.parts]
        for part in self.parts:
            part.need = self
        self.resources = frozenset(term.resource for part in self.parts for term in part.terms)


def _term(usage: Usage, farm: Farm) -> UsageTerm:
    scope = usage.scope or farm.scope_of(usage.resource)
    count = to_count(usage.resource, usage.amount)
    amounts = (count * (scope == each) for each in ("slot", "host", "job"))
    return UsageTerm(usage.resource, *amounts)


def _options(compound: Compound, shape: Shape, farm: Farm) -> Iterable[PlacementOption]:
    fewest, most = compound.slot_range(shape.min_slots, shape.max_slots)
    if "gpu" in shape.request:
        check_gpu_shares(compound, (fewest, most), farm)
    rest = range(fewest - compound.counted_slots, most - compound.counted_slots + 1)
    choices = [
        [
            Part(member, usages, range(n, n + 1) if (n := member.slots) else rest, shape, farm)
            for usages in member.rusage
        ]
        for member in compound.members
    ]
    return map(PlacementOption, itertools.product(*choices))


def merge(members: Sequence[Allocation]) -> Allocation:
    """The members of a compound as one allocation, which lists each host once."""
    on_host: dict[str, list[HostShare]] = {}
    for member in members:
        for share in member.hosts:
            on_host.setdefault(share.host, []).append(share)
    return Allocation(
        tuple(map(_merged, on_host.values())),
        _summed(record for member in members for record in member.shared),
    )


def _merged(shares: Sequence[HostShare]) -> HostShare:
    records = _summed(record for share in shares for record in share.records)
    gpus = sorted(number for share in shares for number in dict(share.devices).get(GPU, ()))
    return HostShare(shares[0].host, records, ((GPU, tuple(gpus)),) if gpus else ())


def _summed(records: Iterable[Record]) -> tuple[Record, ...]:
    amounts: dict[str, float] = {}
    for resource, amount in records:
        amounts[resource] = amounts.get(resource, 0) + amount
    return tuple(itertools.starmap(Record, sorted(amounts.items())))
