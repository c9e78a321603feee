"""Running jobs, and the index of those that could be evicted."""

import heapq

from slotwise.farmfile.model import Farm
from slotwise.scheduler.events import NEVER, Allocation, Job, RunningJob
from slotwise.scheduler.pool.accounts import Account


class Run:
    """A job that has started, with the room that it uses."""

    __slots__ = ("account", "allocation", "evicted_for", "held", "job", "started_at_ms")

    def __init__(self, job: Job, account: Account, allocation: Allocation, at_ms: int) -> None:
        self.job = job
        self.account = account
        self.allocation = allocation
        self.held = allocation
        """What is left of the allocation once members have ended."""
        self.started_at_ms = at_ms
        self.evicted_for = ""

    @property
    def end_ms(self) -> int:
        """When its room is sure to be free. A victim counts as gone already."""
        if self.evicted_for:
            return 0
        limit_ms = self.job.shape.time_limit_ms
        return self.started_at_ms + limit_ms if limit_ms else NEVER

    @property
    def safe_until_ms(self) -> int:
        """When the job may first be evicted, which is never in the cycle that started it."""
        node = self.account.node
        return self.started_at_ms + max(1, round(node.config.min_runtime * 1000) if node else 0)

    def describe(self) -> RunningJob:
        held = {share.host for share in self.held.hosts}
        ended = tuple(share.host for share in self.allocation.hosts if share.host not in held)
        return RunningJob(self.job, self.allocation, self.started_at_ms, self.evicted_for, ended)


class VictimIndex:
    """The running jobs that an eviction could take, and those that one has taken."""

    def __init__(self, farm: Farm) -> None:
        self.any_queue_evicts = any(each.reclaim or each.preempt for each in farm.queues.values())
        self.exiting: dict[str, Run] = {}
        """The victims that have not ended yet, by job id."""
        self.evictable: dict[str, dict[int, dict[str, Run]]] = {}
        """The other running jobs, by queue, priority and id. Empty unless some queue evicts."""
        self.comes_of_age_ms: list[int] = []
        """A heap of the times at which running jobs outlive `min_runtime`."""

    def add(self, runs: list[Run]) -> None:
        """Takes one victim, or jobs of one queue and priority that started together."""
        first = runs[0]
        if first.evicted_for:
            self.exiting[first.job.id] = first
        else:
            by_priority = self.evictable.setdefault(first.account.queue, {})
            by_priority.setdefault(first.job.priority, {}).update((r.job.id, r) for r in runs)
            heapq.heappush(self.comes_of_age_ms, first.safe_until_ms)

    def remove(self, run: Run) -> None:
        if self.exiting.pop(run.job.id, None) is None:
            by_priority = self.evictable[run.account.queue]
            del by_priority[run.job.priority][run.job.id]
            if not by_priority[run.job.priority]:
                del by_priority[run.job.priority]

    def age(self, now_ms: int) -> int:
        """Lets time pass, and returns how many starts have now outlived `min_runtime`."""
        before = len(self.comes_of_age_ms)
        while self.comes_of_age_ms and self.comes_of_age_ms[0] <= now_ms:
            heapq.heappop(self.comes_of_age_ms)
        return before - len(self.comes_of_age_ms)
