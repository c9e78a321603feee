"""A job that holds room."""

from slotwise.scheduler.events import Allocation, Job, RunningJob
from slotwise.scheduler.pool.accounts import Account

NEVER = 2**62
"""The end of a job with no time limit."""


class Run:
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
        """Even with no `min_runtime`, the cycle that starts a job never evicts it."""
        node = self.account.node
        return self.started_at_ms + max(1, round(node.config.min_runtime * 1000) if node else 0)

    def describe(self) -> RunningJob:
        held = {share.host for share in self.held.hosts}
        ended = tuple(share.host for share in self.allocation.hosts if share.host not in held)
        return RunningJob(self.job, self.allocation, self.started_at_ms, self.evicted_for, ended)
