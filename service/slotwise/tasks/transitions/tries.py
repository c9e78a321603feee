"""Starting a try at placing a task, and taking one back."""

import os

from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.common.dimensions import BOT_KEY, LABEL_PREFIX, parse_dimension
from slotwise.common.ids import INDEX_MASK, format_task_id, reservation_name
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.common.version import VERSION
from slotwise.pushqueue.items import cancel_item, enqueue_item
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState, ToRun
from slotwise.tasks.store.specs import Spec
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.scheduling_pb2 import Demand
from slotwise.v1.task_pb2 import Slice, Task

_PAYLOAD_TYPE = f"type.googleapis.com/{TaskPayload.DESCRIPTOR.full_name}"
_REPORTING_MARGIN_SECONDS = 30
_LONG_SLICE_BYTES = 512


def set_time(timestamp: Timestamp, seconds: float) -> None:
    timestamp.seconds = whole = int(seconds)
    timestamp.nanos = int((seconds - whole) * 1e6) * 1000


def join_queue(change: Change, row: ToRun, queued_at: float | None = None) -> None:
    """Puts a task in the queue with its first slice, unless something holds it back."""
    row.queued_at = queued_at or change.now
    if row.held or row.blocked:
        row.slice_index = row.resubmits = 0
        row.expires_at = None
        _clear_try(row)
        change.set_state(row, TaskState.WAITING)
    else:
        start_slice(change, row, 0, row.queued_at)


def start_slice(change: Change, row: ToRun, index: int, at: float) -> None:
    """Makes a slice the current one, with a deadline that counts from `at`."""
    row.slice_index, row.resubmits = index, 0
    set_deadline(change, row, at)
    start_try(change, row)


def set_deadline(change: Change, row: ToRun, start: float) -> None:
    part = change.spec(row).task.slices[row.slice_index]
    row.expires_at = start + part.expire.ToNanoseconds() / 1e9 if part.HasField("expire") else None


def start_try(change: Change, row: ToRun) -> None:
    """Gives the current slice a new TaskToRun and reservation. Its deadline stays."""
    spec = change.spec(row)
    task_id = format_task_id(row.key)
    random = os.urandom(20).hex()
    _clear_try(row)
    row.to_run_id += 1
    # The random part keeps names apart after a restore, and where farms share a backend.
    plain_id = task_id.replace("[", "_").rstrip("]")
    row.reservation_id = f"{plain_id}-{row.to_run_id}-{random[:8]}"
    row.secret = random[8:]
    part = spec.task.slices[row.slice_index]
    change.set_state(row, TaskState.PENDING)
    body = _reservation(row, spec, part, task_id).SerializeToString()
    in_array = bool(row.key & INDEX_MASK)
    change.items.append(
        enqueue_item(row.pool, row.key, row.reservation_id, row.priority, in_array, body)
    )


def withdraw(change: Change, row: ToRun) -> None:
    """Has the backend drop the row's reservation, if it has one."""
    if row.reservation_id:
        running = row.state == TaskState.RUNNING
        change.items.append(
            cancel_item(row.pool, row.key, row.reservation_id, running, row.cancel_forced)
        )


def _clear_try(row: ToRun) -> None:
    row.reservation_id = row.secret = row.claims = None


def fill_demand(demand: Demand, task: Task, part: Slice) -> None:
    """The part of a demand that is the same for every try."""
    demand.request = part.request
    demand.min_slots = part.slots
    demand.max_slots = part.max_slots
    demand.user = task.user
    demand.namespace = task.namespace
    demand.exclusive = task.exclusive
    if task.HasField("time_limit"):
        demand.time_limit.CopyFrom(task.time_limit)


def _fill_dimensions(reservation: Reservation, part: Slice) -> None:
    for key, values in map(parse_dimension, part.dimensions):
        if key == BOT_KEY:
            reservation.requested_bot_id = values[0]
        else:
            reservation.constraints.add(key=LABEL_PREFIX + key, allowed_values=values)


def left_out_part(part: Slice) -> Reservation:
    """What an item with `left_out_slice` lacks."""
    reservation = Reservation(demand=Demand(request=part.request))
    _fill_dimensions(reservation, part)
    return reservation


def _reservation(row: ToRun, spec: Spec, part: Slice, task_id: str) -> Reservation:
    assert row.reservation_id and row.secret and row.queued_at is not None
    task = spec.task
    payload = TaskPayload(
        reservation_id=row.reservation_id,
        task_id=task_id,
        slice_index=row.slice_index,
        task_to_run_shard=spec.shard(row.slice_index),
        task_to_run_id=row.to_run_id,
        claim_secret=row.secret,
    )
    payload.debug_info.service_version = VERSION
    name = reservation_name(row.pool, row.reservation_id)
    reservation = Reservation(name=name, priority=row.priority)
    reservation.payload.type_url = _PAYLOAD_TYPE
    reservation.payload.value = payload.SerializeToString()
    if part.wait_for_capacity:
        reservation.match_timeout.SetInParent()
    if task.HasField("time_limit"):
        longest = task.time_limit.ToNanoseconds() + task.grace.ToNanoseconds()
        longest += _REPORTING_MARGIN_SECONDS * 10**9
        reservation.execution_timeout.FromNanoseconds(min(longest, MAX_DURATION_SECONDS * 10**9))

    demand = reservation.demand
    fill_demand(demand, task, part)
    if row.key & INDEX_MASK and part.ByteSize() > _LONG_SLICE_BYTES:
        demand.ClearField("request")
        demand.left_out_slice = row.slice_index
    else:
        _fill_dimensions(reservation, part)
    demand.queue = row.given_queue
    demand.task_id = task_id
    demand.backoffs = row.backoffs
    set_time(demand.queue_time, row.queued_at)
    if row.avoid_bots:
        demand.avoid_bots.extend(row.avoid_bots)
    if row.key & INDEX_MASK and spec.array:
        demand.array_id = task.id
        demand.array_throttle = spec.array.throttle
    return reservation
