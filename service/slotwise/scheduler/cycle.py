"""One pass over pending work."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from slotwise.common.units import GPU
from slotwise.scheduler.actions import earmarks
from slotwise.scheduler.actions.allocate import Allocator, behind
from slotwise.scheduler.actions.budget import Budget
from slotwise.scheduler.actions.costly import CostlyPacer, CostlyRound
from slotwise.scheduler.actions.eviction import CUT_PREFIX, EvictionPlan, Evictor
from slotwise.scheduler.actions.waking import Waker
from slotwise.scheduler.events import Allocation, Job
from slotwise.scheduler.explain.tracer import Tracer
from slotwise.scheduler.model.decisions import Cut, Evict, Reason, ReasonChange, Start, Why
from slotwise.scheduler.model.trace import JobTrace
from slotwise.scheduler.placement.diagnosis import Obstacle, Prospect
from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.plugins.plugin_set import PluginError
from slotwise.scheduler.pool.earmarks import Earmark
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.queues import waiting
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.cursor import QueueCursor
from slotwise.scheduler.queues.queue import ClusterQueue, Group


@dataclass(slots=True)
class CycleResult:
    """All that one cycle decided."""

    starts: list[Start]
    evictions: list[Evict]
    reasons: list[ReasonChange]
    cuts: list[Cut]
    """Where time budgets ended searches. A replay must be given these."""
    memory: dict[str, Any]
    """The keys changed since the last cycle, to store with its decisions. None deletes a key."""
    traces: list[JobTrace]
    more: bool
    """Whether `max_starts` or a time budget left work undone, so another cycle is due."""
    errors: dict[str, Exception]
    """By job id, what was raised while trying it. Log these: each is given only when it is new."""


class Cycle:
    """One pass over the pending jobs. `run` has its steps."""

    def __init__(
        self,
        allocator: Allocator,
        backlog: Backlog,
        budget: Budget,
        costly: CostlyRound,
        max_starts: int,
        traced: Collection[str],
    ) -> None:
        self._allocator, self._pool, self._now_ms = allocator, allocator.pool, allocator.now_ms
        self._backlog, self._waiting, self._budget = backlog, backlog.waiting, budget
        self._starts_left = max_starts
        """How many more jobs may start. A job that evicts counts as one."""
        self._tracer = Tracer(allocator, backlog, traced) if traced else None
        self._pacer = CostlyPacer(allocator.pool, budget, costly, allocator.now_ms)
        self._evictor: Evictor | None = None
        self._failed: list[tuple[Group, Obstacle]] = []
        self._follows = False
        """Whether the decisions were given, so that only reasons are left to find."""
        self.starts: list[Start] = []
        self.evictions: list[Evict] = []
        self.reasons: list[ReasonChange] = []

    def run(self) -> CycleResult:
        # 1. Let time pass: backoffs end, and running jobs grow old enough to evict.
        self._backlog.end_backoffs(self._now_ms)
        if self._pool.victims.any_queue_evicts:
            self._age_victims()
        # 2. Start the jobs whose victims have exited, before any other can take their room.
        if self._pool.earmarks:
            self._resolve_earmarks()
        # 3. Serve the queues, if any has a job whose wait may be over.
        self._serve()
        return self._finish()

    def follow(
        self, starts: Sequence[tuple[str, Allocation]], evictions: Sequence[tuple[str, str, str]]
    ) -> CycleResult:
        """Carries out the given decisions in place of its own, and finds the others' reasons."""
        pool, backlog, self._follows = self._pool, self._backlog, True
        backlog.end_backoffs(self._now_ms)
        for job_id, allocation in starts:
            job = backlog.jobs[job_id]
            group = backlog.group_of(job)
            if job_id in pool.earmarks:
                pool.drop_earmark(job_id)
            elif self._tracer:
                self._tracer.trying(group, job)
            backlog.delete(job)
            self._start(group, [job], allocation)
        for victim_id, job_id, action in evictions:
            run, job = pool.running[victim_id], backlog.jobs[job_id]
            pool.evict(run, job)
            self.evictions.append(Evict(run.job, job, action))
            if job_id not in backlog.alone:
                # Which room was kept for it is not recorded.
                pool.add_earmark(Earmark(job, pool.accounts.of(job.shape), Allocation(())))
                backlog.set_apart(job)
        for job_id in sorted(
            pool.earmarks.keys() - {run.evicted_for for run in pool.victims.exiting.values()}
        ):
            pool.drop_earmark(job_id)
            backlog.bring_back(backlog.jobs[job_id])
        self._serve()
        return self._finish()

    def _finish(self) -> CycleResult:
        # 4. Give their reasons to the jobs that wait alone.
        if self._backlog.newly_alone:
            for group in self._backlog.newly_alone:
                if group.size:
                    self._report(group, self._allocator.why_alone(group))
            self._backlog.newly_alone.clear()
        # 5. Hand back the decisions, with what must be stored beside them.
        more = self._pacer.finish() or self._starts_left <= 0
        traces = self._tracer.finish(cut_short=more) if self._tracer else []
        decisions = self.starts, self.evictions, self.reasons, self._budget.cuts
        memory = self._pool.memory.take_changes()
        return CycleResult(*decisions, memory, traces, more, self._allocator.errors)

    def _age_victims(self) -> None:
        pool = self._pool
        pool.changes.total += pool.victims.age(self._now_ms)
        for job_id, until_ms in pool.memory.under(CUT_PREFIX).items():
            if until_ms <= self._now_ms:
                pool.memory.forget(CUT_PREFIX + job_id)

    def _resolve_earmarks(self) -> None:
        for earmark, allocation in earmarks.resolve(self._allocator, self._backlog):
            if self._starts_left <= 0:
                break
            job, group = earmark.job, self._backlog.group_of(earmark.job)
            self._pool.drop_earmark(job.id)
            try:
                allocation = allocation and self._allocator.bind(group, allocation)
            except PluginError:
                allocation = None
            if allocation:
                self._backlog.delete(job)
                self._start(group, [job], allocation)
            else:
                self._backlog.bring_back(job)

    def _halted(self) -> set[ClusterQueue]:
        """The queues that may start no job. Their groups are told why."""
        backlog, halted = self._backlog, set()
        for queue in sorted(backlog.with_groups, key=lambda queue: queue.number):
            why = backlog.why_stopped(queue)
            if queue.config.strategy == "strict" and not why:
                why = behind(queue) if self._pool.earmarks.any_in(queue.name) else None
            if why:
                self._leave_untried(queue, why)
                halted.add(queue)
        return halted

    def _leave_untried(self, queue: ClusterQueue, why: Why) -> None:
        """Gives the queue's groups a reason to wait, without looking for room for them."""
        untold, queue.untold = queue.untold, {}
        for group in untold:
            given = self._allocator.why_untried(group, why) if self._pacer.affords(group) else why
            self._report(group, given)
            if given is not why:
                self._waiting.tell_again_with_new_hosts(group)

    def _serve(self) -> None:
        """Takes one decision at a time, each from the queue that is furthest below its share."""
        pool, backlog, bookings = self._pool, self._backlog, self._allocator.bookings
        self._waiting.wake_dormant()
        done = self._halted() if backlog.stopped or pool.earmarks else set()
        if not self._follows and backlog.any_may_evict():
            self._evictor = Evictor(self._allocator, backlog, self._budget)
        if not (self._evictor or self._waiting.any_awake()):
            return
        waker = Waker(pool, backlog, bookings, self._evictor, self._now_ms)
        cursors: dict[ClusterQueue, QueueCursor] = {}
        while self._starts_left > 0 and (going := backlog.with_groups - done):
            if (queue := waker.first_of(going)) is None:
                break
            if queue not in cursors:
                cursors[queue] = QueueCursor(queue, self._waiting, waker.rows, self._now_ms)
            if not self._advance(cursors[queue], alone=len(going) == 1):
                done.add(queue)
        for group, obstacle in self._failed:
            self._waiting.park(group, obstacle, few=len(backlog.groups) <= waiting.FEW_GROUPS)
        for cursor in cursors.values():
            for group in cursor.passed:
                self._waiting.activate(group)

    def _advance(self, cursor: QueueCursor, *, alone: bool) -> bool:
        """Tries one group after another until one gets room. False if none is left."""
        while group := cursor.next():
            if self._pacer.passes_over(group):
                cursor.pass_over(group)
                continue
            if self._tracer:
                self._tracer.trying(group, group.head())
            try:
                outcome = self._decide(group)
            except Exception as error:
                outcome = self._allocator.failure(group, error)
            if isinstance(outcome, Obstacle):
                self._fail(cursor, group, outcome)
                continue
            if self._follows:
                cursor.pass_over(group)
                continue
            if isinstance(outcome, EvictionPlan):
                self._evict(cursor, group, outcome)
            else:
                allocation, room = outcome
                jobs = self._take(cursor, group, allocation, room if alone else None)
                self._start(group, jobs, allocation)
            cursor.resume(group)
            return True
        return False

    def _decide(self, group: Group) -> tuple[Allocation, Room] | EvictionPlan | Obstacle:
        """Finds room, victims or an obstacle. It changes nothing, so it may safely raise."""
        outcome = self._allocator.attempt(group)
        if not isinstance(outcome, Obstacle):
            return self._allocator.bind(group, outcome[0]), outcome[1]
        evictor = self._evictor
        if evictor and _curable(outcome) and evictor.may_evict(group.queue, group.key.priority):
            plan = evictor.find(group)
            if self._tracer:
                victims = plan.victims if plan else None
                self._tracer.sought_victims(group, evictor, victims, self._budget.cuts)
            if plan:
                # If binding fails, it must do so before anyone is evicted.
                self._allocator.bind(group, plan.allocation)
                return plan
        if self._tracer or group.why is None or group.why.reason != outcome.reason:
            return outcome._replace(describe=outcome.describe().__str__)
        return outcome

    def _take(
        self, cursor: QueueCursor, group: Group, first: Allocation, room: Room | None
    ) -> list[Job]:
        """Removes the oldest job, and those after it that would each get the same allocation."""
        if group.size == 1 or room is None or not self._repeats(group, first, room):
            return self._backlog.take(group, 1)
        most = min(room.copies(first), self._starts_left)
        if group.key.throttle:
            most = min(most, group.key.throttle - self._pool.in_array[group.key.array])
        if most == 1:
            return self._backlog.take(group, 1)
        rival = cursor.runner_up(group)
        if rival is None or (group.queue.is_fifo and rival[0] > [(group.key.priority,)]):
            return self._backlog.take(group, most)
        return self._backlog.take(group, most if group.queue.is_fifo else 1, rival[1])

    def _repeats(self, group: Group, allocation: Allocation, room: Room) -> bool:
        """Whether the group's next jobs would get the same allocation, while it has room.

        With `pack`, the best host stays the best as it fills, unless the request reads load, or
        the host has GPUs that could be stranded.
        """
        part, *others = group.need.parts
        if others or len(part.sizes) > 1 or len(allocation.hosts) > 1 or part.member.order:
            return False
        (share,) = allocation.hosts
        _, rising, erratic = selection(part, room)
        return not (
            rising
            or erratic
            or group.account.exclusive
            or share.devices
            or (self._allocator.stranding and room.free(GPU)[room.table.column[share.host]] > 0)
            or self._tracer
            or group.queue in self._waiting.restless
            or self._allocator.plugins.places_its_own_way
            or self._pool.farm.scheduler.placement != "pack"
        )

    def _start(self, group: Group, jobs: list[Job], allocation: Allocation) -> None:
        self._pool.start(jobs, group.account, allocation, self._now_ms)
        self.starts += [Start(job, allocation) for job in jobs]
        self._starts_left -= len(jobs)
        if self._tracer:
            self._tracer.started(jobs[0], group, allocation)

    def _evict(self, cursor: QueueCursor, group: Group, plan: EvictionPlan) -> None:
        job = group.head()
        for run in plan.victims:
            self._allocator.bookings.keep_counting(run)
            self._pool.evict(run, job)
            action = "preempt" if run.account.queue == group.queue.name else "reclaim"
            self.evictions.append(Evict(run.job, job, action))
        self._pool.add_earmark(Earmark(job, group.account, plan.allocation))
        self._pool.earmarks.remember(job.id, plan.allocation)
        self._backlog.set_apart(job)
        self._starts_left -= 1
        if cursor.queue.config.strategy == "strict":
            self._block(cursor)

    def _fail(self, cursor: QueueCursor, group: Group, obstacle: Obstacle) -> None:
        """Sets a group aside until the cycle ends. The first to fail may book, or block."""
        queue, prospect = cursor.queue, obstacle.prospect
        if group.why is None or group.why.reason != obstacle.reason:
            self._report(group, obstacle.why())
        strict = queue.config.strategy == "strict"
        group.allowance = obstacle.allowance
        self._waiting.set_aside(group)
        self._failed.append((group, obstacle))
        books = cursor.seeking and not strict and prospect == Prospect.LACKS_ROOM
        if books:
            cursor.seeking = False
            self._allocator.bookings.book(group)
        elif strict and prospect > Prospect.SIDELINED:
            self._block(cursor)
        if self._tracer:
            self._tracer.failed(group, obstacle.why(), books=books)

    def _block(self, cursor: QueueCursor) -> None:
        cursor.stopped = True
        self._leave_untried(cursor.queue, behind(cursor.queue))

    def _report(self, group: Group, why: Why) -> None:
        if group.why is None or group.why.reason != why.reason:
            group.why = why
            self.reasons.append(ReasonChange(group.key, *why))


def _curable(obstacle: Obstacle) -> bool:
    """Whether an eviction might help. A job that only a booking stops needs none."""
    return obstacle.prospect >= Prospect.CAPPED and obstacle.reason != Reason.RESERVED
