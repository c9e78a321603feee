"""Enqueue items: creating the reservation for a pending slice."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress

from google.protobuf.message import DecodeError
from grpc import StatusCode

from slotwise.common.ids import INDEX_BITS, instance_name, parse_task_id
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.common.version import VERSION
from slotwise.dispatch.backends import Backends
from slotwise.dispatch.calls import CallError
from slotwise.dispatch.slices import Slices, expiry
from slotwise.dispatch.statuses import classify
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.outcomes import DONE, Item, Outcome, Verdict
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.tasks.reservations import left_out_part
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.batch_reservations_pb2 import BatchCreateReservationsRequest
from slotwise.v1.payload_pb2 import DebugInfo, TaskPayload
from slotwise.v1.tasks_pb2 import ExpireSliceRequest

_TEN_YEARS_SECONDS = 10 * 365 * 86400
_SENT_TOO_LATE = (
    "it waited too long in the queue: its deadline had passed when a worker sent it to the "
    "scheduler, and it could not start at once"
)

# Two encoded messages, end to end, decode as their merge. That saves unpacking each payload.
_WORKER_VERSION = TaskPayload(debug_info=DebugInfo(worker_version=VERSION)).SerializeToString()


def _fill(reservation: Reservation, item: Item) -> None:
    """Completes the service's reservation with what depends on the time of sending."""
    reservation.MergeFromString(item.body)
    reservation.payload.value += _WORKER_VERSION
    waits_for_capacity = reservation.HasField("match_timeout")
    if item.expires_at is None:
        if waits_for_capacity:
            reservation.match_timeout.FromSeconds(_TEN_YEARS_SECONDS)
        return
    microseconds_left = max(
        0, round(min(item.expires_at - item.taken_at, MAX_DURATION_SECONDS) * 1e6)
    )
    reservation.queuing_timeout.FromMicroseconds(microseconds_left)
    if waits_for_capacity:
        reservation.match_timeout.FromMicroseconds(microseconds_left)
    if reservation.HasField("execution_timeout"):
        reservation.expire_time.FromMicroseconds(
            round(item.expires_at * 1e6) + reservation.execution_timeout.ToMicroseconds()
        )


def _is_now_or_never(reservation: Reservation) -> bool:
    timeout = reservation.queuing_timeout
    return reservation.HasField("queuing_timeout") and not timeout.ToMicroseconds()


async def _fill_left_out(store: TaskStore, reservations: Iterable[Reservation]) -> None:
    """Adds the long request and dimensions that only the array's own row stores."""
    lacking = defaultdict(list)
    for reservation in reservations:
        demand = reservation.demand
        if demand.HasField("left_out_slice"):
            lacking[int(demand.array_id), demand.left_out_slice].append(reservation)
            demand.ClearField("left_out_slice")
    specs = await store.specs.load(store.database, {number for number, _ in lacking})
    for (number, index), elements in lacking.items():
        task = specs[number].task
        part = left_out_part(task, task.slices[index])
        for reservation in elements:
            reservation.MergeFrom(part)


async def enqueue(
    store: TaskStore, backends: Backends, slices: Slices, items: list[Item]
) -> list[Verdict]:
    """Creates the reservations of one pool's items, except for slices no longer pending."""
    verdicts = [DONE] * len(items)
    request = BatchCreateReservationsRequest(parent=instance_name(items[0].pool))
    positions = []
    for position, item in enumerate(items):
        if not item.reapable:
            continue
        try:
            _fill(request.reservations.add(), item)
            positions.append(position)
        except DecodeError:
            del request.reservations[-1]
            verdicts[position] = Verdict(Outcome.FATAL, "DATA_LOSS", "the item is unreadable")
    if positions:
        await _fill_left_out(store, request.reservations)
        created = await _create(store, backends, slices, items[0].pool, request)
        for position, verdict in zip(positions, created, strict=True):
            verdicts[position] = verdict
    return verdicts


async def _was_allowed_to_wait(store: TaskStore, payloads: list[TaskPayload]) -> list[bool]:
    """A backend cannot tell a slice that may not wait from one whose time has run out."""
    numbers = [parse_task_id(payload.task_id) >> INDEX_BITS for payload in payloads]
    specs = await store.specs.load(store.database, set(numbers))
    return [
        number in specs and specs[number].task.slices[one.slice_index].expire.ToMilliseconds() > 0
        for number, one in zip(numbers, payloads, strict=True)
    ]


async def _create(
    store: TaskStore,
    backends: Backends,
    slices: Slices,
    pool: str,
    request: BatchCreateReservationsRequest,
) -> list[Verdict]:
    try:
        replies = await backends.create(pool, request)
    except CallError as error:
        return [error.verdict()] * len(request.reservations)

    verdicts = [DONE] * len(replies)
    expiries = {}
    out_of_time = {}
    for position, reply in enumerate(replies):
        if reply.code is StatusCode.OK:
            continue
        reservation = request.reservations[position]
        ruling = classify(Kind.ENQUEUE, reply.code, now_or_never=_is_now_or_never(reservation))
        verdicts[position] = reply.verdict(ruling.outcome)
        if ruling.expire:
            payload = TaskPayload.FromString(reservation.payload.value)
            details = f"{reply.code.name}: {reply.message}"
            expiries[position] = expiry(payload, ruling.expire, details)
            if ruling.expire == ExpireSliceRequest.EXPIRED:
                out_of_time[position] = payload

    allowed = await _was_allowed_to_wait(store, [*out_of_time.values()])
    for position in compress(out_of_time, allowed):
        expiries[position].details = _SENT_TOO_LATE

    for position, reply in zip(expiries, await slices.expire([*expiries.values()]), strict=True):
        if reply.code is not StatusCode.OK:
            verdicts[position] = reply.verdict(Outcome.TRANSIENT)
    return verdicts
