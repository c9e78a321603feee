"""The farm file as a frozen model. Durations are seconds, and memory is MiB.

`Farm()` is the default farm, and `Farm.model_validate_json(farm.model_dump_json()) == farm`.
"""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from slotwise.common.backoff import doubling_delay
from slotwise.common.errors import FieldError, InputError, did_you_mean, quoted
from slotwise.common.units import canonical_resource
from slotwise.farmfile.channels import Channel, ChannelName
from slotwise.farmfile.fields import (
    Caps,
    Count,
    Keyword,
    LabelValue,
    Name,
    Names,
    Percent,
    PositiveSeconds,
    Priority,
    Quotas,
    ResourceName,
    Seconds,
    Section,
    SharedCount,
)
from slotwise.farmfile.selector import parse_selector

DEFAULT = "default"
DEFAULT_PRIORITY = 100
SLOTS = "slots"
TASKS = "tasks"
"""In a limit or quota, the number of running tasks."""
MAX_QUEUE_DEPTH = 32
MAX_DEVICE_UNITS = 4096
"""Of one device on one host."""

Scope = Literal["slot", "host", "job"]
"""What an amount in `rusage` is multiplied by. `job` is once for each member of a compound."""
Weight = Annotated[float, Field(ge=1e-6, le=1e9, allow_inf_nan=False)]


class Resource(Section):
    shared: SharedCount | None = None
    """A count for the whole pool; None for a resource that hosts have."""
    per: Annotated[Scope, Keyword] | None = None
    device: bool | None = None
    """Whether it is a set of numbered units. Only `gpu` is by default: ask `Farm.is_device`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.device and self.shared is not None:
            raise FieldError("a device belongs to a host, so it can't be shared", "device")
        return self


class Limit(Section):
    """A cap on what running tasks use. An empty filter covers everything."""

    max: Caps
    """The cap for each resource, or `TASKS`. A `Percent` appears only when `per` is `host`."""
    per: Annotated[Literal["pool", "host", "user", "queue", "namespace"], Keyword] = "pool"
    hosts: Names = ()
    users: Names = ()
    queues: Names = ()
    """Cluster queues."""
    namespaces: Names = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.max:
            raise FieldError("a limit must cap something, such as {slots: 100}", "max")
        for resource, cap in self.max.items():
            if isinstance(cap, Percent) and self.per != "host":
                raise FieldError("a percentage needs 'per: host'", "max", resource)
            if isinstance(cap, Percent) and resource == TASKS:
                raise FieldError("tasks takes a count, not a percentage", "max", resource)
        return self


class Namespace(Section):
    labels: dict[Name, LabelValue] = Field(default_factory=dict)
    queues: dict[Name, Name] = Field(default_factory=dict)
    """Local queue to cluster queue."""


def _selector(text: str) -> str:
    parse_selector(text)
    return text


class Queue(Section):
    parent: Name | None = None
    namespaces: Annotated[str, AfterValidator(_selector)] = ""
    """A label selector; ask `Farm.admits`."""
    quota: Quotas = Field(default_factory=dict)
    borrow: Quotas = Field(default_factory=dict)
    """Unlimited for a resource that is not named, as `lend` is."""
    lend: Quotas = Field(default_factory=dict)
    weight: Weight = 1.0
    strategy: Annotated[Literal["backfill", "best_effort", "strict"], Keyword] = "backfill"
    order: Annotated[Literal["fifo", "fair", "adaptive"], Keyword] = "fifo"
    reclaim: bool = False
    preempt: bool = False
    min_runtime: Seconds = 0.0
    max_time_limit: PositiveSeconds | None = None
    default_time_limit: PositiveSeconds | None = None
    max_grace: Seconds = 600.0
    default_priority: Priority = DEFAULT_PRIORITY
    min_priority: Priority | None = None
    """The most urgent priority that its users may ask for; ask `most_urgent_priority`."""
    default_expire: PositiveSeconds | None = None

    @property
    def most_urgent_priority(self) -> int:
        if self.min_priority is None:
            return min(DEFAULT_PRIORITY, self.default_priority)
        return self.min_priority

    @property
    def implied_time_limit(self) -> float | None:
        """What a task that names no time limit gets."""
        return self.default_time_limit or self.max_time_limit

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_time_limit and (self.default_time_limit or 0) > self.max_time_limit:
            raise FieldError("it is longer than max_time_limit", "default_time_limit")
        if self.default_priority < self.most_urgent_priority:
            raise FieldError(
                f"the queue's default priority, {self.default_priority}, is more urgent than "
                "this; set default_priority too",
                "min_priority",
            )
        return self


class Scheduler(Section):
    placement: Annotated[Literal["pack", "spread"], Keyword] = "pack"
    topology: Names = ()
    """Host labels, widest first."""
    plugins: Names | None = None
    """The plugins to use, in order. None means the built-in ones."""
    budgets: dict[Name, PositiveSeconds] = Field(default_factory=dict)
    """The seconds for each generator of victims, or for `default`. Read it through `budget`."""
    ready_timeout: PositiveSeconds = 60.0
    backoff_base: PositiveSeconds = 10.0
    backoff_cap: PositiveSeconds = 600.0
    max_backoffs: Count = 5
    fair_half_life: PositiveSeconds = 86400.0
    fair_weights: dict[Name, Weight] = Field(default_factory=dict)
    """By user, their share under `order: fair`. A user who is not named has 1."""

    def budget(self, generator: str) -> float:
        return self.budgets.get(generator) or self.budgets.get(DEFAULT, 0.1)

    def backoff(self, backoffs: int) -> float:
        """How long a task waits after its `backoffs`-th eviction by `ready_timeout`."""
        return doubling_delay(backoffs, self.backoff_base, self.backoff_cap)

    @field_validator("topology", "plugins")
    @classmethod
    def _no_repeats(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        seen = set()
        for position, name in enumerate(names or ()):
            if name in seen:
                raise FieldError(f"{quoted(name)} is listed twice", position)
            seen.add(name)
        return names


class Farm(Section):
    """A whole farm file. The namespace and the queue `default` are always there."""

    resources: dict[ResourceName, Resource] = Field(default_factory=dict)
    limits: dict[Name, Limit] = Field(default_factory=dict)
    namespaces: dict[Name, Namespace] = Field(default_factory=dict, validate_default=True)
    queues: dict[Name, Queue] = Field(default_factory=dict, validate_default=True)
    scheduler: Scheduler = Scheduler()
    notify: dict[ChannelName, Channel] = Field(default_factory=dict)

    def cluster_queue(self, namespace: str, local_queue: str) -> str | None:
        """None if there is no such namespace or queue. See also `admits`."""
        if namespace not in self.namespaces:
            return None
        name = self.namespaces[namespace].queues.get(local_queue, local_queue)
        return name if name in self.queues else None

    def require_queue(self, namespace: str, local_queue: str) -> str:
        """As `cluster_queue`, but an `InputError` says what is missing."""
        if name := self.cluster_queue(namespace, local_queue):
            return name
        if namespace not in self.namespaces:
            raise InputError(_no_such("namespace", namespace, self.namespaces))
        known = self.queues | self.namespaces[namespace].queues
        raise InputError(_no_such("queue", local_queue, known))

    def admits(self, cluster_queue: str, namespace: str) -> bool:
        """Whether the queue's selector matches the namespace. Both must exist."""
        selector = parse_selector(self.queues[cluster_queue].namespaces)
        return selector.matches(self.namespaces[namespace].labels)

    def is_shared(self, resource: str) -> bool:
        return self.resources.get(resource, _UNDECLARED).shared is not None

    def is_device(self, resource: str) -> bool:
        device = self.resources.get(resource, _UNDECLARED).device
        return resource == "gpu" and not self.is_shared(resource) if device is None else device

    def scope_of(self, resource: str) -> Scope:
        """The scope of an amount that has no suffix."""
        if per := self.resources.get(resource, _UNDECLARED).per:
            return per
        return "job" if self.is_shared(resource) else "host" if self.is_device(resource) else "slot"

    @field_validator("resources", mode="before")
    @classmethod
    def _no_aliased_twins(cls, resources: object) -> object:
        seen = set()
        for key in map(str, resources if isinstance(resources, dict) else ()):
            if (name := canonical_resource(key)) in seen:
                raise FieldError(f"{name} is given twice", key)
            seen.add(name)
        return resources

    @field_validator("namespaces")
    @classmethod
    def _add_default_namespace(cls, namespaces: dict[str, Namespace]) -> dict[str, Namespace]:
        return dict(sorted(({DEFAULT: Namespace()} | namespaces).items()))

    @field_validator("queues")
    @classmethod
    def _add_default_queue(cls, queues: dict[str, Queue]) -> dict[str, Queue]:
        return dict(sorted(({DEFAULT: Queue()} | queues).items()))

    @field_validator("limits")
    @classmethod
    def _sort_limits(cls, limits: dict[str, Limit]) -> dict[str, Limit]:
        # Equal farms must decide alike, whatever order a file or a database keeps their keys in.
        return dict(sorted(limits.items()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("slots", TASKS):
            if self.resources.get(name, _UNDECLARED) != _UNDECLARED:
                raise FieldError(f"{name} is built in, and can't be changed", "resources", name)
        for name in self.queues:
            self._check_ancestors(name)
        for name, namespace in self.namespaces.items():
            for local, cluster in namespace.queues.items():
                _require("queue", cluster, self.queues, "namespaces", name, "queues", local)
        for name, limit in self.limits.items():
            self._check_limit(name, limit)
        return self

    def _check_ancestors(self, name: str) -> None:
        chain = [name]
        while parent := self.queues[chain[-1]].parent:
            path = ("queues", chain[-1], "parent")
            _require("queue", parent, self.queues, *path)
            if parent in chain:
                cycle = " -> ".join([*chain[chain.index(parent) :], parent])
                raise FieldError(f"the queues form a cycle: {cycle}", *path)
            if len(chain) == MAX_QUEUE_DEPTH:
                raise FieldError(f"queues nest deeper than the limit of {MAX_QUEUE_DEPTH}", *path)
            chain.append(parent)

    def _check_limit(self, name: str, limit: Limit) -> None:
        for position, queue in enumerate(limit.queues):
            _require("queue", queue, self.queues, "limits", name, "queues", position)
        for position, space in enumerate(limit.namespaces):
            _require("namespace", space, self.namespaces, "limits", name, "namespaces", position)
        for resource in limit.max:
            if self.is_shared(resource) and (limit.per == "host" or limit.hosts):
                message = f"{resource} is shared by the whole pool, so it can't be capped by host"
                raise FieldError(message, "limits", name, "max", resource)


_UNDECLARED = Resource()


def _require(kind: str, name: str, known: Collection[str], *path: str | int) -> None:
    if name not in known:
        raise FieldError(_no_such(kind, name, known), *path)


def _no_such(kind: str, name: str, known: Collection[str]) -> str:
    return f"there is no {kind} {quoted(name)}{did_you_mean(name, known)}"
