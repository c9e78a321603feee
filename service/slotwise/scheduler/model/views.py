"""Read-only answers about the core's state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from slotwise.scheduler.events import Host, Job, RunningJob
from slotwise.scheduler.model.decisions import Reason, Why
from slotwise.scheduler.model.trace import RuledOut


@dataclass(frozen=True, slots=True)
class Holder:
    """A running job with something that a pending one needs."""

    job: Job
    resource: str
    amount: float


@dataclass(frozen=True, slots=True)
class Explanation:
    """The answer to `slotwise why` for one pending job."""

    job: Job
    reason: Reason | None
    """None if it fits now, and only waits for its turn in the next cycle."""
    message: str
    queue: str
    """The cluster queue."""
    position: int
    """The job's place in that queue, counting from 1."""
    pending: int
    """How many wait in that queue."""
    hosts: int
    """How many hosts the pool has."""
    ruled_out: tuple[RuledOut, ...] = ()
    holders: tuple[Holder, ...] = ()
    """The few jobs that use most of what it needs. Show a user only those that they may see."""
    reserved_hosts: tuple[str, ...] = ()
    reserved_start_ms: int | None = None
    """When its booking is due. None without one, or if it waits for jobs with no time limit."""


@dataclass(frozen=True, slots=True)
class HostView:
    host: Host
    used: Mapping[str, float]
    jobs: int


@dataclass(frozen=True, slots=True)
class QueueView:
    """One cluster queue. Use and counts take in the queues below it."""

    name: str
    parent: str
    depth: int
    strategy: str
    order: str
    weight: float
    stopped: bool
    quota: Mapping[str, float]
    used: Mapping[str, float]
    borrowed: Mapping[str, float]
    pending: int
    running: int
    oldest_wait_ms: int


@dataclass(frozen=True, slots=True)
class LimitView:
    """One cap of a limit, for one host, user, queue or namespace if the limit is `per` that."""

    name: str
    per: str
    subject: str
    resource: str
    used: float
    cap: float


@dataclass(frozen=True, slots=True)
class SharedView:
    resource: str
    used: int
    total: int


@dataclass(frozen=True, slots=True)
class UnmetDemand:
    """What pending jobs would take of new hosts, by resource. `tasks` counts the jobs."""

    unmet: Mapping[str, float]
    """That of the jobs which more hosts like the present ones could run."""
    unmatched: Mapping[str, float]
    """That of the jobs which need another kind of host."""


@dataclass(frozen=True, slots=True)
class JobView:
    job: Job
    queue: str
    running: RunningJob | None
    """None while it is pending."""
    why: Why | None
    """Its reason to wait, as of the last cycle that tried its group."""


@dataclass(frozen=True, slots=True)
class WorkFilter:
    """Which jobs to list. A name that is empty matches all."""

    sees: Callable[[str], bool]
    """Whether to list the jobs of a namespace."""
    running: bool = True
    pending: bool = True
    queue: str = ""
    """A cluster queue, with those below it."""
    host: str = ""
    resource: str = ""
    """The job holds some of it, or asks for it."""
    limit: str = ""
    subject: str = ""
    """These two name a `LimitView` that the job counts against."""


@dataclass(frozen=True, slots=True)
class WorkView:
    """One page of the jobs that match a `WorkFilter`, and the totals of them all."""

    jobs: Sequence[Job]
    running: int
    pending: int
    held: Mapping[str, int]
    """In the ledger's units."""
