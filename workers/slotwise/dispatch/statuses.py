"""What each answer of a backend leads to."""

from typing import NamedTuple, TypeAlias

from google.protobuf.message import DecodeError
from grpc import StatusCode

from slotwise.dispatch.calls import Reply
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.outcomes import Outcome
from slotwise.remoteworkers.reservations_pb2 import (
    RESERVATION_CANCELLED,
    RESERVATION_COMPLETED,
    Reservation,
)
from slotwise.v1.payload_pb2 import TaskResult
from slotwise.v1.scheduling_pb2 import Revocation
from slotwise.v1.tasks_pb2 import ExpireSliceRequest

Reason: TypeAlias = ExpireSliceRequest.Reason.ValueType


class Ruling(NamedTuple):
    outcome: Outcome
    expire: Reason | None = None
    """The slice is first expired for this reason, and the outcome stands only if that works."""


def classify(kind: Kind, code: StatusCode, *, now_or_never: bool = False) -> Ruling:
    """Sorts the status of one item's create, cancel, retime or get."""
    match kind, code:
        case _, StatusCode.OK:
            return Ruling(Outcome.OK)

        case Kind.ENQUEUE, StatusCode.ALREADY_EXISTS:
            return Ruling(Outcome.OK)
        case Kind.ENQUEUE, StatusCode.FAILED_PRECONDITION:
            return Ruling(Outcome.IGNORE, ExpireSliceRequest.NO_RESOURCE)
        case Kind.ENQUEUE, StatusCode.RESOURCE_EXHAUSTED if now_or_never:
            return Ruling(Outcome.IGNORE, ExpireSliceRequest.EXPIRED)
        case Kind.ENQUEUE, StatusCode.PERMISSION_DENIED:
            return Ruling(Outcome.FATAL, ExpireSliceRequest.PERMISSION_DENIED)
        case Kind.ENQUEUE, StatusCode.INVALID_ARGUMENT:
            return Ruling(Outcome.FATAL, ExpireSliceRequest.INVALID_ARGUMENT)

        case Kind.CANCEL, StatusCode.FAILED_PRECONDITION:
            return Ruling(Outcome.OK)
        case Kind.CANCEL, StatusCode.NOT_FOUND:
            return Ruling(Outcome.IGNORE)

        # The reservation is over, or its backend makes no plans by time limits.
        case Kind.RETIME, StatusCode.NOT_FOUND | StatusCode.UNIMPLEMENTED:
            return Ruling(Outcome.IGNORE)

        # Only the reservation knew its task. The sweeper comes at it from the task's side.
        case Kind.RECONCILE, StatusCode.NOT_FOUND:
            return Ruling(Outcome.IGNORE)

        case _:
            return Ruling(Outcome.TRANSIENT)


def classify_ending(reservation: Reservation) -> tuple[Reason, str] | None:
    """Why to expire a slice whose reservation ended before it was claimed, if it should be."""
    if error := bot_internal_error(reservation):
        return ExpireSliceRequest.BOT_INTERNAL_ERROR, error
    if reservation.state == RESERVATION_CANCELLED:
        return None
    code, message, _ = Reply.of(reservation.status)
    match code:
        case StatusCode.DEADLINE_EXCEEDED:
            return ExpireSliceRequest.EXPIRED, message
        case StatusCode.FAILED_PRECONDITION:
            return ExpireSliceRequest.NO_RESOURCE, message
        case StatusCode.INVALID_ARGUMENT if not reservation.assigned_bot_id:
            return ExpireSliceRequest.INVALID_ARGUMENT, message
        case StatusCode.ABORTED | StatusCode.INTERNAL:
            return ExpireSliceRequest.BOT_INTERNAL_ERROR, message
        case StatusCode.OK:
            details = f"the reservation unexpectedly finished on {reservation.assigned_bot_id}"
            return ExpireSliceRequest.BOT_INTERNAL_ERROR, details
        case _:
            return None


def was_waiting_its_turn(reservation: Reservation) -> bool:
    """Whether it ended as a lease ahead on a silent bot, which says nothing against its task."""
    return any(detail.Is(Revocation.DESCRIPTOR) for detail in reservation.status.details)


def has_ended(reservation: Reservation) -> bool:
    return reservation.state in (RESERVATION_COMPLETED, RESERVATION_CANCELLED)


def bot_internal_error(reservation: Reservation) -> str:
    """The bot's internal error, or an empty string. Other people's bots may return anything."""
    result = TaskResult()
    try:
        reservation.result.Unpack(result)
    except DecodeError:
        return ""
    return result.bot_internal_error
