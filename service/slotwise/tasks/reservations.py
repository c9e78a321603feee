"""The reservation that asks a backend to place one try of a task."""

from collections.abc import Iterable
from functools import lru_cache

from slotwise.common.dimensions import BOT_KEY, LABEL_PREFIX, parse_dimension
from slotwise.common.ids import INDEX_MASK, reservation_name
from slotwise.common.images import RUNTIME_KEY, runtimes_for
from slotwise.common.scratch import CACHE_PROPERTY, cache_label
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.common.version import VERSION
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.tasks.store.rows import ToRun, set_time
from slotwise.tasks.store.specs import Spec
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.scheduling_pb2 import Demand
from slotwise.v1.task_pb2 import Slice, Task

_PAYLOAD_TYPE = f"type.googleapis.com/{TaskPayload.DESCRIPTOR.full_name}"
_REPORTING_MARGIN_SECONDS = 30
_LONG_SLICE_BYTES = 512


def allowed_ms(task: Task, moved_limit_ms: int | None) -> int:
    """How long the command may run before it gets SIGTERM, or zero for no limit."""
    limit_ms = moved_limit_ms or (
        task.time_limit.ToMilliseconds() if task.HasField("time_limit") else 0
    )
    if not (limit_ms and task.HasField("warning_signal")):
        return limit_ms
    return min(
        limit_ms + task.warning_signal.overtime.ToMilliseconds(), MAX_DURATION_SECONDS * 1000
    )


def fill_demand(demand: Demand, task: Task, part: Slice) -> None:
    """Fills in the part of a demand that is the same for every try."""
    demand.request = part.request
    demand.min_slots = part.slots
    demand.max_slots = part.max_slots
    demand.user = task.user
    demand.namespace = task.namespace
    demand.exclusive = task.exclusive
    for name in sorted(task.caches) if task.caches else ():
        demand.preferences.append(f"{CACHE_PROPERTY}={cache_label(task.user, name)}")


def needed_dimensions(task: Task, part: Slice) -> Iterable[str]:
    """The slice's own dimensions, and the one that an image implies."""
    if not task.image:
        return part.dimensions
    return [*part.dimensions, f"{RUNTIME_KEY}={'|'.join(runtimes_for(task.image))}"]


def _fill_dimensions(reservation: Reservation, task: Task, part: Slice) -> None:
    for key, values in map(parse_dimension, needed_dimensions(task, part)):
        if key == BOT_KEY:
            reservation.requested_bot_id = values[0]
        else:
            reservation.constraints.add(key=LABEL_PREFIX + key, allowed_values=values)


def left_out_part(task: Task, part: Slice) -> Reservation:
    """The request and constraints that an element's item leaves out when they are long."""
    reservation = Reservation(demand=Demand(request=part.request))
    _fill_dimensions(reservation, task, part)
    return reservation


def encode_reservation(row: ToRun, spec: Spec, task_id: str) -> bytes:
    """The reservation for the row's current try. Two messages, end to end, decode as one."""
    assert row.reservation_id and row.secret and row.queued_at is not None
    is_element = bool(row.key & INDEX_MASK)
    common, common_payload = _common_parts(
        spec.prototype or spec,
        row.slice_index,
        row.priority,
        row.given_queue,
        row.time_limit_ms,
        is_element,
    )
    payload = TaskPayload(
        reservation_id=row.reservation_id,
        task_id=task_id,
        task_to_run_id=row.to_run_id,
        claim_secret=row.secret,
    )
    reservation = Reservation(name=reservation_name(row.pool, row.reservation_id))
    reservation.payload.value = payload.SerializeToString() + common_payload
    demand, task = reservation.demand, spec.task
    demand.task_id = task_id
    set_time(demand.queue_time, row.queued_at)
    if task.HasField("begin_time"):
        demand.begin_time.CopyFrom(task.begin_time)
    if row.backoffs:
        demand.backoffs = row.backoffs
    if row.avoid_bots:
        demand.avoid_bots.extend(row.avoid_bots)
    if is_element and spec.array:
        demand.array_id = task.id
        demand.array_throttle = spec.array.throttle
    return common + reservation.SerializeToString()


@lru_cache(8)
def _common_parts(
    spec: Spec,
    slice_index: int,
    priority: int,
    queue: str,
    moved_limit_ms: int | None,
    is_element: bool,
) -> tuple[bytes, bytes]:
    """The parts of a reservation and of its payload that like tasks, or elements, share."""
    task = spec.task
    part = task.slices[slice_index]
    payload = TaskPayload(slice_index=slice_index, task_to_run_shard=spec.shard(slice_index))
    payload.debug_info.service_version = VERSION
    reservation = Reservation(priority=priority)
    reservation.payload.type_url = _PAYLOAD_TYPE
    if part.wait_for_capacity:
        reservation.match_timeout.SetInParent()
    if limit_ms := allowed_ms(task, moved_limit_ms):
        reservation.demand.time_limit.FromMilliseconds(limit_ms)
        longest = limit_ms * 10**6 + task.grace.ToNanoseconds()
        longest += _REPORTING_MARGIN_SECONDS * 10**9
        reservation.execution_timeout.FromNanoseconds(min(longest, MAX_DURATION_SECONDS * 10**9))

    demand = reservation.demand
    fill_demand(demand, task, part)
    demand.queue = queue
    if is_element and part.ByteSize() > _LONG_SLICE_BYTES:
        demand.ClearField("request")
        demand.left_out_slice = slice_index
    else:
        _fill_dimensions(reservation, task, part)
    return reservation.SerializeToString(), payload.SerializeToString()
