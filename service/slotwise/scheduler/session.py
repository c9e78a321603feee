"""One pass over pending work."""

import functools
import heapq
from collections.abc import Collection

from slotwise.scheduler.events import (
    Allocation,
    Evict,
    Job,
    Reason,
    ReasonChange,
    Start,
    Why,
)
from slotwise.scheduler.placement.conditions import Always
from slotwise.scheduler.placement.diagnosis import Standing, Verdict
from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.plugins.session import PluginError
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.pool.state import Hold
from slotwise.scheduler.queues import holds
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.budget import Budget
from slotwise.scheduler.queues.eviction import CUT_PREFIX, Evictor, Plan
from slotwise.scheduler.queues.group import Group
from slotwise.scheduler.queues.judge import Judge, behind, stopped_at
from slotwise.scheduler.queues.queue import ACTIVE, ClusterQueue, Gate, GateKey
from slotwise.scheduler.queues.shares import Shares
from slotwise.scheduler.queues.turns import Turns
from slotwise.scheduler.queues.walk import Walk
from slotwise.scheduler.tracer import Tracer


class Session:
    def __init__(
        self,
        judge: Judge,
        backlog: Backlog,
        stopped: set[str],
        budget: Budget,
        max_starts: int,
        traced: Collection[str],
    ) -> None:
        self._judge, self._pool, self._now_ms = judge, judge.pool, judge.now_ms
        self._backlog, self._stopped, self._budget = backlog, stopped, budget
        self.starts_left = max_starts
        """A job that evicts uses one up too."""
        self.tracer = Tracer(judge, backlog, traced) if traced else None
        self.turns = Turns(judge.pool, budget, backlog.round, judge.now_ms)
        self._evictor: Evictor | None = None
        self.starts: list[Start] = []
        self.evictions: list[Evict] = []
        self.reasons: list[ReasonChange] = []

    def run(self) -> None:
        # 1. Let time pass.
        self._backlog.end_backoffs(self._now_ms)
        if self._pool.evicts:
            self._age_victims()
        # 2. Jobs whose victims have gone come before all others.
        if self._pool.holds:
            self._resolve_holds()
        # 3. Serve the queues, if any has a job whose wait may be over.
        queues = [queue for queue in self._backlog.queues.values() if queue.gates]
        queues = [queue for queue in queues if self._is_moving(queue)]
        if self._pool.evicts and any(queue.evicts for queue in queues):
            self._evictor = Evictor(self._judge, self._backlog.queues, self._budget)
        if any(self._is_open(queue, gate) for queue in queues for gate in queue.gates.values()):
            self._serve(queues)
        # 4. Give their reasons to the jobs that wait alone.
        if self._backlog.newly_alone:
            for group in self._backlog.newly_alone:
                if group.size:
                    self._report(group, self._judge.why_alone(group))
            self._backlog.newly_alone.clear()

    def _age_victims(self) -> None:
        pool = self._pool
        while pool.comes_of_age_ms and pool.comes_of_age_ms[0] <= self._now_ms:
            heapq.heappop(pool.comes_of_age_ms)
            pool.changes += 1
        for job_id, until_ms in pool.memory.under(CUT_PREFIX).items():
            if until_ms <= self._now_ms:
                pool.memory.forget(CUT_PREFIX + job_id)

    def _resolve_holds(self) -> None:
        def is_stopped(hold: Hold) -> bool:
            queue = self._backlog.queues[hold.account.queue]
            return bool(hold.account.refusal or stopped_at(queue, self._stopped))

        for hold, allocation in holds.resolve(self._judge, self._backlog, is_stopped):
            if self.starts_left <= 0:
                break
            job, group = hold.job, self._backlog.group_of(hold.job)
            self._pool.drop_hold(job.id)
            try:
                allocation = allocation and self._judge.bound(group, allocation)
            except PluginError:
                allocation = None
            if allocation:
                self._backlog.delete(job)
                self._start(group, [job], allocation)
            else:
                self._backlog.bring_back(job)

    def _is_moving(self, queue: ClusterQueue) -> bool:
        why = stopped_at(queue, self._stopped)
        if queue.config.strategy == "strict" and not why:
            waits = any(hold.account.queue == queue.name for hold in self._pool.holds.values())
            why = behind(queue) if waits else None
        if why:
            self._hold_back(queue, why)
        return why is None

    def _hold_back(self, queue: ClusterQueue, why: Why) -> None:
        layout = self._pool.table.layout
        for key, gate in list(queue.gates.items()):
            if key == ACTIVE or key.hopeless_at not in (None, layout):
                for group in list(gate.groups):
                    given = self._judge.held_back(group, why) if self.turns.affords(group) else why
                    self._report(group, given)
                    untried = GateKey((Always(),), hopeless_at=None if given is why else layout)
                    queue.park(group, untried)

    def _is_open(self, queue: ClusterQueue, gate: Gate) -> bool:
        if gate.is_open(self._pool):
            return True
        priority = gate.key.evicts_at
        return bool(
            priority is not None and self._evictor and self._evictor.may_evict(queue, priority)
        )

    def _serve(self, queues: list[ClusterQueue]) -> None:
        walks = [Walk(q, functools.partial(self._is_open, q), self._now_ms) for q in queues]
        going = walks.copy()
        shares = Shares(self._pool) if len(walks) > 1 else None
        while going and self.starts_left > 0:
            walk = going[0]
            if shares and len(going) > 1:
                walk = min(going, key=lambda each: shares.turn(each.queue.node))
                shares.forget(walk.queue.node)
            if not self._advance(walk, alone=len(going) == 1):
                going.remove(walk)
        for walk in walks:
            walk.finish()

    def _advance(self, walk: Walk, *, alone: bool) -> bool:
        """Tries one group after another until one gets room. False if none is left."""
        while group := walk.next():
            if self.turns.passes_over(group):
                walk.pass_over(group)
                continue
            if self.tracer:
                self.tracer.trying(group)
            try:
                outcome = self._decide(group)
            except Exception as error:
                outcome = self._judge.failure(group, error)
            if isinstance(outcome, Verdict):
                self._fail(walk, group, outcome)
                continue
            if isinstance(outcome, Plan):
                self._evict(walk, group, outcome)
            else:
                allocation, room = outcome
                jobs = self._take(walk, group, allocation, room if alone else None)
                self._start(group, jobs, allocation)
            walk.resume(group)
            return True
        return False

    def _decide(self, group: Group) -> tuple[Allocation, Room] | Plan | Verdict:
        """All that can raise happens here, before anything is changed."""
        outcome = self._judge.attempt(group)
        if not isinstance(outcome, Verdict):
            return self._judge.bound(group, outcome[0]), outcome[1]
        evictor = self._evictor
        if evictor and _curable(outcome) and evictor.may_evict(group.queue, group.key.priority):
            plan = evictor.find(group)
            if self.tracer:
                victims = plan.victims if plan else None
                self.tracer.sought_victims(group, evictor, victims, self._budget.cuts)
            if plan:
                # Nobody goes for a job that can't be bound.
                self._judge.bound(group, plan.allocation)
                return plan
        if self.tracer or group.why is None or group.why.reason != outcome.reason:
            return outcome._replace(describe=outcome.describe().__str__)
        return outcome

    def _take(self, walk: Walk, group: Group, first: Allocation, room: Room | None) -> list[Job]:
        """The oldest job, and those after it that one by one would get the very same allocation."""
        if group.size == 1 or room is None or not self._repeats(group, first, room):
            return self._backlog.take(group, 1)
        most = min(room.copies(first), self.starts_left)
        if group.key.throttle:
            most = min(most, group.key.throttle - self._pool.in_array[group.key.array])
        rival = walk.runner_up(group)
        if rival is None or (group.queue.is_fifo and rival[0] > [(group.key.priority,)]):
            return self._backlog.take(group, most)
        return self._backlog.take(group, most if group.queue.is_fifo else 1, rival[1])

    def _repeats(self, group: Group, allocation: Allocation, room: Room) -> bool:
        """With `pack`, the best host stays the best as it fills, unless the request reads load."""
        part, *others = group.need.parts
        if others or len(part.sizes) > 1 or len(allocation.hosts) > 1 or part.member.order:
            return False
        _, rising, erratic = selection(part, room)
        return not (
            rising
            or erratic
            or group.account.exclusive
            or allocation.hosts[0].devices
            or self.tracer
            or self._judge.plugins.places_its_own_way
            or self._pool.farm.scheduler.placement != "pack"
        )

    def _start(self, group: Group, jobs: list[Job], allocation: Allocation) -> None:
        self._pool.start(jobs, group.account, allocation, self._now_ms)
        self.starts += [Start(job, allocation) for job in jobs]
        self.starts_left -= len(jobs)
        if self.tracer:
            self.tracer.started(jobs[0], group, allocation)

    def _evict(self, walk: Walk, group: Group, plan: Plan) -> None:
        job = group.head()
        for run in plan.victims:
            self._pool.evict(run, job)
            action = "preempt" if run.account.queue == group.queue.name else "reclaim"
            self.evictions.append(Evict(run.job, job, action))
        hold = Hold(job, group.account, plan.allocation)
        self._pool.hold(hold)
        holds.remember(self._pool, hold)
        self._backlog.set_apart(job)
        self.starts_left -= 1
        if walk.queue.config.strategy == "strict":
            self._block(walk)

    def _fail(self, walk: Walk, group: Group, verdict: Verdict) -> None:
        queue, standing = walk.queue, verdict.standing
        if group.why is None or group.why.reason != verdict.reason:
            self._report(group, verdict.why())
        strict = queue.config.strategy == "strict"
        key = GateKey(
            verdict.conditions,
            may_lead=standing >= (Standing.HOPELESS if strict else Standing.UNSURE),
            evicts_at=group.key.priority if queue.evicts and _curable(verdict) else None,
        )
        shares_fate = any(isinstance(each, Always) and each.fate for each in verdict.conditions)
        walk.fail(group, key, with_its_gate=shares_fate)
        reserves = walk.seeking and not strict and standing == Standing.SHORT
        if reserves:
            walk.stop_seeking()
            self._judge.reservations.claim(group)
        elif strict and key.may_lead:
            self._block(walk)
        if self.tracer:
            self.tracer.failed(group, verdict.why(), reserves=reserves)

    def _block(self, walk: Walk) -> None:
        walk.stop()
        self._hold_back(walk.queue, behind(walk.queue))

    def _report(self, group: Group, why: Why) -> None:
        if group.why is None or group.why.reason != why.reason:
            group.why = why
            self.reasons.append(ReasonChange(group.key, *why))


def _curable(verdict: Verdict) -> bool:
    """Whether an eviction might help. One that fits but for a reservation needs none."""
    return verdict.standing >= Standing.CAPPED and verdict.reason != Reason.RESERVED
