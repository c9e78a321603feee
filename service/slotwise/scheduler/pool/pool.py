"""The pool: its hosts and configuration, and the jobs that take up room on it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slotwise.common.units import to_count
from slotwise.farmfile.model import Farm
from slotwise.scheduler.events import NEVER, Allocation, Host, Job, RunningJob
from slotwise.scheduler.pool.accounts import Account, Accounts
from slotwise.scheduler.pool.devices import Devices
from slotwise.scheduler.pool.earmarks import Earmark, Earmarks
from slotwise.scheduler.pool.forecast import Forecast, Projection
from slotwise.scheduler.pool.gpu_mix import GpuMix
from slotwise.scheduler.pool.hosts import HostTable
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.memory import History, Memory
from slotwise.scheduler.pool.quota import QueueNode
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.pool.running import Run, VictimIndex
from slotwise.scheduler.pool.stranding import Stranding


@dataclass(slots=True)
class ChangeCounts:
    """Counts of the pool's changes. A failed search stays failed until one of them goes up."""

    total: int = 0
    releases: int = 0
    """The changes that could make room."""
    resizes: int = 0
    """The changes to what an idle farm could hold."""

    def note_release(self) -> None:
        self.total += 1
        self.releases += 1

    def note_resize(self) -> None:
        self.note_release()
        self.resizes += 1


class Pool:
    """The pool under one farm file. Its methods keep its parts in step as jobs start and end."""

    def __init__(self, farm: Farm, table: HostTable, memory: Memory) -> None:
        self.farm, self.table, self.memory = farm, table, memory
        self.shared = {
            name: to_count(name, r.shared)
            for name, r in farm.resources.items()
            if r.shared is not None
        }
        """The count of each shared resource, such as a licence."""
        self.accounts = Accounts(farm)
        self.ledger = Ledger(table)
        """What running jobs and earmarks use."""
        self.idle = Ledger(table)
        """An empty ledger, for asking what an idle farm could hold."""
        self.devices = Devices(farm, table)
        self.stranding = Stranding(GpuMix(memory))
        self.history = History(memory, farm)
        self.running: dict[str, Run] = {}
        self.in_array: Counter[str] = Counter()
        """How many jobs of each array run or have an earmark, which is what a throttle caps."""
        self.victims = VictimIndex(farm)
        self.earmarks = Earmarks(table, memory)
        self.changes = ChangeCounts()
        self.changed_queues: set[QueueNode | None] = set()
        """The queues whose use has changed since their shares were last worked out."""
        self._forecast: Forecast | None = None

    def room(self, account: Account, *ledgers: Ledger) -> Room:
        return Room(ledgers or (self.ledger,), account, self.shared)

    def put_host(self, host: Host) -> None:
        if self.table.by_name.get(host.name) != host:
            self.table.put(host)
            self.changes.note_resize()

    def set_shared_count(self, resource: str, count: int) -> None:
        count = to_count(resource, count)
        if self.shared[resource] != count:
            self.shared[resource] = count
            self.changes.note_resize()

    def start(self, jobs: Sequence[Job], account: Account, each: Allocation, now_ms: int) -> None:
        """Starts jobs of one shape and priority, each with the same allocation."""
        if self.history.keeps_usage:
            self.history.add_slots(account.user, each.slots * len(jobs), now_ms)
        self._enter([Run(job, account, each, now_ms) for job in jobs])

    def adopt(self, running: RunningJob) -> None:
        """Takes over a job that was started earlier."""
        job, allocation = running.job, running.allocation
        run = Run(job, self.accounts.of(job.shape), allocation, running.started_at_ms)
        run.evicted_for = running.evicted_for
        if running.ended_hosts:
            run.held = _without(allocation, running.ended_hosts)
        if self.history.keeps_usage:
            slots = self.history.slots
            slots[job.shape.user] = slots.get(job.shape.user, 0) + run.held.slots
        self._enter([run])

    def end(self, run: Run, now_ms: int, *, finished: bool) -> None:
        self._leave(run)
        if self.history.keeps_usage:
            self.history.add_slots(run.account.user, -run.held.slots, now_ms)
        if self.history.keeps_run_times and finished and not run.evicted_for:
            self.history.add_run_time(run.job.shape, now_ms - run.started_at_ms)
        if forecast := self._forecast:
            forecast.ends_since_use += 1
            if forecast.ends_since_use > len(self.running) + len(self.table.by_name) + 100:
                self._forecast = None  # Keeping it up has now cost more than making it again.

    def hand_over(self, run: Run, heir: Job, now_ms: int, *, finished: bool) -> None:
        """Ends a job, and starts one of its shape in its room."""
        history = self.history
        is_watched = self._forecast or self.victims.any_queue_evicts or run.evicted_for
        if (
            is_watched
            or history.keeps_usage
            or history.keeps_run_times
            or run.job.array != heir.array
        ):
            self.end(run, now_ms, finished=finished)
            self.start([heir], run.account, run.allocation, now_ms)
        else:
            # No sum changes, so no waiting group need be woken.
            del self.running[run.job.id]
            self.running[heir.id] = Run(heir, run.account, run.allocation, now_ms)

    def end_member(self, run: Run, host: str, now_ms: int) -> None:
        left = _without(run.held, (host,))
        if self.history.keeps_usage:
            self.history.add_slots(run.account.user, left.slots - run.held.slots, now_ms)
        self._leave(run)
        run.held = left
        self._enter([run])

    def retime(self, run: Run, time_limit_ms: int) -> None:
        self._leave(run)
        run.job = run.job.with_time_limit(time_limit_ms)
        self._enter([run])

    def evict(self, run: Run, for_job: Job) -> None:
        self._leave(run)
        run.evicted_for = for_job.id
        self._enter([run])

    def _enter(self, runs: list[Run]) -> None:
        first = runs[0]
        self.changes.total += 1
        self.ledger.charge(first.account, first.held, len(runs))
        self.changed_queues.add(first.account.node)
        self.devices.take(first.held)
        running, forecast = self.running, self._forecast
        for run in runs:
            running[run.job.id] = run
            if run.job.array:
                self.in_array[run.job.array] += 1
            if forecast:
                forecast.add(run)
        if first.evicted_for or self.victims.any_queue_evicts:
            self.victims.add(runs)

    def _leave(self, run: Run) -> None:
        job = run.job
        self.changes.note_release()
        self.ledger.charge(run.account, run.held, -1)
        self.changed_queues.add(run.account.node)
        if self.devices.taken:
            self.devices.give_back(run.held)
        del self.running[job.id]
        if job.array:
            self._leave_array(job.array)
        if self._forecast:
            self._forecast.remove(run)
        if run.evicted_for or self.victims.any_queue_evicts:
            self.victims.remove(run)

    def _leave_array(self, array: str) -> None:
        self.in_array[array] -= 1
        if not self.in_array[array]:
            del self.in_array[array]

    def add_earmark(self, earmark: Earmark) -> None:
        self.earmarks.add(earmark)
        self._charge_earmark(earmark, 1)
        if earmark.job.array:
            self.in_array[earmark.job.array] += 1

    def drop_earmark(self, job_id: str) -> None:
        earmark = self.earmarks.remove(job_id)
        self._charge_earmark(earmark, -1)
        if earmark.job.array:
            self._leave_array(earmark.job.array)
        self.changes.note_release()

    def _charge_earmark(self, earmark: Earmark, times: int) -> None:
        self.changes.total += 1
        self.ledger.charge(earmark.account, earmark.allocation, times)
        self.changed_queues.add(earmark.account.node)
        if self._forecast:
            self._forecast.charge(earmark.account, earmark.allocation, times, NEVER)

    def projection(self, number: int) -> tuple[Forecast, Projection]:
        forecast = self._forecast = self._forecast or Forecast(self.running)
        forecast.ends_since_use = 0
        if number not in forecast.projections:
            forecast.projections[number] = Projection(self.ledger.copy())
        return forecast, forecast.projections[number]

    def keep_projections(self, count: int) -> None:
        """Drops the projections past that many, as every start and end has to keep each up."""
        while self._forecast and len(self._forecast.projections) > count:
            self._forecast.projections.popitem()


def _without(allocation: Allocation, hosts: Sequence[str]) -> Allocation:
    return replace(allocation, hosts=tuple(s for s in allocation.hosts if s.host not in hosts))
