"""Unmet demand: what the pending jobs would take if hosts were all that they lacked."""

import heapq
from collections import Counter
from collections.abc import Generator

from slotwise.common.units import from_count, to_count
from slotwise.farmfile.fields import Percent
from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.scheduler.model.decisions import Reason
from slotwise.scheduler.model.views import UnmetDemand
from slotwise.scheduler.pool.ledger import Ledger, shared_key
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.job_list import age
from slotwise.scheduler.queues.queue import ClusterQueue, Group
from slotwise.scheduler.request.model import Part, PlacementOption

Survey = Generator[None, None, UnmetDemand | None]
"""Work in steps of one group each, between which the scheduler may go on. It ends with None if the
farm file was replaced meanwhile."""


def survey(pool: Pool, backlog: Backlog) -> Survey:
    """Deals what the licences, limits, quota and throttles have left among the pending jobs."""
    queues, dealer = backlog.queues, _Dealer(pool, backlog)
    line: list[tuple[int, tuple[int, int, str], Group]] = []
    for group in list(backlog.groups.values()):
        if group.size and not group.key.job_id:
            heapq.heappush(line, (group.key.priority, age(group.head()), group))
        yield
    while line and backlog.queues is queues:
        group = heapq.heappop(line)[-1]
        if group.size and not (group.account.refusal or backlog.why_stopped(group.queue)):
            dealer.serve(group)
        yield
    return dealer.result() if backlog.queues is queues else None


class _Dealer:
    def __init__(self, pool: Pool, backlog: Backlog) -> None:
        self._pool, self._backlog = pool, backlog
        self._ledger = Ledger(pool.table)
        self._ledger.counts.update(pool.ledger.counts)
        self._in_array = pool.in_array.copy()
        self._blocked: set[ClusterQueue] = set()
        """The strict queues in which a job that no host can help holds up the rest."""
        self._unmet: Counter[str] = Counter()
        self._unmatched: Counter[str] = Counter()

    def serve(self, group: Group) -> None:
        key, reason = group.key, group.why.reason if group.why else None
        if group.queue in self._blocked or reason in (Reason.PLUGIN, Reason.INTERNAL):
            return
        wanted, allowance = group.size, group.allowance
        if allowance and all(job_id in self._backlog.jobs for job_id in allowance.booked):
            wanted = min(wanted, allowance.jobs)
        if key.throttle:
            wanted = max(0, min(wanted, key.throttle - self._in_array[key.array]))
        left = wanted
        for option in () if key.shape.host else group.need.options:
            if left and self._within_host_caps(group, option):
                is_matched = self._is_matched(option, reason)
                left -= self._deal(
                    group, option, left, self._unmet if is_matched else self._unmatched
                )
        if key.throttle:
            self._in_array[key.array] += wanted - left
        if left and group.queue.config.strategy == "strict":
            self._blocked.add(group.queue)

    def _deal(self, group: Group, option: PlacementOption, most: int, sums: Counter[str]) -> int:
        """Charges as many jobs as the caps allow, up to `most`, and returns how many."""
        room = self._pool.room(group.account, self._ledger)
        needs = {name: n for name, n in option.least(any_split=False).items() if n}
        jobs = max(0, min(most, *(room.headroom(name) // n for name, n in needs.items())))
        for name, amount in needs.items() if jobs else ():
            for counter in group.account.counters[name]:
                self._ledger.counts[counter] += jobs * amount
            if name in self._pool.shared:
                self._ledger.counts[shared_key(name)] += jobs * amount
            else:
                sums[name] += jobs * amount
        return jobs

    def _within_host_caps(self, group: Group, option: PlacementOption) -> bool:
        """False if a limit on every host would keep it off a new one too."""
        for cap in group.account.host_caps:
            most = cap.config.max[cap.resource]
            if cap.config.hosts or isinstance(most, Percent):
                continue
            needs = max(_piece(part).get(cap.resource, 0) for part in option.parts)
            if needs > to_count(cap.resource, most):
                return False
        return True

    def _is_matched(self, option: PlacementOption, reason: Reason | None) -> bool:
        """Whether hosts like the present ones would do. With none to go by, any might."""
        table = self._pool.table
        if not table.by_name or reason not in (Reason.NO_HOST_MATCHES, Reason.TOO_BIG):
            return True
        return reason is Reason.TOO_BIG and all(
            table.total(name).max() >= amount
            for part in option.parts
            for name, amount in _piece(part).items()
            if name != TASKS
        )

    def result(self) -> UnmetDemand:
        names = sorted({SLOTS, TASKS, *self._unmet, *self._unmatched})
        return UnmetDemand(
            unmet={name: from_count(name, self._unmet[name]) for name in names},
            unmatched={name: from_count(name, self._unmatched[name]) for name in names},
        )


def _piece(part: Part) -> dict[str, int]:
    """What one host must give, however the part is split."""
    return {term.resource: term.total(part.largest_bucket) for term in part.on_host} | {TASKS: 1}
