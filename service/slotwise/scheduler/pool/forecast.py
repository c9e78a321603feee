"""The pool as it will be once running jobs reach their time limits."""

import bisect
import operator
from collections.abc import Mapping

from slotwise.scheduler.events import NEVER, Allocation
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.running import Run

_END = operator.itemgetter(0)


class Projection:
    """A ledger of just the jobs that may still be running after `horizon_ms`."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.horizon_ms = -1


class Forecast:
    """The running jobs in order of their latest end, and the projections made from them.

    A projection follows every start and end, so moving it costs only the jobs in between.
    """

    def __init__(self, running: Mapping[str, Run]) -> None:
        self._running = running
        self.ends = sorted((run.end_ms, id_) for id_, run in running.items() if run.end_ms < NEVER)
        self.projections: dict[int, Projection] = {}
        """One projection for a cycle's first booking, one for its second, and so on."""
        self.ends_since_use = 0

    def add(self, run: Run) -> None:
        if run.end_ms < NEVER:
            bisect.insort(self.ends, (run.end_ms, run.job.id))
        self.charge(run.account, run.held, 1, run.end_ms)

    def remove(self, run: Run) -> None:
        if run.end_ms < NEVER:
            del self.ends[bisect.bisect_left(self.ends, (run.end_ms, run.job.id))]
        self.charge(run.account, run.held, -1, run.end_ms)

    def charge(self, account: Account, allocation: Allocation, times: int, end_ms: int) -> None:
        for projection in self.projections.values():
            if end_ms > projection.horizon_ms:
                projection.ledger.charge(account, allocation, times)

    def ended_by(self, time_ms: int) -> int:
        return bisect.bisect_right(self.ends, time_ms, key=_END)

    def move(self, projection: Projection, horizon_ms: int) -> None:
        was, becomes = self.ended_by(projection.horizon_ms), self.ended_by(horizon_ms)
        for _, job_id in self.ends[min(was, becomes) : max(was, becomes)]:
            run = self._running[job_id]
            projection.ledger.charge(run.account, run.held, 1 if becomes < was else -1)
        projection.horizon_ms = horizon_ms
