"""What a plugin implements, and what it is given.

Every hook must be a pure function of its arguments: no clock, no randomness, no state of its own.
The cache, a restart and a replay all count on that.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

from slotwise.common.units import GPU, PARTS_PER_GPU
from slotwise.farmfile.model import Farm, Queue
from slotwise.request.model import Member
from slotwise.scheduler.events import Allocation, Job, Shape
from slotwise.scheduler.pool.hosts import Amounts, Columns, HostTable, Label, Mask, Scores
from slotwise.scheduler.pool.memory import History
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.pool.running import Run

Action = Literal["reclaim", "preempt"]
Rank = tuple[float, ...]
Array = TypeVar("Array", bound=NDArray[Any])


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Hosts:
    """All hosts, as read-only arrays in order of name."""

    __slots__ = ("_room",)

    def __init__(self, room: Room) -> None:
        self._room = room

    @property
    def table(self) -> HostTable:
        return self._room.table

    @property
    def names(self) -> Sequence[str]:
        return self.table.names

    def total(self, resource: str) -> Amounts:
        total = self.table.total(resource)
        return read_only(total // PARTS_PER_GPU if resource == GPU else total)

    def free(self, resource: str) -> Amounts:
        """What is free. Of `gpu`, that is the GPUs of which no task has any share."""
        free = self._room.free(resource)
        return read_only(free // PARTS_PER_GPU if resource == GPU else free)

    def fullness(self) -> Scores:
        """The part of each host's slots that is in use, from 0 to 1."""
        return read_only(self._room.ledgers[0].fullness())

    def having(self, label: str, *values: str) -> Mask:
        """The hosts whose label has one of these values."""
        return self.table.having(label, values)

    def label(self, key: str) -> Label:
        codes, values = self.table.label(key)
        return Label(read_only(codes), values)


@dataclass(frozen=True, slots=True)
class Ask:
    """One member of a request, to be placed with just so many slots."""

    shape: Shape
    member: Member
    slots: int
    hosts: Hosts
    capacity: Amounts
    """How many of its slots each host has room for."""


@dataclass(frozen=True, slots=True)
class Shortage:
    """A job that does not fit, and the running jobs that it may evict."""

    ask: Ask
    """The job's first member, with the capacity that each host has when idle."""
    missing_slots: Mapping[str, int]
    """By host that could hold a bucket, a guess at how many slots must be freed for one."""
    candidates: Sequence[Run]
    """The jobs that may be evicted, in the order in which they should go."""


class Plugin:
    """A scheduling policy. Override the hooks you need. Each farm file gets a new instance."""

    order_varies = False
    """True if `task_order` reads the time or the history, and so must be asked every cycle."""

    def __init__(self, farm: Farm) -> None:
        self.farm = farm

    def orders(self, queue: Queue) -> bool:
        """Whether `task_order` applies in this queue."""
        return True

    def task_order(self, job: Job, history: History, now_ms: int) -> Rank:
        """A pending job's rank: lower goes first. Like jobs always go oldest first."""
        raise NotImplementedError

    def victim_order(self, run: Run) -> Rank:
        """A running job's rank: lower is evicted first."""
        raise NotImplementedError

    def precheck(self, shape: Shape, hosts: Hosts) -> str | None:
        """Why it must wait, if no eviction could cure that."""
        raise NotImplementedError

    def host_subsets(self, ask: Ask, subset: Columns) -> Iterable[Columns]:
        """Splits a set of hosts into sets to try in turn."""
        raise NotImplementedError

    def host_filter(self, shape: Shape, member: Member, hosts: Hosts) -> Mask:
        """The hosts that the member may use."""
        raise NotImplementedError

    def host_score(self, shape: Shape, member: Member, hosts: Hosts) -> Scores:
        """A score for each host: higher is better. `pack` and `spread` span a range of 1."""
        raise NotImplementedError

    def plans(self, ask: Ask, capacity: Amounts) -> Iterable[Sequence[int]] | None:
        """Ways to split the slots into buckets, for hosts of these capacities. None declines."""
        raise NotImplementedError

    def victim_scenarios(self, action: Action, shortage: Shortage) -> Iterable[Sequence[Run]]:
        """Lists of candidates that may make room. The core evicts only those that it must."""
        raise NotImplementedError

    def bind_annotations(self, shape: Shape, allocation: Allocation) -> Mapping[str, str] | None:
        """Environment variables for the command."""
        raise NotImplementedError
