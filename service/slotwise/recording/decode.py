"""Turns the messages of one segment back into the core's types.

A message that makes no sense raises `ValueError` or `IndexError`; the reader says where it is.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.common.amounts import amount_of
from slotwise.farmfile.model import Farm
from slotwise.scheduler import events
from slotwise.scheduler.events import Allocation, Event, Host, HostShare, Job, Record, Shape
from slotwise.scheduler.model.decisions import Cut
from slotwise.v1.recording_pb2 import Recording

_Batch = Recording.Batch


class Started(NamedTuple):
    job_id: str
    allocation: Allocation


class Evicted(NamedTuple):
    victim_id: str
    for_id: str
    action: str


@dataclass(frozen=True, slots=True)
class RecordedCycle:
    """What a cycle was given, and what it decided."""

    max_starts: int | None
    cuts: list[Cut]
    starts: list[Started]
    evictions: list[Evicted]


@dataclass(frozen=True, slots=True)
class Batch:
    time_ms: int
    events: list[tuple[int, Event]]
    cycle: RecordedCycle | None


@dataclass(frozen=True, slots=True)
class Checkpoint:
    time_ms: int
    snapshot: events.Snapshot
    restart: bool
    """Whether the core was built from this snapshot, rather than carrying on through it."""
    scheduler_version: int


class SegmentDecoder:
    def __init__(self) -> None:
        self._shapes: list[Shape] = []
        self._allocations: list[Allocation] = []

    def checkpoint(self, time_ms: int, message: Recording.Snapshot) -> Checkpoint:
        self._extend_tables(message)
        running = tuple(
            events.RunningJob(
                job,
                self._allocations[run.allocation],
                run.started_at_ms,
                run.evicted_for,
                tuple(run.ended_hosts),
            )
            for job, run in zip(self._jobs(message.running), message.runs, strict=True)
        )
        memory = json.loads(message.memory_json)
        if not isinstance(memory, dict):
            raise ValueError("memory is not a mapping")
        snapshot = events.Snapshot(
            farm=Farm.model_validate_json(message.farm_json),
            hosts=tuple(map(_host, message.hosts)),
            pending=tuple(self._jobs(message.pending)),
            running=running,
            stopped_queues=tuple(message.stopped_queues),
            shared_counts=dict(message.shared_counts),
            memory=memory,
            lined_up=tuple(message.lined_up),
        )
        return Checkpoint(time_ms, snapshot, message.number == 0, message.scheduler_version)

    def batch(self, time_ms: int, message: _Batch, *, has_cycle: bool) -> Batch:
        self._extend_tables(message)
        # Reversed, so that `pop` gives the next and fails when there are too few.
        added = self._jobs(message.added)[::-1]
        ended_ids, others = message.ended_ids[::-1], message.others[::-1]
        heir_ids = message.heir_ids[::-1] or [""] * len(ended_ids)
        seen: list[tuple[int, Event]] = []
        for kind, age_ms in zip(message.kinds, message.ages_ms, strict=True):
            event: Event
            if kind == _Batch.KIND_ADDED:
                event = events.JobAdded(added.pop())
            elif kind in (_Batch.KIND_FINISHED, _Batch.KIND_STOPPED):
                event = events.JobEnded(
                    ended_ids.pop(), kind == _Batch.KIND_FINISHED, heir_ids.pop()
                )
            else:
                event = _other_event(others.pop())
            seen.append((time_ms - age_ms, event))
        if added or ended_ids or heir_ids or others:
            raise ValueError("events are left over")
        return Batch(time_ms, seen, self._cycle(message) if has_cycle else None)

    def _cycle(self, message: _Batch) -> RecordedCycle:
        starts = zip(message.started_ids, message.started_allocations, strict=True)
        return RecordedCycle(
            message.max_starts if message.HasField("max_starts") else None,
            [Cut(cut.job_id, cut.action, cut.generator, cut.step) for cut in message.cuts],
            [Started(job_id, self._allocations[position]) for job_id, position in starts],
            [Evicted(one.victim_id, one.for_id, one.action) for one in message.evictions],
        )

    def _extend_tables(self, message: Recording.Snapshot | _Batch) -> None:
        for shape in message.shapes:
            like = self._shapes[shape.like] if shape.HasField("like") else None
            self._shapes.append(_shape(shape, like))
        self._allocations += map(_allocation, message.allocations)

    def _jobs(self, message: Recording.Jobs) -> list[Job]:
        rows = zip(
            message.ids,
            [self._shapes[position] for position in message.shapes],
            message.tasks,
            message.priorities,
            message.queued_at_ms,
            message.sequences,
            message.arrays,
            message.throttles,
            message.backoffs,
            message.not_before_ms,
            strict=True,
        )
        return [Job(*row) for row in rows]


def _shape(message: Recording.Shape, like: Shape | None) -> Shape:
    return Shape(
        request=like.request if like else message.request,
        min_slots=message.min_slots,
        max_slots=message.max_slots,
        constraints=like.constraints if like else _labels(message.constraints),
        host=message.host,
        avoid=tuple(message.avoid),
        queue=message.queue,
        namespace=message.namespace,
        user=message.user,
        time_limit_ms=message.time_limit_ms,
        exclusive=message.exclusive,
        preferences=_labels(message.preferences),
    )


def _allocation(message: Recording.Allocation) -> Allocation:
    shares = (
        HostShare(
            share.host,
            _records(share.records),
            tuple((devices.resource, tuple(devices.numbers)) for devices in share.devices),
        )
        for share in message.hosts
    )
    return Allocation(tuple(shares), _records(message.shared))


def _records(amounts: Iterable[Recording.Amount]) -> tuple[Record, ...]:
    return tuple(Record(one.resource, amount_of(one, "amount")) for one in amounts)


def _labels(labels: Iterable[Recording.Label]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((label.name, tuple(label.values)) for label in labels)


def _host(message: Recording.Host) -> Host:
    return Host(
        message.name,
        {one.resource: one.amount for one in message.resources},
        dict(_labels(message.labels)),
        message.accepting,
        windows=tuple(events.Window(w.start_ms, w.end_ms, w.reason) for w in message.windows),
        set_aside=message.set_aside,
        set_aside_for=tuple(message.set_aside_for),
    )


def _other_event(message: Recording.Event) -> Event:
    match message.WhichOneof("kind"):
        case "host_set":
            return events.HostSet(_host(message.host_set))
        case "host_removed":
            return events.HostRemoved(message.host_removed)
        case "lined_up":
            return events.JobsLinedUp(tuple(message.lined_up.ids))
        case "job_returned":
            return events.JobReturned(message.job_returned)
        case "job_retimed":
            return events.JobRetimed(message.job_retimed.job_id, message.job_retimed.time_limit_ms)
        case "member_ended":
            return events.MemberEnded(message.member_ended.job_id, message.member_ended.host)
        case "farm_json":
            return events.FarmApplied(Farm.model_validate_json(message.farm_json))
        case "shared_count":
            return events.SharedCountSet(message.shared_count.resource, message.shared_count.amount)
        case "queue_stopped":
            return events.QueueStopped(message.queue_stopped)
        case "queue_resumed":
            return events.QueueResumed(message.queue_resumed)
    raise ValueError("an event is of no known kind")
