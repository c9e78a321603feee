"""Builds decision traces by going over a search again, so the real one never pays for them."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.actions.eviction import Evictor
from slotwise.scheduler.events import Allocation, Job
from slotwise.scheduler.model.decisions import Cut, Reason, Why
from slotwise.scheduler.model.trace import JobTrace, MemberTrace, PlanTrace, VictimTrace
from slotwise.scheduler.placement import causes
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.pool.ledger import TentativeCharges
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.backlog import Backlog
from slotwise.scheduler.queues.queue import Group
from slotwise.scheduler.request.model import Part, PlacementOption

_MAX_PLANS = 20
_MAX_SPARED = 20
_NOT_SEARCHED = frozenset({
    Reason.BEHIND, Reason.BACKOFF, Reason.NAMESPACE, Reason.QUEUE_STOPPED, Reason.ARRAY_THROTTLE,
    Reason.AWAITING_EVICTION, Reason.BEGIN_TIME, Reason.LINED_UP,
})  # fmt: skip


class _NotingSearch(Search):
    plans: list[PlanTrace]

    def tried(self, part: Part, plan: Sequence[int], at: list[int] | None) -> Allocation | None:
        hosts = tuple(self.room.table.names[column] for column in at or ())
        self.plans[_MAX_PLANS - 1 :] = [PlanTrace(tuple(plan), hosts)]
        return super().tried(part, plan, at)


def trace_members(allocator: Allocator, group: Group) -> list[MemberTrace]:
    """How each member of the group's request fares on the pool as it is."""
    search = _NotingSearch(group.key.shape, allocator.pool.room(group.account), allocator.plugins)
    search.stranding = allocator.stranding
    traces: list[MemberTrace] = []
    placed = False
    for number, option in enumerate(group.need.options, 1):
        members = [
            MemberTrace(number, at, part.slots, part.member.text)
            for at, part in enumerate(option.parts, 1)
        ]
        traces += members
        with contextlib.suppress(Exception):  # The job's reason gives the error.
            placed = (
                placed
                or _trace_option(search, option, members)
                or _trace_second_choice(search, option, members)
            )
    return traces


def _trace_option(
    search: _NotingSearch, option: PlacementOption, members: list[MemberTrace]
) -> bool:
    room = search.room
    with TentativeCharges() as tentative:
        for part, trace in zip(option.parts, members, strict=True):
            trace.outcome, search.plans = "failed", trace.plans
            trace.ruled_out = causes.ruled_out(search, part)
            allocation = search.place_part(part)
            if allocation is None:
                for term in part.terms:
                    needs = term.total(part.slots, part.fewest_hosts(part.slots))
                    trace.checks += room.checks(term.resource, needs)
                return False
            trace.outcome, trace.checks = "placed", list(room.checks_on(allocation))
            tentative.charge(room.ledgers, room.account, allocation, as_task=False)
    return True


def _trace_second_choice(
    noting: Search, option: PlacementOption, members: list[MemberTrace]
) -> bool:
    """Traces a compound that fits only once its earlier members have chosen again."""
    room = noting.room
    search = Search(noting.shape, room, noting.plugins)
    search.stranding = noting.stranding
    allocations = search.place_members(option) if len(members) > 1 else None
    if allocations is None:
        return False
    with TentativeCharges() as tentative:
        for part, trace, allocation in zip(option.parts, members, allocations, strict=True):
            buckets, hosts = zip(*((s.slots, s.host) for s in allocation.hosts), strict=True)
            trace.plans.append(PlanTrace(buckets, hosts))
            trace.ruled_out = causes.ruled_out(search, part)
            trace.outcome, trace.checks = "placed", list(room.checks_on(allocation))
            tentative.charge(room.ledgers, room.account, allocation, as_task=False)
    return True


class Tracer:
    """Collects the traces of the wanted jobs, as one cycle tells it what it does."""

    def __init__(self, allocator: Allocator, backlog: Backlog, wanted: Collection[str]) -> None:
        self._allocator, self._backlog = allocator, backlog
        self._wanted = {job_id: backlog.jobs[job_id] for job_id in wanted if job_id in backlog.jobs}
        self._groups = {backlog.group_of(job).key[:-1] for job in self._wanted.values()}
        self._traces: dict[str, JobTrace] = {}
        self._failed: dict[Group, JobTrace] = {}
        self._current: JobTrace | None = None

    def trying(self, group: Group, job: Job) -> None:
        """Call before each try. What follows is noted on the trace of that job."""
        self._current = None
        if group.key[:-1] in self._groups:
            self._current = self._traces[job.id] = self._blank(job, group)
            self._current.members = trace_members(self._allocator, group)

    def _blank(self, job: Job, group: Group) -> JobTrace:
        return JobTrace(job, self._allocator.now_ms, group.queue.name)

    def started(self, job: Job, group: Group, allocation: Allocation) -> None:
        if job.id in self._wanted and job.id not in self._traces:
            self._traces[job.id] = self._blank(job, group)
            self._traces[job.id].notes.append("its victims have made room")
        if trace := self._traces.get(job.id):
            trace.allocation = allocation

    def failed(self, group: Group, why: Why, *, books: bool) -> None:
        if trace := self._current:
            trace.why = why
            self._failed[group] = trace
            if why.reason in _NOT_SEARCHED:
                trace.source, trace.members = "queue", []
            for made in self._allocator.bookings.settle() if books else ():
                if made.group is group:
                    trace.notes.append(f"has a reservation {self._allocator.describe(made)}")

    def sought_victims(
        self, group: Group, evictor: Evictor, victims: Sequence[Run] | None, cuts: Sequence[Cut]
    ) -> None:
        if not (trace := self._current):
            return
        for run in victims or ():
            action = "preempt" if run.account.queue == group.queue.name else "reclaim"
            trace.victims.append(VictimTrace(run.job, action, "evicted"))
        spared = (each for each in evictor.considered(group) if each[0] not in (victims or ()))
        for run, action in itertools.islice(spared, _MAX_SPARED):
            outcome = "would not make room" if victims is None else "not needed"
            if run.safe_until_ms > self._allocator.now_ms:
                outcome = "younger than min_runtime"
            trace.victims.append(VictimTrace(run.job, action, outcome))
        trace.notes += [
            f"the budget of {cut.generator} ended its {cut.action} search at step {cut.step}"
            for cut in cuts
            if cut.job_id == trace.job.id
        ]

    def finish(self, *, cut_short: bool) -> list[JobTrace]:
        """Returns the traces. The jobs that were tried come first, in that order."""
        traces = [trace for job_id, trace in self._traces.items() if job_id in self._wanted]
        for trace in traces:
            if not (trace.allocation or trace.why):
                trace.why = self._backlog.group_of(trace.job).why
        for job in self._wanted.values():
            if job.id not in self._traces:
                traces.append(self._untried(job, cut_short))
        return traces

    def _untried(self, job: Job, cut_short: bool) -> JobTrace:
        group = self._backlog.group_of(job)
        if group not in self._failed:
            like = self._failed[group] = self._blank(job, group)
            like.why = group.why
            if cut_short:
                like.notes.append("the session ended before its turn")
            elif group.why and group.why.reason not in _NOT_SEARCHED:
                like.members = trace_members(self._allocator, group)
                like.why = self._allocator.current_why(group) or group.why
        like = self._failed[group]
        notes = like.notes if like.job.id not in self._traces else []
        source = "cache" if like.members else "queue"
        return replace(like, job=job, source=source, victims=[], notes=notes)
