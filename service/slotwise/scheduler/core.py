"""The scheduler's one entry point: events in, decisions out."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Self

from slotwise.farmfile.model import Farm
from slotwise.scheduler import events
from slotwise.scheduler.actions import succession
from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.actions.budget import Budget, Stopwatch
from slotwise.scheduler.actions.costly import CostlyRound
from slotwise.scheduler.actions.eviction import CUT_PREFIX
from slotwise.scheduler.cycle import Cycle, CycleResult
from slotwise.scheduler.events import Allocation, Event, Job, RunningJob, Shape, Snapshot
from slotwise.scheduler.explain import tables, unmet
from slotwise.scheduler.explain.why import explain, why_now
from slotwise.scheduler.explain.work import pending_by_resource, work
from slotwise.scheduler.model import views
from slotwise.scheduler.model.decisions import (
    Cut,
    GroupKey,
    Reason,
    Why,
)
from slotwise.scheduler.placement.diagnosis import Diagnosis
from slotwise.scheduler.plugins.load import load_plugins
from slotwise.scheduler.plugins.plugin_set import PluginError
from slotwise.scheduler.pool.earmarks import Earmark
from slotwise.scheduler.pool.hosts import HostTable
from slotwise.scheduler.pool.ledger import subset_cap_use, totals
from slotwise.scheduler.pool.memory import Memory
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.request.model import is_costly

SCHEDULER_VERSION = 1
"""Recordings store this. Raise it in a release that decides anything differently from the last."""

_QUICK_GROUPS = 1000


class Core:
    """The scheduler of one pool. It is not thread-safe, and `now_ms` must never go back."""

    def __init__(
        self,
        farm: Farm | None = None,
        *,
        stopwatch: Stopwatch | None = None,
        cache: bool = True,
    ) -> None:
        """`stopwatch` gives monotonic seconds for time budgets; without one, none applies.

        `cache=False` searches for every job in every cycle, with the same decisions.
        """
        farm = farm or Farm()
        self._stopwatch, self._cache = stopwatch, cache
        self._plugins = load_plugins(farm)
        self._pool = Pool(farm, HostTable(), Memory())
        self._backlog = Backlog(self._pool, self._plugins)
        self._shared_counts: dict[str, int] = {}
        self._costly = CostlyRound()
        self._last_cycle_ms = -1

    @classmethod
    def restore(
        cls, snapshot: Snapshot, *, stopwatch: Stopwatch | None = None, cache: bool = True
    ) -> Self:
        core = cls(snapshot.farm, stopwatch=stopwatch, cache=cache)
        pool = core._pool
        pool.memory.values.update(snapshot.memory)
        core._backlog.stopped.update(snapshot.stopped_queues)
        for resource, count in snapshot.shared_counts.items():
            core._set_shared_count(resource, count)
        for host in snapshot.hosts:
            pool.put_host(host)
        for job in snapshot.pending:
            core._backlog.push(job, now_ms=-1)  # The next cycle ends the backoffs that are over.
        core._line_up(snapshot.lined_up)
        core._take_over(snapshot.running)
        return core

    def _take_over(self, running: Iterable[RunningJob]) -> None:
        pool, backlog = self._pool, self._backlog
        for each in running:
            pool.adopt(each)
        for job_id, allocation in pool.earmarks.remembered().items():
            if job := backlog.jobs.get(job_id):
                pool.add_earmark(Earmark(job, pool.accounts.of(job.shape), allocation))
                if backlog.group_of(job).key.job_id != job_id:
                    backlog.set_apart(job)
            else:
                pool.earmarks.forget(job_id)

    def snapshot(self) -> Snapshot:
        pool = self._pool
        return Snapshot(
            farm=pool.farm,
            hosts=tuple(pool.table.by_name.values()),
            pending=tuple(self._backlog.jobs.values()),
            running=tuple(run.describe() for run in pool.running.values()),
            stopped_queues=tuple(sorted(self._backlog.stopped)),
            shared_counts=dict(self._shared_counts),
            memory=dict(pool.memory.values),
            lined_up=tuple(filter(self._backlog.is_lined_up, self._backlog.alone)),
        )

    @property
    def farm(self) -> Farm:
        return self._pool.farm

    @property
    def shared_counts(self) -> Mapping[str, int]:
        """The counts from `SharedCountSet` that are still in force."""
        return self._shared_counts

    @property
    def has_pending(self) -> bool:
        return bool(self._backlog.jobs)

    def apply(self, event: Event, now_ms: int) -> None:
        """Takes in one event. A farm that names an unknown plugin or budget raises `InputError`
        and changes nothing; `plugins.load.check_plugins(farm)` tells beforehand."""
        pool = self._pool
        match event:
            case events.JobAdded():
                self._add(event.job, now_ms)
            case events.JobEnded():
                if not (run := pool.running.get(event.job_id)):
                    self._withdraw(event.job_id)
                elif event.heir and (heir := self._withdraw(event.heir)):
                    pool.hand_over(run, heir, now_ms, finished=event.finished)
                else:
                    pool.end(run, now_ms, finished=event.finished)
            case events.JobsLinedUp():
                self._line_up(event.job_ids)
            case events.JobReturned():
                if self._backlog.is_lined_up(event.job_id):
                    self._backlog.bring_back(self._backlog.jobs[event.job_id])
            case events.MemberEnded():
                if run := pool.running.get(event.job_id):
                    pool.end_member(run, event.host, now_ms)
            case events.JobRetimed():
                if run := pool.running.get(event.job_id):
                    pool.retime(run, event.time_limit_ms)
            case events.HostSet():
                self._set_host(event.host)
            case events.HostRemoved():
                pool.table.remove(event.name)
                pool.changes.note_resize()
            case events.FarmApplied():
                self._configure(event.farm, now_ms)
            case events.SharedCountSet():
                self._set_shared_count(event.resource, event.count)
            case events.QueueStopped() | events.QueueResumed():
                self._backlog.set_stopped(event.queue, isinstance(event, events.QueueStopped))

    def _add(self, job: Job, now_ms: int) -> None:
        pool = self._pool
        if job.id in pool.running:
            return
        if job.id in pool.earmarks and pool.earmarks[job.id].job != job:
            pool.drop_earmark(job.id)
        if "gpu" in job.shape.request and job.id not in self._backlog.jobs:
            self._learn_gpu_mix(job.shape)
        self._backlog.push(job, now_ms)

    def _withdraw(self, job_id: str) -> Job | None:
        if job := self._backlog.jobs.get(job_id):
            if job_id in self._pool.earmarks:
                self._pool.drop_earmark(job_id)
            self._backlog.delete(job)
        return job

    def _line_up(self, job_ids: Iterable[str]) -> None:
        self._backlog.line_up(map(self._backlog.jobs.__getitem__, job_ids))

    def _learn_gpu_mix(self, shape: Shape) -> None:
        # Parsing a costly request must wait for its turn.
        for option in () if is_costly(shape) else self._backlog.need(shape).options[:1]:
            for part in option.parts:
                if part.takes_gpus:
                    self._pool.stranding.mix.add(
                        part.bite(min(part.ptile or part.slots, part.slots))
                    )

    def _set_host(self, host: events.Host) -> None:
        pool = self._pool
        old = pool.table.by_name.get(host.name)
        pool.put_host(host)
        if old is None or old.labels != host.labels:
            # An earmark there may be on a host that the job's request now rules out.
            for earmark in list(pool.earmarks.values()):
                if any(share.host == host.name for share in earmark.allocation.hosts):
                    pool.drop_earmark(earmark.job.id)
                    self._backlog.bring_back(earmark.job)

    def _set_shared_count(self, resource: str, count: int) -> None:
        if resource in self._pool.shared:
            self._shared_counts[resource] = count
            self._pool.set_shared_count(resource, count)

    def _configure(self, farm: Farm, now_ms: int) -> None:
        """Builds a new pool and counts all use afresh, so that a changed limit leaks nothing."""
        self._plugins, old = load_plugins(farm), self._pool
        old.table.invalidate()
        pool = self._pool = Pool(farm, old.table, old.memory)
        counts, self._shared_counts = self._shared_counts, {}
        for name, count in counts.items():
            if (
                farm.is_shared(name)
                and farm.resources[name].shared == old.farm.resources[name].shared
            ):
                self._set_shared_count(name, count)
        self._backlog.configure(pool, self._plugins)
        self._take_over(run.describe() for run in old.running.values())
        for user, slots in pool.history.slots.items():
            if slots:
                pool.history.add_slots(user, 0, now_ms)

    def cycle(
        self,
        now_ms: int,
        *,
        max_starts: int | None = None,
        cuts: Sequence[Cut] | None = None,
        trace: Collection[str] | bool = False,
    ) -> CycleResult:
        """One pass over pending work. Started jobs hold their room from here on.

        A replay passes the recorded `max_starts` and `cuts`, which then replace the stopwatch.
        `trace` is the ids of the jobs to trace, or True for all that are pending.
        """
        backlog = self._backlog
        if not self._cache:
            for queue in backlog.queues.values():
                backlog.activate_all(queue)
        traced = backlog.jobs if trace is True else trace or ()
        self._end_windows(now_ms)
        allocator = self._allocator(now_ms)
        budget = Budget(self._stopwatch, cuts)
        most = sys.maxsize if max_starts is None else max_starts
        try:
            return Cycle(allocator, backlog, budget, self._costly, most, traced).run()
        finally:
            allocator.bookings.close()

    def follow(
        self,
        now_ms: int,
        starts: Sequence[tuple[str, Allocation]],
        evictions: Sequence[tuple[str, str, str]],
        trace: Collection[str] = (),
    ) -> CycleResult:
        """A cycle whose decisions were made by another version of the scheduler.

        A start is a job's id and its allocation. An eviction is the victim's id, the id of the job
        that it makes room for, and the action.
        """
        self._end_windows(now_ms)
        allocator = self._allocator(now_ms)
        cycle = Cycle(
            allocator, self._backlog, Budget(None, None), self._costly, sys.maxsize, trace
        )
        with contextlib.closing(allocator.bookings):
            return cycle.follow(starts, evictions)

    def _next_window_end_ms(self) -> int | None:
        table = self._pool.table
        return table.calendar.next_end_ms(self._last_cycle_ms) if table.with_windows else None

    def _end_windows(self, now_ms: int) -> None:
        end_ms = self._next_window_end_ms()
        if end_ms is not None and end_ms <= now_ms:
            self._pool.changes.note_resize()
        self._last_cycle_ms = now_ms

    def _allocator(self, now_ms: int) -> Allocator:
        self._pool.table.now_ms = now_ms
        return Allocator(self._pool, self._plugins, now_ms, len(self._backlog.with_groups))

    def next_wake_ms(self) -> int | None:
        """When time alone could next change a decision."""
        pool = self._pool
        times_ms = [self._backlog.next_backoff_end_ms(), self._costly.wake_ms]
        times_ms.append(self._next_window_end_ms())
        if self._backlog.any_may_evict():
            times_ms += pool.memory.under(CUT_PREFIX).values()
            if pool.victims.comes_of_age_ms and self._any_could_be_evicted():
                times_ms.append(pool.victims.comes_of_age_ms[0])
        return min((time_ms for time_ms in times_ms if time_ms is not None), default=None)

    def _any_could_be_evicted(self) -> bool:
        """Whether some running job would be a candidate, were it old enough."""
        pool = self._pool
        nodes = (
            pool.accounts.tree.get(name) for name, runs in pool.victims.evictable.items() if runs
        )
        counts = pool.ledger.counts
        return any(node and (node.config.preempt or node.is_borrowing(counts)) for node in nodes)

    def jobs_in(self, group: GroupKey) -> list[Job]:
        """The group's pending jobs, oldest first."""
        found = self._backlog.groups.get(group)
        return found.in_order().copy() if found else []

    def group_of(self, job_id: str) -> GroupKey | None:
        """The group that a job waits in, or None unless it is pending."""
        job = self._backlog.jobs.get(job_id)
        return self._backlog.group_of(job).key if job else None

    def reason_of(self, job_id: str) -> Why | None:
        """A pending job's last reported reason, in constant time. None if it has none yet."""
        job = self._backlog.jobs.get(job_id)
        return self._backlog.group_of(job).why if job else None

    def followers(self, job_id: str, most: int, now_ms: int) -> list[Job] | None:
        """Up to `most` jobs to line up for a running job's room: like jobs, which fit nowhere now,
        and which the order would start there next. None if those in line should not have it."""
        allocator = self._allocator(now_ms)
        try:
            return succession.followers(allocator, self._backlog, self._pool.running[job_id], most)
        except PluginError:
            return None  # A cycle reports the error.

    def is_capped(self, job_id: str) -> bool:
        """Whether a running job counts against any cap that reaches beyond its own hosts."""
        run = self._pool.running[job_id]
        return bool(
            run.allocation.shared
            or (run.job.array and run.job.throttle)
            or not run.account.capped.isdisjoint(totals(run.allocation))
            or any(subset_cap_use(run.account, run.allocation).values())
        )

    def is_quick_to_explain(self) -> bool:
        """Whether any fresh reason is cheap. One may take a search for every group ahead."""
        groups = self._backlog.groups
        return len(groups) <= _QUICK_GROUPS and not any(one.is_costly for one in groups.values())

    def fresh_reason_of(self, job_id: str, now_ms: int) -> Why | None:
        """A pending job's reason as `explain` gives it, which takes a search. None if it fits."""
        backlog, allocator = self._backlog, self._allocator(now_ms)
        with contextlib.closing(allocator.bookings):
            return why_now(allocator, backlog, backlog.group_of(backlog.jobs[job_id]))

    def explain(
        self, job_id: str, now_ms: int, holders_of: Reason | None = None
    ) -> views.Explanation | None:
        """Why a job waits, with fresh numbers. None unless it is pending.

        `holders_of` asks for the holders behind that reason, when it is not the foremost one.
        """
        job = self._backlog.jobs.get(job_id)
        if job is None:
            return None
        allocator = self._allocator(now_ms)
        with contextlib.closing(allocator.bookings):
            return explain(allocator, self._backlog, job, holders_of)

    def check(self, shape: Shape) -> Why | None:
        """`NO_HOST_MATCHES` or `TOO_BIG`, if not even an idle farm could hold this shape."""
        need, account = self._backlog.need(shape), self._pool.accounts.of(shape)
        try:
            never = Diagnosis(self._pool, self._plugins, shape, need, account).never()
            return never.why() if never else None
        except PluginError:
            return None  # Its first cycle reports the error.

    def survey_unmet_demand(self) -> unmet.Survey:
        return unmet.survey(self._pool, self._backlog)

    def known_resources(self) -> frozenset[str]:
        """Every resource that the farm file or a present host declares."""
        return self._pool.table.resources | self.farm.resources.keys()

    def hosts(self) -> list[views.HostView]:
        """Every host with its use, sorted by name."""
        return tables.hosts(self._pool)

    def queues(self, now_ms: int) -> list[views.QueueView]:
        """The tree, each parent before its children."""
        return tables.queues(self._pool, self._backlog, now_ms)

    def limits(self) -> list[views.LimitView]:
        return tables.limits(self._pool)

    def shared(self) -> list[views.SharedView]:
        return tables.shared(self._pool)

    def work(self, wanted: views.WorkFilter, start: int, count: int) -> views.WorkView:
        """The jobs that a number in those tables counts."""
        return work(self._pool, self._backlog, wanted, start, count)

    def pending_by_resource(self, sees: Callable[[str], bool]) -> Mapping[str, int]:
        return pending_by_resource(self._backlog, sees)

    def job(self, job_id: str) -> views.JobView | None:
        if run := self._pool.running.get(job_id):
            return views.JobView(run.job, run.account.queue, run.describe(), None)
        if job := self._backlog.jobs.get(job_id):
            group = self._backlog.group_of(job)
            return views.JobView(job, group.queue.name, None, group.why)
        return None

    def jobs(self) -> Iterator[views.JobView]:
        """Running jobs, then pending ones."""
        return filter(None, map(self.job, [*self._pool.running, *self._backlog.jobs]))
