"""What must come true before a job that failed is worth another search.

Each condition is necessary for the job to fit, and starting other jobs never makes one true. So
skipping a job while its condition is false changes no decision.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.pool.ledger import shared_key
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.quota import CounterKey, QueueNode
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.request.model import HostFilter, Part


class Condition(Protocol):
    def met(self, pool: Pool) -> bool: ...


@dataclass(frozen=True, slots=True)
class Always:
    """The condition of a failure with no known cause, so the job is tried in every cycle."""

    fate: object = None
    """A key that is shared by jobs which all fail in any cycle in which one of them does."""

    def met(self, pool: Pool) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Changed:
    """The pool has had a change of this kind since the job failed."""

    counter: Literal["releases", "resizes"]
    since: int

    def met(self, pool: Pool) -> bool:
        return bool(getattr(pool.changes, self.counter) != self.since)


@dataclass(frozen=True, slots=True)
class HostsChanged:
    """A host has joined or left, or changed its resources or labels."""

    since: int

    def met(self, pool: Pool) -> bool:
        return pool.table.layout != self.since


@dataclass(frozen=True, slots=True)
class UseAtMost:
    """The use under one limit or quota has fallen to this amount."""

    key: CounterKey
    amount: int

    def met(self, pool: Pool) -> bool:
        return pool.ledger.counts.get(self.key, 0) <= self.amount


@dataclass(frozen=True, slots=True)
class ArrayBelow:
    array: str
    throttle: int

    def met(self, pool: Pool) -> bool:
        return pool.in_array[self.array] < self.throttle


@dataclass(frozen=True, slots=True)
class QuotaLeft:
    node: QueueNode
    resource: str
    amount: int

    def met(self, pool: Pool) -> bool:
        return self.node.headroom(pool.ledger.counts, self.resource) >= self.amount


@dataclass(frozen=True, slots=True)
class SharedFree:
    resource: str
    amount: int

    def met(self, pool: Pool) -> bool:
        used = pool.ledger.counts.get(shared_key(self.resource), 0)
        return pool.shared[self.resource] - used >= self.amount


@dataclass(frozen=True, slots=True)
class SlotsFree:
    amount: int

    def met(self, pool: Pool) -> bool:
        return pool.ledger.free_slots() >= self.amount


@dataclass(frozen=True, slots=True)
class HostHasRoom:
    """Some host that the job may use has these amounts free."""

    filter: HostFilter
    amounts: tuple[tuple[str, int], ...]
    part: Part = field(compare=False)
    room: Room = field(compare=False)

    def met(self, pool: Pool) -> bool:
        if self.part.is_costly and not pool.table.has_derived(self.filter):
            return True  # Working its hosts out again must wait for the job's turn.
        fits = selection(self.part, self.room).fixed
        if pool.table.closed:
            fits = fits & pool.table.accepting
        for resource, amount in self.amounts:
            fits = fits & (pool.ledger.free(resource) >= amount)
        return bool(fits.any())
