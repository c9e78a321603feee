"""Conversions between the protocol's messages and the scheduler's values."""

import functools
import sys
from collections import defaultdict
from typing import NamedTuple

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.backend.model.records import Timeouts
from slotwise.backend.model.requirements import Constraints, Requirement, constraints_of, label_of
from slotwise.common.amounts import amounts_of, store_amounts
from slotwise.common.ids import DEFAULT
from slotwise.farmfile.model import DEFAULT_PRIORITY, SLOTS
from slotwise.remoteworkers import reservations_pb2, worker_pb2
from slotwise.scheduler.events import Allocation, Host, HostShare, Job, Record, Shape
from slotwise.v1 import scheduling_pb2

_shared_shape = functools.lru_cache(maxsize=16384)(Shape)


def milliseconds(time: Duration | Timestamp) -> int:
    """Converts to milliseconds, rounding up so that a tiny time does not become zero."""
    return time.seconds * 1000 - (-time.nanos // 1_000_000)


def shape_of(
    demand: scheduling_pb2.Demand, constraints: Constraints, host: str, request: str = ""
) -> Shape:
    """Returns the scheduler's shape for a demand. Pass `request` if it was split off the demand."""
    avoid, preferences = demand.avoid_bots, demand.preferences
    # In the order of `Shape`'s fields, since keywords would double the cost of the cache's key.
    return _shared_shape(
        request or demand.request,
        demand.min_slots,
        demand.max_slots,
        constraints,
        host,
        tuple(avoid) if avoid else (),
        demand.queue or DEFAULT,
        demand.namespace or DEFAULT,
        demand.user,
        milliseconds(demand.time_limit) if demand.HasField("time_limit") else 0,
        demand.exclusive,
        tuple(map(_preference, preferences)) if preferences else (),
    )


def _preference(text: str) -> tuple[str, tuple[str, ...]]:
    key, _, value = text.partition("=")
    return label_of(key), (value,)


def queued_at_ms(demand: scheduling_pb2.Demand, created_ms: int) -> int:
    return milliseconds(demand.queue_time) if demand.HasField("queue_time") else created_ms


def job_of(
    reservation_id: str,
    message: reservations_pb2.Reservation,
    created_ms: int,
    sequence: int,
    not_before_ms: int,
    requirement: Requirement | None,
) -> Job:
    demand = message.demand
    if requirement:
        request, constraints = requirement.request, requirement.constraints
    else:
        request, constraints = "", constraints_of(message)
    return Job(
        id=reservation_id,
        shape=shape_of(demand, constraints, message.requested_bot_id, request),
        task=demand.task_id,
        priority=message.priority or (0 if message.HasField("demand") else DEFAULT_PRIORITY),
        queued_at_ms=queued_at_ms(demand, created_ms),
        sequence=sequence,
        array=sys.intern(demand.array_id),
        throttle=demand.array_throttle,
        backoffs=demand.backoffs,
        not_before_ms=not_before_ms,
    )


def timeouts_of(message: reservations_pb2.Reservation, created_ms: int) -> Timeouts | None:
    has = message.HasField
    start_by = end_by = milliseconds(message.expire_time) if has("expire_time") else None
    if has("queuing_timeout"):
        queued_until = created_ms + milliseconds(message.queuing_timeout)
        start_by = queued_until if end_by is None else min(end_by, queued_until)
    match = milliseconds(message.match_timeout) if has("match_timeout") else None
    if has("demand"):
        execution = end_by = None
    else:
        execution = milliseconds(message.execution_timeout) if has("execution_timeout") else None
    if start_by is None and match is None and execution is None:
        return None
    return Timeouts(start_by, match, execution, end_by)


def host_of(name: str, worker: worker_pb2.Worker) -> Host:
    labels = defaultdict(list)
    for entry in worker.devices[0].properties if worker.devices else ():
        labels[label_of(entry.key)].append(entry.value)
    return Host(
        name,
        dict(sorted(({SLOTS: 1} | dict(worker.capacities)).items())),
        {key: tuple(values) for key, values in labels.items()},
    )


class AllocationForms(NamedTuple):
    """An allocation in each form that it is sent or stored in. Many assignments share one."""

    placement: scheduling_pb2.Placement
    stored_placement: bytes
    outcome: bytes
    """A `Reservation` with the bot and the allocation."""


@functools.lru_cache(maxsize=16384)
def forms_of(allocation: Allocation) -> AllocationForms:
    placement = scheduling_pb2.Placement(annotations=dict(allocation.annotations))
    for resource, amount in allocation.shared:
        placement.allocation.shared[resource] += int(amount)
    for share in allocation.hosts:
        host = placement.allocation.hosts.add(host=share.host)
        store_amounts(host, "resources", dict(share.records))
        for resource, numbers in share.devices:
            host.devices[resource].numbers.extend(numbers)
    outcome = reservations_pb2.Reservation(
        assigned_bot_id=allocation.hosts[0].host, allocation=placement.allocation
    )
    return AllocationForms(placement, placement.SerializeToString(), outcome.SerializeToString())


@functools.lru_cache(maxsize=1024)
def allocation_of(stored_placement: bytes) -> Allocation:
    placement = scheduling_pb2.Placement.FromString(stored_placement)
    hosts = (
        HostShare(
            host.host,
            tuple(map(Record._make, sorted(amounts_of(host, "resources").items()))),
            tuple(sorted((name, tuple(units.numbers)) for name, units in host.devices.items())),
        )
        for host in placement.allocation.hosts
    )
    shared = tuple(map(Record._make, sorted(placement.allocation.shared.items())))
    return Allocation(tuple(hosts), shared, tuple(sorted(placement.annotations.items())))
