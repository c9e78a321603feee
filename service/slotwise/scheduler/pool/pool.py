"""The hosts, the configuration, and every job that holds room."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from slotwise.farmfile.model import Farm
from slotwise.scheduler.events import Allocation, Host, Job, RunningJob, Shape
from slotwise.scheduler.pool.accounts import Account, host_caps
from slotwise.scheduler.pool.devices import Devices
from slotwise.scheduler.pool.forecast import Forecast, Projection
from slotwise.scheduler.pool.hosts import HostTable
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.memory import History, Memory
from slotwise.scheduler.pool.quota import build_tree
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.pool.running import NEVER, Run

_MAX_ACCOUNTS_CACHED = 65_536


class Earmark(NamedTuple):
    """Room kept for a job while its victims exit."""

    job: Job
    account: Account
    allocation: Allocation


class Pool:
    """One farm file's view of the pool. Applying another file makes a new one."""

    def __init__(
        self, farm: Farm, table: HostTable, memory: Memory, shared_counts: dict[str, int]
    ) -> None:
        self.farm, self.table, self.memory = farm, table, memory
        self.shared_counts = shared_counts
        declared = {name: r.shared for name, r in farm.resources.items() if r.shared is not None}
        self.shared = {name: shared_counts.get(name, count) for name, count in declared.items()}
        self.tree = build_tree(farm)
        self.host_caps = host_caps(farm)
        self._accounts: dict[tuple[str, str, str, bool], Account] = {}
        self.ledger, self.idle = Ledger(table), Ledger(table)
        self.held = Ledger(table)
        """The part of `ledger` that is held for jobs which have not started."""
        self.devices = Devices(farm, table)
        self.history = History(memory, farm.scheduler.fair_half_life * 1000)
        orders = {queue.order for queue in farm.queues.values()}
        self._keeps_usage, self._keeps_run_times = "fair" in orders, "adaptive" in orders
        self.evicts = any(queue.reclaim or queue.preempt for queue in farm.queues.values())

        self.running: dict[str, Run] = {}
        self.exiting: dict[str, Run] = {}
        self.earmarks: dict[str, Earmark] = {}
        self.in_array: Counter[str] = Counter()
        self.evictable: dict[str, dict[int, dict[str, Run]]] = {}
        """By queue and priority; kept only if some queue evicts."""
        self.comes_of_age_ms: list[int] = []
        """A heap of the times at which running jobs outlive `min_runtime`."""
        self._forecast: Forecast | None = None

        # Parked jobs watch these, which only ever count up.
        self.changes = 0
        self.releases = 0
        """Changes that could make room."""
        self.resizes = 0
        """Changes to what an idle farm could hold."""

    def account(self, shape: Shape) -> Account:
        key = (shape.user, shape.namespace, shape.queue, shape.exclusive)
        if key not in self._accounts:
            if len(self._accounts) >= _MAX_ACCOUNTS_CACHED:
                self._accounts.clear()
            self._accounts[key] = Account(shape, self.farm, self.tree, self.host_caps)
        return self._accounts[key]

    def room(self, account: Account, *ledgers: Ledger) -> Room:
        return Room(ledgers or (self.ledger,), account, self.shared)

    def note_release(self) -> None:
        self.changes += 1
        self.releases += 1

    def note_resize(self) -> None:
        self.note_release()
        self.resizes += 1

    def put_host(self, host: Host) -> None:
        if self.table.by_name.get(host.name) != host:
            self.table.put(host)
            self.note_resize()

    def set_shared_count(self, resource: str, count: int) -> None:
        if resource in self.shared:
            self.shared_counts[resource] = count
            if self.shared[resource] != count:
                self.shared[resource] = count
                self.note_resize()

    def start(self, jobs: Sequence[Job], account: Account, each: Allocation, now_ms: int) -> None:
        """Starts jobs of one shape and priority, each with the same allocation."""
        if self._keeps_usage:
            self.history.add_slots(account.user, _slots(each) * len(jobs), now_ms)
        self._enter([Run(job, account, each, now_ms) for job in jobs])

    def adopt(self, running: RunningJob) -> None:
        """Takes over a job that was started earlier."""
        job, allocation = running.job, running.allocation
        run = Run(job, self.account(job.shape), allocation, running.started_at_ms)
        run.evicted_for = running.evicted_for
        if running.ended_hosts:
            run.held = _without(allocation, running.ended_hosts)
        if self._keeps_usage:
            slots = self.history.slots
            slots[job.shape.user] = slots.get(job.shape.user, 0) + _slots(run.held)
        self._enter([run])

    def end(self, run: Run, now_ms: int, *, finished: bool) -> None:
        self._leave(run)
        if self._keeps_usage:
            self.history.add_slots(run.account.user, -_slots(run.held), now_ms)
        if self._keeps_run_times and finished and not run.evicted_for:
            self.history.add_run_time(run.job.shape, now_ms - run.started_at_ms)
        if forecast := self._forecast:
            forecast.ends_since_use += 1
            if forecast.ends_since_use > len(self.running) + len(self.table.by_name) + 100:
                self._forecast = None  # Keeping it up has now cost more than making it again.

    def end_member(self, run: Run, host: str, now_ms: int) -> None:
        left = _without(run.held, (host,))
        if self._keeps_usage:
            self.history.add_slots(run.account.user, _slots(left) - _slots(run.held), now_ms)
        self._leave(run)
        run.held = left
        self._enter([run])

    def evict(self, run: Run, for_job: Job) -> None:
        self._leave(run)
        run.evicted_for = for_job.id
        self._enter([run])

    def _enter(self, runs: list[Run]) -> None:
        first = runs[0]
        self.changes += 1
        self.ledger.charge(first.account, first.held, len(runs))
        self.devices.take(first.held)
        running, forecast = self.running, self._forecast
        for run in runs:
            running[run.job.id] = run
            if run.job.array:
                self.in_array[run.job.array] += 1
            if forecast:
                forecast.add(run)
        if first.evicted_for:
            self.exiting[first.job.id] = first
        elif self.evicts:
            by_priority = self.evictable.setdefault(first.account.queue, {})
            by_priority.setdefault(first.job.priority, {}).update((r.job.id, r) for r in runs)
            heapq.heappush(self.comes_of_age_ms, first.safe_until_ms)

    def _leave(self, run: Run) -> None:
        job = run.job
        self.note_release()
        self.ledger.charge(run.account, run.held, -1)
        if self.devices.taken:
            self.devices.give_back(run.held)
        del self.running[job.id]
        if job.array:
            self._leave_array(job.array)
        if self._forecast:
            self._forecast.remove(run)
        if run.evicted_for:
            del self.exiting[job.id]
        elif self.evicts:
            by_priority = self.evictable[run.account.queue]
            del by_priority[job.priority][job.id]
            if not by_priority[job.priority]:
                del by_priority[job.priority]

    def _leave_array(self, array: str) -> None:
        self.in_array[array] -= 1
        if not self.in_array[array]:
            del self.in_array[array]

    def earmark(self, earmark: Earmark) -> None:
        self.earmarks[earmark.job.id] = earmark
        self._charge_earmark(earmark, 1)
        if earmark.job.array:
            self.in_array[earmark.job.array] += 1

    def drop_earmark(self, job_id: str) -> None:
        earmark = self.earmarks.pop(job_id)
        self._charge_earmark(earmark, -1)
        if earmark.job.array:
            self._leave_array(earmark.job.array)
        self.memory.forget(f"hold/{job_id}")
        self.note_release()

    def _charge_earmark(self, earmark: Earmark, times: int) -> None:
        self.changes += 1
        self.ledger.charge(earmark.account, earmark.allocation, times)
        self.held.charge(earmark.account, earmark.allocation, times)
        if self._forecast:
            self._forecast.charge(earmark.account, earmark.allocation, times, NEVER)

    def projection(self, queue: str) -> tuple[Forecast, Projection]:
        forecast = self._forecast = self._forecast or Forecast(self.running)
        forecast.ends_since_use = 0
        if queue not in forecast.projections:
            forecast.projections[queue] = Projection(self.ledger.copy())
        return forecast, forecast.projections[queue]


def _slots(allocation: Allocation) -> int:
    return sum(share.slots for share in allocation.hosts)


def _without(allocation: Allocation, hosts: Sequence[str]) -> Allocation:
    return replace(allocation, hosts=tuple(s for s in allocation.hosts if s.host not in hosts))
