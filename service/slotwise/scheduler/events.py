"""The core's inputs: hosts, jobs, allocations, the events that change them, and snapshots.

Times are integer milliseconds on the caller's clock. Amounts are integers, but for a share of a
GPU; `mem`, `tmp` and `swp` are in MiB. Nothing here may be changed once the core has seen it.
Plugins import from this module.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slotwise.farmfile.model import SLOTS, Farm

NEVER = 2**62
"""The end of a job with no time limit, or of a window with no length."""


class Window(NamedTuple):
    """A time of maintenance, in which a host is to run nothing."""

    start_ms: int
    end_ms: int = NEVER
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Host:
    """A machine, with its total resources. The core works out what is free."""

    name: str
    resources: Mapping[str, int]
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    accepting: bool = True
    """False while it drains or does not poll. It still counts as a host that could hold a job."""
    windows: tuple[Window, ...] = ()
    set_aside: bool = False
    """Whether it fails jobs that succeed elsewhere, so that all jobs avoid it."""
    set_aside_for: tuple[str, ...] = ()
    """The users whose jobs avoid it for that cause."""


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a job's placement depends on. Like jobs should share one instance."""

    request: str = ""
    min_slots: int = 0
    """0 when the user gave none: one slot, or what a compound request counts."""
    max_slots: int = 0
    """0 for no more than `min_slots`."""
    constraints: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Pairs of a label and its allowed values. Every pair must hold, so a label may repeat."""
    host: str = ""
    """The only host it may use."""
    avoid: tuple[str, ...] = ()
    """Hosts on which it failed. It uses them only if no others could hold it."""
    queue: str = "default"
    """The local queue."""
    namespace: str = "default"
    user: str = ""
    time_limit_ms: int = 0
    """0 for none."""
    exclusive: bool = False
    """Whether the job must have its hosts to itself."""
    preferences: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Pairs as in `constraints`. They only rank the hosts that have room, by how many hold."""


@dataclass(frozen=True, slots=True)
class Job:
    """One try at running a task. Oldest first means by `queued_at_ms`, `sequence`, then `id`."""

    id: str
    shape: Shape
    task: str = ""
    """The name to show. It affects no decision."""
    priority: int = 100
    queued_at_ms: int = 0
    """When the task was created or last evicted."""
    sequence: int = 0
    """A number that orders the jobs which were queued in the same millisecond."""
    array: str = ""
    throttle: int = 0
    """How many jobs of `array` may run at once; 0 for any number."""
    backoffs: int = 0
    not_before_ms: int = 0
    """The end of its backoff if `backoffs` is above zero, and otherwise its begin time, or 0."""

    def is_early(self, now_ms: int) -> bool:
        return self.not_before_ms > max(now_ms, 0)

    def with_time_limit(self, time_limit_ms: int) -> "Job":
        return replace(self, shape=replace(self.shape, time_limit_ms=time_limit_ms))


class Record(NamedTuple):
    """An amount of one resource. It is an `int` unless it is a share of one GPU."""

    resource: str
    amount: float


@dataclass(frozen=True, slots=True)
class HostShare:
    """What a job holds on one host. Records are sorted by resource."""

    host: str
    records: tuple[Record, ...] = ()
    devices: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The unit numbers behind each record of a device, such as `("gpu", (0, 2))`."""

    @property
    def slots(self) -> int:
        return int(next((amount for resource, amount in self.records if resource == SLOTS), 0))


@dataclass(frozen=True, slots=True)
class Allocation:
    """Where a job runs. Each host appears once, in rank order. Like jobs may share an instance."""

    hosts: tuple[HostShare, ...]
    shared: tuple[Record, ...] = ()
    annotations: tuple[tuple[str, str], ...] = ()
    """Environment variables from the plugins."""

    @property
    def slots(self) -> int:
        return sum(share.slots for share in self.hosts)


@dataclass(frozen=True, slots=True)
class HostSet:
    """A host appeared or changed."""

    host: Host


@dataclass(frozen=True, slots=True)
class HostRemoved:
    """A host is gone. Jobs on it keep all else that they hold, and count against their caps."""

    name: str


# This, `JobEnded` and `Start` are made for every job, and a frozen class is slower to make.
@dataclass(slots=True)
class JobAdded:
    """Queues a job, or replaces the pending one with its id. Ignored if that one is running."""

    job: Job


@dataclass(slots=True)
class JobEnded:
    """A pending or running job is over, and all it held is free. An unknown id is ignored."""

    job_id: str
    finished: bool = True
    """False if it was cancelled or lost, so that its run time predicts nothing."""
    heir: str = ""
    """The id of a pending job of the same shape, which starts at once in the running one's room."""


@dataclass(frozen=True, slots=True)
class JobsLinedUp:
    """Pending jobs are to take over running jobs' rooms, so no cycle starts them meanwhile."""

    job_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class JobReturned:
    """A job that was lined up waits in its old place in the queue again."""

    job_id: str


@dataclass(frozen=True, slots=True)
class MemberEnded:
    """A gang gives back its share of one host. Shared resources stay until the job ends."""

    job_id: str
    host: str


@dataclass(frozen=True, slots=True)
class JobRetimed:
    """A running job has a new time limit, counted from its start. It is 0 if its end is unknown."""

    job_id: str
    time_limit_ms: int


@dataclass(frozen=True, slots=True)
class FarmApplied:
    """Replaces the configuration. A count set by `SharedCountSet` outlives it, unless the new file
    changes or removes that count: `Core.shared_counts` has those that are left."""

    farm: Farm


@dataclass(frozen=True, slots=True)
class SharedCountSet:
    resource: str
    count: int


@dataclass(frozen=True, slots=True)
class QueueStopped:
    """Nothing starts from this cluster queue, or from those below it, until it is resumed."""

    queue: str


@dataclass(frozen=True, slots=True)
class QueueResumed:
    queue: str


Event = (
    HostSet
    | HostRemoved
    | JobAdded
    | JobEnded
    | JobsLinedUp
    | JobReturned
    | MemberEnded
    | JobRetimed
    | FarmApplied
    | SharedCountSet
    | QueueStopped
    | QueueResumed
)


@dataclass(frozen=True, slots=True)
class RunningJob:
    job: Job
    allocation: Allocation
    started_at_ms: int
    """The time of the cycle that started it."""
    evicted_for: str = ""
    """The id of the job that it is being evicted for."""
    ended_hosts: tuple[str, ...] = ()
    """Hosts that `MemberEnded` has given back."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that decides the core's next decisions. The order within each field does not matter."""

    farm: Farm
    hosts: tuple[Host, ...] = ()
    pending: tuple[Job, ...] = ()
    running: tuple[RunningJob, ...] = ()
    stopped_queues: tuple[str, ...] = ()
    shared_counts: Mapping[str, int] = field(default_factory=dict)
    """Counts from `SharedCountSet`."""
    memory: Mapping[str, Any] = field(default_factory=dict)
    """JSON values: each cycle's `memory` changes, folded together."""
    lined_up: tuple[str, ...] = ()
    """The ids of the pending jobs that are lined up."""
