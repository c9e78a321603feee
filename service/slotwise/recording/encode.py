"""Turns what the core sees and decides into the messages of one segment."""

import json
import operator
from collections.abc import Iterable, Sequence
from typing import assert_never

from slotwise.common.amounts import store_amount
from slotwise.scheduler import events
from slotwise.scheduler.core import SCHEDULER_VERSION
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Allocation, Event, Host, Job, JobAdded, JobEnded, Shape
from slotwise.v1.recording_pb2 import Recording

_Batch = Recording.Batch
_KINDS = _Batch.Kind.values()
_Tables = Recording.Snapshot | Recording.Batch
_JOB_COLUMNS = {
    "id": "ids",
    "task": "tasks",
    "priority": "priorities",
    "queued_at_ms": "queued_at_ms",
    "sequence": "sequences",
    "array": "arrays",
    "throttle": "throttles",
    "backoffs": "backoffs",
    "not_before_ms": "not_before_ms",
}
"""Each field of a `Job` but its shape, and the column of `Recording.Jobs` that stores it."""
_fields_of = operator.attrgetter(*_JOB_COLUMNS)
_columns_of = operator.attrgetter(*_JOB_COLUMNS.values())


class SegmentEncoder:
    """Encodes one segment, a column at a time, since protobuf's cost is mostly per call."""

    def __init__(self) -> None:
        self._shapes: dict[Shape, int] = {}
        self._first_with: dict[object, int] = {}
        """By request and constraints, the position of the first shape that has them."""
        self._allocations: dict[Allocation, int] = {}
        # Like jobs share one instance, and its id is far cheaper to hash. The tables above keep
        # each instance that is named here alive, so no id is ever reused.
        self._by_identity: dict[int, int] = {}

    def snapshot(self, number: int, state: events.Snapshot) -> Recording.Snapshot:
        message = Recording.Snapshot(
            number=number,
            scheduler_version=SCHEDULER_VERSION,
            farm_json=state.farm.model_dump_json(),
            hosts=map(_host, state.hosts),
            stopped_queues=state.stopped_queues,
            shared_counts=state.shared_counts,
            memory_json=json.dumps(dict(state.memory)),
            lined_up=state.lined_up,
        )
        self._add_jobs(message, message.pending, state.pending)
        self._add_jobs(message, message.running, [run.job for run in state.running])
        for run in state.running:
            message.runs.add(
                allocation=self._allocation(message, run.allocation),
                started_at_ms=run.started_at_ms,
                evicted_for=run.evicted_for,
                ended_hosts=run.ended_hosts,
            )
        return message

    def batch(self, number: int, seen: list[Event], ages_ms: list[int]) -> Recording.Batch:
        message = _Batch(number=number, ages_ms=ages_ms)
        kinds, added, ended_ids, heir_ids = [], [], [], []
        other, add, finish, stop = _KINDS
        for event in seen:
            if isinstance(event, JobAdded):
                kinds.append(add)
                added.append(event.job)
            elif isinstance(event, JobEnded):
                kinds.append(finish if event.finished else stop)
                ended_ids.append(event.job_id)
                heir_ids.append(event.heir)
            else:
                kinds.append(other)
                message.others.append(_other_event(event))
        message.kinds.extend(kinds)
        message.ended_ids.extend(ended_ids)
        if any(heir_ids):
            message.heir_ids.extend(heir_ids)
        self._add_jobs(message, message.added, added)
        return message

    def add_cycle(self, message: _Batch, max_starts: int | None, result: CycleResult) -> None:
        if max_starts is not None:
            message.max_starts = max_starts
        if starts := result.starts:
            message.started_ids.extend([start.job.id for start in starts])
            message.started_allocations.extend(
                [self._allocation(message, start.allocation) for start in starts]
            )
        for evict in result.evictions:
            message.evictions.add(
                victim_id=evict.victim.id, for_id=evict.for_job.id, action=evict.action
            )
        for cut in result.cuts:
            message.cuts.add(
                job_id=cut.job_id, action=cut.action, generator=cut.generator, step=cut.step
            )

    def _add_jobs(self, tables: _Tables, message: Recording.Jobs, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        message.shapes.extend([self._shape(tables, job.shape) for job in jobs])
        by_field = zip(*map(_fields_of, jobs), strict=True)
        for column, values in zip(_columns_of(message), by_field, strict=True):
            column.extend(values)

    def _shape(self, tables: _Tables, shape: Shape) -> int:
        position = self._by_identity.get(id(shape))
        if position is None and (position := self._shapes.get(shape)) is None:
            position = self._shapes[shape] = self._by_identity[id(shape)] = len(self._shapes)
            message = _shape(shape)
            like = self._first_with.setdefault((shape.request, shape.constraints), position)
            if like == position:
                message.request = shape.request
                message.constraints.extend(_labels(shape.constraints))
            else:
                message.like = like
            tables.shapes.append(message)
        return position

    def _allocation(self, tables: _Tables, allocation: Allocation) -> int:
        position = self._by_identity.get(id(allocation))
        if position is None:
            count = len(self._allocations)
            position = self._allocations.setdefault(allocation, count)
            if position == count:
                self._by_identity[id(allocation)] = position
                _fill_allocation(tables.allocations.add(), allocation)
        return position


def _shape(shape: Shape) -> Recording.Shape:
    """A shape's message, without its request and constraints."""
    return Recording.Shape(
        min_slots=shape.min_slots,
        max_slots=shape.max_slots,
        host=shape.host,
        avoid=shape.avoid,
        queue=shape.queue,
        namespace=shape.namespace,
        user=shape.user,
        time_limit_ms=shape.time_limit_ms,
        exclusive=shape.exclusive,
        preferences=_labels(shape.preferences),
    )


def _fill_allocation(message: Recording.Allocation, allocation: Allocation) -> None:
    for share in allocation.hosts:
        entry = message.hosts.add(host=share.host)
        for resource, amount in share.records:
            store_amount(entry.records.add(resource=resource), "amount", amount)
        for resource, numbers in share.devices:
            entry.devices.add(resource=resource, numbers=numbers)
    for resource, amount in allocation.shared:
        message.shared.add(resource=resource, amount=int(amount))


def _labels(labels: Iterable[tuple[str, tuple[str, ...]]]) -> list[Recording.Label]:
    return [Recording.Label(name=name, values=values) for name, values in labels]


def _host(host: Host) -> Recording.Host:
    return Recording.Host(
        name=host.name,
        resources=[Recording.Amount(resource=name, amount=n) for name, n in host.resources.items()],
        labels=_labels(host.labels.items()),
        accepting=host.accepting,
        windows=[Recording.Window(**window._asdict()) for window in host.windows],
        set_aside=host.set_aside,
        set_aside_for=host.set_aside_for,
    )


def _other_event(event: Event) -> Recording.Event:
    assert not isinstance(event, JobAdded | JobEnded)
    match event:
        case events.HostSet(host):
            return Recording.Event(host_set=_host(host))
        case events.HostRemoved(name):
            return Recording.Event(host_removed=name)
        case events.JobsLinedUp(job_ids):
            return Recording.Event(lined_up=Recording.Event.Ids(ids=job_ids))
        case events.JobReturned(job_id):
            return Recording.Event(job_returned=job_id)
        case events.MemberEnded(job_id, name):
            member = Recording.Event.MemberEnded(job_id=job_id, host=name)
            return Recording.Event(member_ended=member)
        case events.JobRetimed(job_id, time_limit_ms):
            retimed = Recording.Event.JobRetimed(job_id=job_id, time_limit_ms=time_limit_ms)
            return Recording.Event(job_retimed=retimed)
        case events.FarmApplied(farm):
            return Recording.Event(farm_json=farm.model_dump_json())
        case events.SharedCountSet(resource, count):
            return Recording.Event(shared_count=Recording.Amount(resource=resource, amount=count))
        case events.QueueStopped(queue):
            return Recording.Event(queue_stopped=queue)
        case events.QueueResumed(queue):
            return Recording.Event(queue_resumed=queue)
    assert_never(event)
