"""A parsed resource request. Everything here is frozen and hashable.

A request is alternatives, each a compound of members; a plain string is one of each.
"""

from dataclasses import dataclass
from typing import Literal

from slotwise.farmfile.model import Scope

MAX_SLOTS = 1_000_000

HOST_NAME = "hname"
TOTALS = {"ncpus": "slots", "maxslots": "slots", "maxmem": "mem", "maxswp": "swp", "maxtmp": "tmp"}
"""LSF's names for a host's total of a resource, unless the host has a label of that name."""
LOWER_IS_BETTER = frozenset({"r15s", "r1m", "r15m", "ut", "pg", "io", "ls"})
"""LSF's load indexes. For every other name in `order`, more is better."""


@dataclass(frozen=True, slots=True)
class Number:
    """A number. A size such as `2G` is already in MiB."""

    value: float


@dataclass(frozen=True, slots=True)
class String:
    """A quoted string, or the bare word to the right of `==` or `!=`."""

    value: str


@dataclass(frozen=True, slots=True)
class Name:
    """A host's label, its free amount of a resource, `HOST_NAME`, or one of `TOTALS`."""

    name: str


@dataclass(frozen=True, slots=True)
class Defined:
    name: str


@dataclass(frozen=True, slots=True)
class Not:
    operand: "Expression"


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """An operation on two numbers. `-x` is parsed as `0 - x`."""

    operator: Literal["+", "-", "*", "/"]
    left: "Expression"
    right: "Expression"


@dataclass(frozen=True, slots=True)
class Comparison:
    """A comparison. `=` is parsed as `==`, and `type==any` as `Number(1)`."""

    operator: Literal["==", "!=", "<", "<=", ">", ">="]
    left: "Expression"
    right: "Expression"


@dataclass(frozen=True, slots=True)
class And:
    operands: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Or:
    operands: tuple["Expression", ...]


Expression = Number | String | Name | Defined | Not | Arithmetic | Comparison | And | Or


@dataclass(frozen=True, slots=True)
class Clause:
    """One of the conditions that `&&` joins at the top of a `select`, with its text to show."""

    expression: Expression
    text: str


@dataclass(frozen=True, slots=True)
class Usage:
    """An amount to reserve, which may be 0. `ngpus_physical` and its like are already `gpu`."""

    resource: str
    amount: float
    """A whole number, or a share of one GPU."""
    scope: Scope | None = None
    """None leaves it to `Farm.scope_of`."""


@dataclass(frozen=True, slots=True)
class Span:
    kind: Literal["hosts", "ptile", "block"]
    count: int
    """Always 1 for `hosts`."""


@dataclass(frozen=True, slots=True)
class OrderKey:
    name: str
    reverse: bool = False

    @property
    def highest_first(self) -> bool:
        return (self.name in LOWER_IS_BETTER) == self.reverse


@dataclass(frozen=True, slots=True)
class ComputeUnits:
    """`cu[...]`: as few values of a label as possible."""

    label: str = ""
    """Empty for the narrowest level of the farm's `topology`."""
    max_units: int = 0
    """0 for any number."""


@dataclass(frozen=True, slots=True)
class Member:
    """One part of a request, whose slots are placed under the same rules."""

    slots: int = 0
    """The N of `N*{...}`. 0 takes what is left of the task's slots; only the last member may."""
    select: tuple[Clause, ...] = ()
    """The conditions that a host must all meet."""
    rusage: tuple[tuple[Usage, ...], ...] = ((),)
    """At least one alternative, to try in order. Each names a resource once."""
    span: Span | None = None
    order: tuple[OrderKey, ...] = ()
    same: tuple[str, ...] = ()
    cu: ComputeUnits | None = None
    text: str = ""
    """Its sections, as they were written."""
    cores_per_slot: int = 0
    """The N of `affinity[core(N)]`. 0 binds nothing."""


@dataclass(frozen=True, slots=True)
class Compound:
    """Members that are all placed, or none."""

    members: tuple[Member, ...]

    @property
    def counted_slots(self) -> int:
        return sum(member.slots for member in self.members)

    def slot_range(self, min_slots: int, max_slots: int) -> tuple[int, int]:
        """The fewest and most slots in all, for a task that asked for these (0 for not given)."""
        counted = self.counted_slots
        if self.members[-1].slots:
            return counted, counted
        fewest = max(min_slots, counted + 1)
        return fewest, max(fewest, max_slots)


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Request:
    alternatives: tuple[Compound, ...] = (Compound((Member(),)),)
    notes: tuple[str, ...] = ()
    """What was accepted but is not acted on, in words for the user."""

    @property
    def cores_per_slot(self) -> int:
        """How many cores each slot is bound to. None are, unless all members agree."""
        counts = {one.cores_per_slot for compound in self.alternatives for one in compound.members}
        return counts.pop() if len(counts) == 1 else 0

    @property
    def resources(self) -> frozenset[str]:
        """Every name in any `rusage`."""
        return frozenset(
            usage.resource
            for compound in self.alternatives
            for member in compound.members
            for usages in member.rusage
            for usage in usages
        )
