"""Finding victims: by reclaim from other queues, and by preemption within one."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.actions.budget import Budget
from slotwise.scheduler.actions.victims import VictimTrial, within_quota
from slotwise.scheduler.events import Allocation
from slotwise.scheduler.model.decisions import Cut
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.api import Action, Ask, Hosts, Plugin, Shortage, read_only
from slotwise.scheduler.plugins.plugin_set import Blame, close
from slotwise.scheduler.pool.ledger import Ledger, TentativeCharges, totals
from slotwise.scheduler.pool.quota import QueueNode
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.index import NO_ROWS, Rows
from slotwise.scheduler.queues.queue import ClusterQueue, Group

CUT_PREFIX = "cut/"
_PAUSE_AFTER_CUT_MS = 1000


class EvictionPlan(NamedTuple):
    victims: list[Run]
    """The jobs to evict. It is empty if jobs that are already exiting leave enough room."""
    allocation: Allocation


class Evictor:
    """One cycle's searches for victims.

    It reads who borrows, who is less urgent and who is exiting once, as the cycle begins. A job
    that may not evict thus stays so until the next cycle.
    """

    def __init__(self, allocator: Allocator, backlog: Backlog, budget: Budget) -> None:
        self._allocator, self._queues, self._budget = allocator, backlog.queues, budget
        self._backlog = backlog
        pool = self._pool = allocator.pool
        self._changes_at_start = pool.changes.total
        self._least_urgent = {
            name: max(runs) for name, runs in pool.victims.evictable.items() if runs
        }
        self._borrowers: dict[QueueNode, list[str]] = {}
        """The queues that are over their quota, by the root of their tree."""
        for name, node in pool.accounts.tree.items():
            if name in self._least_urgent and node.is_borrowing(pool.ledger.counts):
                self._borrowers.setdefault(node.path[0], []).append(name)
        self._exiting = list(pool.victims.exiting.values())
        self._sorted: dict[tuple[str, int | None], list[Run]] = {}

    def hopeful_rows(self) -> Rows:
        """The rows of the index that may evict, and whose demand is met with every victim gone."""
        backlog, ledger = self._backlog, self._pool.ledger
        preempts_below = np.full(len(backlog.numbered), -math.inf)
        reclaims = np.zeros(len(backlog.numbered), bool)
        for queue in backlog.with_groups:
            if queue.config.preempt:
                preempts_below[queue.number] = self._least_urgent.get(queue.name, -math.inf)
            if self._may_reclaim(queue):
                reclaims[queue.number] = True
        if not reclaims.any() and preempts_below.max() == -math.inf:
            return NO_ROWS
        with TentativeCharges() as tentative:
            tentative.release(ledger, self._exiting)
            rows = backlog.waiting.index.entitled(preempts_below, reclaims, ledger)
        return backlog.waiting.index.fitting_in(rows, self._without_victims) if rows.size else rows

    @functools.cached_property
    def _without_victims(self) -> Ledger:
        """The pool's ledger without any job that is exiting, or that this cycle could evict."""
        victims, ledger = self._pool.victims, self._pool.ledger.copy()
        borrowers = {name for names in self._borrowers.values() for name in names}
        runs = list(victims.exiting.values())
        for name, by_priority in victims.evictable.items():
            if name in borrowers or self._queues[name].config.preempt:
                runs += (run for of_level in by_priority.values() for run in of_level.values())
        for run in runs:
            if run.evicted_for or run.safe_until_ms <= self._allocator.now_ms:
                ledger.charge(run.account, run.held, -1)
        return ledger

    def may_evict(self, queue: ClusterQueue, priority: int) -> bool:
        return self._may_preempt(queue, priority) or self._may_reclaim(queue)

    def _may_preempt(self, queue: ClusterQueue, priority: int) -> bool:
        return queue.config.preempt and self._least_urgent.get(queue.name, priority) > priority

    def _may_reclaim(self, queue: ClusterQueue) -> bool:
        borrowers = self._borrowers.get(queue.node.path[0]) if queue.node else None
        return queue.config.reclaim and borrowers not in (None, [queue.name])

    def _lent_to(self, queue: ClusterQueue) -> list[str]:
        if not (queue.node and self._may_reclaim(queue)):
            return []
        return [name for name in self._borrowers[queue.node.path[0]] if name != queue.name]

    def find(self, group: Group) -> EvictionPlan | None:
        pool, job = self._pool, group.head()
        repeatable = (
            pool.changes.total == self._changes_at_start
            and not self._allocator.bookings.in_force
            and not self._backlog.any_order_varies
            and not pool.table.with_windows
        )
        if CUT_PREFIX + job.id in pool.memory.values:
            return None
        if repeatable and group.no_victims_at == pool.changes.total:
            return None
        cuts = len(self._budget.cuts)
        plan = self._search(group)
        if plan and self._allocator.bookings.enforce(group.queue):
            plan = self._search(group)
        if plan is None and len(self._budget.cuts) > cuts:
            pool.memory.put(CUT_PREFIX + job.id, self._allocator.now_ms + _PAUSE_AFTER_CUT_MS)
        elif plan is None and repeatable:
            group.no_victims_at = pool.changes.total
        return plan

    def considered(self, group: Group) -> Iterator[tuple[Run, Action]]:
        """Every job that the group's queue could take, if it is old enough."""
        for action in ("reclaim", "preempt"):
            yield from ((run, action) for run in self._running(group, action))

    def _search(self, group: Group) -> EvictionPlan | None:
        now_ms, ledger = self._allocator.now_ms, self._pool.ledger
        borrowed, own = (
            [r for r in self._running(group, action) if r.safe_until_ms <= now_ms]
            for action in ("reclaim", "preempt")
        )
        self._allocator.bookings.settle()
        rounds: list[tuple[Action, list[Run], bool]] = []
        with TentativeCharges() as tentative:
            tentative.release(ledger, self._exiting)
            if self._may_reclaim(group.queue) and self._asks_within_quota(group):
                rounds.append(("reclaim", borrowed, True))
        if not (rounds or self._may_preempt(group.queue, group.key.priority)):
            return None
        with TentativeCharges() as tentative:
            tentative.release(ledger, self._pool.victims.exiting.values())
            if self._may_preempt(group.queue, group.key.priority):
                rounds.append(("preempt", own, False))
            if borrowed and own:
                rounds.append(("preempt", borrowed + own, True))
            for action, candidates, reclaims in rounds:
                trial = VictimTrial(self._allocator, group, reclaims=reclaims)
                if plan := self._round(group, trial, action, candidates):
                    return plan
        return None

    def _asks_within_quota(self, group: Group) -> bool:
        node = group.account.node
        return node is not None and any(
            within_quota(node, self._pool.ledger.counts, option.least(any_split=True))
            for option in group.need.options
        )

    def _running(self, group: Group, action: Action) -> list[Run]:
        """The jobs that the action may evict for the group, in the order in which they go."""
        queue, priority = group.queue, group.key.priority
        if action == "preempt" and not self._may_preempt(queue, priority):
            return []
        key = queue.name, priority if action == "preempt" else None
        if key not in self._sorted:
            runs = [
                run
                for name in ([queue.name] if action == "preempt" else self._lent_to(queue))
                for level, of_level in self._pool.victims.evictable[name].items()
                if action == "reclaim" or level > priority
                for run in of_level.values()
            ]
            now_ms = self._allocator.now_ms
            runs.sort(
                key=lambda run: self._queues[run.account.queue].place_of(run.job, now_ms),
                reverse=True,
            )
            runs.sort(key=self._allocator.plugins.victim_rank)
            if self._backlog.any_order_varies:
                return runs
            self._sorted[key] = runs
        return [run for run in self._sorted[key] if not run.evicted_for]

    def _round(
        self, group: Group, trial: VictimTrial, action: Action, runs: list[Run]
    ) -> EvictionPlan | None:
        if self._pool.victims.exiting and (allocation := trial.fit()):
            return self._unless_it_delays(group, trial, EvictionPlan([], allocation))
        # Victims that are exiting may have brought a borrower back within its quota.
        counts, nodes = self._pool.ledger.counts, {run.account.node for run in runs}
        if not any(
            node and (node is group.queue.node or node.is_borrowing(counts)) for node in nodes
        ):
            return None
        shortage, known, hopeful = self._shortage(group, runs), set(runs), False
        for name, generator in self._allocator.plugins.victim_generators:
            self._budget.start(self._pool.farm.scheduler.budget(name))
            with contextlib.closing(_scenarios(name, generator, action, shortage)) as scenarios:
                for step, scenario in enumerate(scenarios, 1):
                    found = trial.fewest(run for run in scenario if run in known)
                    if plan := found and self._unless_it_delays(group, trial, EvictionPlan(*found)):
                        return plan
                    if self._budget.ends_at(Cut(group.head().id, action, name, step)):
                        break
                    if not (hopeful := hopeful or bool(trial.fit_beside(runs, ()))):
                        return None
        return None

    def _unless_it_delays(
        self, group: Group, trial: VictimTrial, plan: EvictionPlan
    ) -> EvictionPlan | None:
        """The plan, moved if need be so that it delays no booking of its own queue, or None."""
        outlasted = self._allocator.bookings.outlasted_by(group.key.shape.time_limit_ms)
        own = [due for due in outlasted if due.group.queue is group.queue]
        with TentativeCharges() as tentative:
            for due in own:
                tentative.release(due.ledger, (r for r in plan.victims if r.end_ms > due.at_ms))
            ledgers = [due.ledger for due in own]
            if all(self._pool.room(group.account, one).admits(plan.allocation) for one in ledgers):
                return plan
            elsewhere = trial.fit_beside(plan.victims, ledgers)
            return EvictionPlan(plan.victims, elsewhere) if elsewhere else None

    def _shortage(self, group: Group, runs: list[Run]) -> Shortage:
        pool, shape, plugins = self._pool, group.key.shape, self._allocator.plugins
        now = Search(shape, pool.room(group.account), plugins)
        idle = Search(shape, pool.room(group.account, pool.idle), plugins)
        idle.idle = True
        options = group.need.options
        part = next(filter(idle.place_option, options), options[0]).parts[0]
        eligible = idle.eligible(part)
        capacity = idle.capacity(part, eligible)
        bucket = np.minimum(capacity, part.ptile or part.slots)
        missing = (bucket - now.capacity(part, eligible)).tolist()
        if shape.exclusive:
            missing = (pool.table.total(SLOTS) - now.room.free(SLOTS)).tolist()
        names = pool.table.names
        usable = (capacity >= part.largest_bucket).nonzero()[0].tolist()
        # A queue may be over its quota by only a little, so ask first for what is really lacking.
        if lacking := {
            term.resource
            for each in group.need.parts
            for term in each.terms
            if now.room.headroom(term.resource) < term.total(each.slots)
        }:
            runs = sorted(runs, key=lambda run: len(lacking - totals(run.held).keys()))
        ask = Ask(shape, part.member, part.slots, Hosts(now.room), read_only(capacity))
        return Shortage(ask, {names[at]: missing[at] for at in usable}, tuple(runs))


def _scenarios(
    name: str, generator: Plugin, action: Action, shortage: Shortage
) -> Generator[list[Run], None, None]:
    with Blame(name):
        scenarios = generator.victim_scenarios(action, shortage)
        try:
            for scenario in scenarios:
                yield list(dict.fromkeys(scenario))
        finally:
            close(name, scenarios)
