"""What a cycle decides: starts, evictions, and the reasons for which jobs wait."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from slotwise.scheduler.events import Allocation, Job, Shape


class Reason(StrEnum):
    NO_HOST_MATCHES = "NO_HOST_MATCHES"
    TOO_BIG = "TOO_BIG"
    SEARCH_CUT_SHORT = "SEARCH_CUT_SHORT"
    HOST_RESOURCES = "HOST_RESOURCES"
    SHARED_RESOURCE = "SHARED_RESOURCE"
    LIMIT = "LIMIT"
    TOPOLOGY = "TOPOLOGY"
    QUOTA = "QUOTA"
    RESERVED = "RESERVED"
    MAINTENANCE = "MAINTENANCE"
    BEHIND = "BEHIND"
    BACKOFF = "BACKOFF"
    BEGIN_TIME = "BEGIN_TIME"
    NAMESPACE = "NAMESPACE"
    QUEUE_STOPPED = "QUEUE_STOPPED"
    ARRAY_THROTTLE = "ARRAY_THROTTLE"
    AWAITING_EVICTION = "AWAITING_EVICTION"
    LINED_UP = "LINED_UP"
    PLUGIN = "PLUGIN"
    INTERNAL = "INTERNAL"


class Why(NamedTuple):
    """A reason with the numbers behind it. The message names no other job or user."""

    reason: Reason
    message: str


LINED_UP = Why(
    Reason.LINED_UP, "a busy bot has it, and starts it when the short tasks before it there end"
)


class Allowance(NamedTuple):
    """The most jobs of a group that licences, limits and quota allow beside some bookings."""

    jobs: int
    booked: tuple[str, ...]
    """The ids of the booked jobs. The figure holds only while they are all pending."""


class GroupKey(NamedTuple):
    """What the jobs of one group have in common. `Core.jobs_in` lists them."""

    shape: Shape
    priority: int
    array: str = ""
    """Set only for an array with a throttle."""
    throttle: int = 0
    job_id: str = ""
    """Set for a job that waits alone: in backoff, or for its victims to exit. Like jobs that wait
    for one begin time share a group, which has that time here. So do those that are lined up."""


@dataclass(slots=True)
class Start:
    job: Job
    allocation: Allocation


@dataclass(frozen=True, slots=True)
class Evict:
    """A decision to stop `victim`. It keeps its room until `JobEnded`, and returns as a new job."""

    victim: Job
    for_job: Job
    action: str
    """`reclaim` or `preempt`."""


@dataclass(frozen=True, slots=True)
class ReasonChange:
    """A group waits for another reason than before. A job that joins a group takes on its reason
    with no change reported. Restored cores report each reason anew, so compare only starts and
    evictions between runs."""

    group: GroupKey
    reason: Reason
    message: str


@dataclass(frozen=True, slots=True)
class Cut:
    """A time budget ended the search for this job's victims after `step` steps.

    With the action `turn`, it left the job's costly request untried in this cycle.
    """

    job_id: str
    action: str
    generator: str
    step: int
