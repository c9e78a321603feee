"""Creating and cancelling reservations, and ending those that wait too long."""

from collections.abc import Sequence
from typing import NamedTuple

import grpc
from google.rpc import code_pb2

from slotwise.backend.model import wire
from slotwise.backend.model.records import Reservation
from slotwise.backend.model.requirements import Requirement
from slotwise.backend.parsing.parser import RequestParse
from slotwise.backend.reservations import assignments
from slotwise.backend.reservations.scheduling import schedule
from slotwise.backend.state.pool import PoolState, ms
from slotwise.common.errors import InputError, printable
from slotwise.common.ids import parse_task_id
from slotwise.remoteworkers import reservations_pb2
from slotwise.scheduler.events import Job, JobAdded, JobEnded, Shape
from slotwise.server.errors import RefusedError, failed_precondition, not_found
from slotwise.v1.scheduling_pb2 import PendingReason, Revocation

_MIN_MATCH_CHECK_MS = 1000
_VALUES_NAMED = 20
_DEMAND = "reservation.demand"


class NewReservation(NamedTuple):
    """A reservation to create, which has passed the checks that need nothing from the leader."""

    id: str
    message: reservations_pb2.Reservation
    body: bytes
    requirement: Requirement | None
    """The long part, if it was split off `message` and `body`."""
    parse: RequestParse


def create(
    state: PoolState, batch: Sequence[NewReservation | RefusedError]
) -> list[RefusedError | None]:
    refusals: list[RefusedError | None] = []
    matched: dict[int, tuple[Shape, bool]] = {}
    impatient: dict[int, Reservation] = {}
    for position, new in enumerate(batch):
        if isinstance(new, RefusedError):
            refusals.append(new)
            continue
        try:
            reservation = _admit(state, new, matched)
        except RefusedError as refusal:
            refusals.append(refusal)
            continue
        refusals.append(None)
        if (
            reservation
            and _is_now_or_never(new.message)
            and reservation not in state.reservations.unparsed
        ):
            impatient[position] = reservation
    if impatient:
        schedule(state, max_starts=None)
    for position, reservation in impatient.items():
        if reservation.assignment is None:
            _withdraw(state, reservation)
            refusals[position] = RefusedError(
                grpc.StatusCode.RESOURCE_EXHAUSTED, "no bot can take it now, and it may not wait"
            )
    return refusals


def _is_now_or_never(message: reservations_pb2.Reservation) -> bool:
    return message.HasField("queuing_timeout") and not wire.milliseconds(message.queuing_timeout)


def _admit(
    state: PoolState, new: NewReservation, matched: dict[int, tuple[Shape, bool]]
) -> Reservation | None:
    """Queues a new reservation. Returns None if its id was cancelled before it was created.

    `matched` notes, for each shape in the batch so far, whether a bot for it is to be expected.
    """
    existed = new.id in state.reservations or state.reservations.has_ended(new.id)
    if existed:
        raise RefusedError(grpc.StatusCode.ALREADY_EXISTS, f"the reservation {new.id} exists")
    if existed is False:
        state.reservations.replace_tombstone(
            new.id, assignments.cancelled().SerializeToString(), new.body, new.requirement
        )
        return None
    job = _job(state, new)
    shape, parsed = job.shape, new.parse.result
    if id(shape) not in matched:
        state.configuration.shapes.check(shape, _DEMAND)
        if parsed is not None:
            state.configuration.shapes.check_request(shape, parsed, _DEMAND)
        matched[id(shape)] = (shape, _was_lately_online(state, shape) or _may_grow(state))
    if not matched[id(shape)][1] and not new.message.HasField("match_timeout"):
        raise failed_precondition(_no_bot(shape))
    timeouts = wire.timeouts_of(new.message, state.now_ms)
    reservation = Reservation(job, state.now_ms, timeouts, new.body, new.requirement)
    state.reservations.add(reservation)
    reservation.parse = new.parse
    if parsed is None:
        state.reservations.unparsed.add(reservation, is_new=True)
    else:
        state.scheduler.tell(JobAdded(job), state.now_ms)
    if timeouts and (parsed is not None or not _is_now_or_never(new.message)):
        arm(state, reservation, state.now_ms)
    return reservation


def _was_lately_online(state: PoolState, shape: Shape) -> bool:
    online_ms = state.matcher.last_online_ms(shape, state.awake_ms)
    return online_ms is not None and state.awake_ms - online_ms <= ms(state.settings.online_window)


def _may_grow(state: PoolState) -> bool:
    """Whether the pool is empty, with an autoscaler that waits for work before it starts a bot."""
    return state.settings.autoscaled and not any(bot.online for bot in state.bots.values())


def let_in_parsed(state: PoolState, limit: int) -> None:
    """Gives the scheduler the reservations whose request was parsed after they were stored."""
    checked: Shape | None = None
    for reservation, is_new in state.reservations.unparsed.take_ready(limit):
        assert reservation.parse and reservation.parse.result is not None
        shape, parsed = reservation.job.shape, reservation.parse.result
        try:
            if shape is not checked and (is_new or isinstance(parsed, str)):
                state.configuration.shapes.check_request(shape, parsed, _DEMAND)
                checked = shape
        except RefusedError as refusal:
            ending = assignments.outcome(code_pb2.INVALID_ARGUMENT, refusal.status().message)
            state.reservations.record_end(reservation, ending.SerializeToString(), reconcile=True)
            state.reservations.forget(reservation)
            continue
        state.scheduler.tell(JobAdded(reservation.job), state.now_ms)
        if reservation.timeouts:
            # A reservation that may not wait gets one chance, in this tick's cycle.
            state.reservations.deadlines.arm(reservation, state.now_ms + 1)


def _job(state: PoolState, new: NewReservation) -> Job:
    demand = new.message.demand
    try:
        sequence = parse_task_id(demand.task_id)
    except InputError:
        sequence = state.reservations.next_arrival()
    not_before_ms = wire.milliseconds(demand.begin_time) if demand.HasField("begin_time") else 0
    if demand.backoffs:
        backoff = state.core.farm.scheduler.backoff(demand.backoffs)
        not_before_ms = max(not_before_ms, wire.queued_at_ms(demand, state.now_ms) + ms(backoff))
    return wire.job_of(new.id, new.message, state.now_ms, sequence, not_before_ms, new.requirement)


def _no_bot(shape: Shape) -> str:
    needs = [
        f"{key}={'|'.join(values[:_VALUES_NAMED])}{'|...' if len(values) > _VALUES_NAMED else ''}"
        for key, values in shape.constraints
    ]
    needs += [f"id={shape.host}"] if shape.host else []
    return printable(f"no bot with {', '.join(needs)} is online" if needs else "no bot is online")


def arm(state: PoolState, reservation: Reservation, unmatched_since_ms: int) -> None:
    """Sets the time at which a queued reservation's timeouts are next looked at.

    `unmatched_since_ms` is the earliest that its wait for a matching bot can have begun.
    """
    assert reservation.timeouts is not None
    due_ms, match_ms = reservation.timeouts.start_by_ms, reservation.timeouts.match_ms
    if match_ms is not None and (due_ms is None or unmatched_since_ms + match_ms < due_ms):
        due_ms = unmatched_since_ms + match_ms
    if due_ms is not None:
        state.reservations.deadlines.arm(reservation, due_ms)


def review(state: PoolState, reservation: Reservation) -> None:
    """Acts on a reservation's timeouts that have run out."""
    if reservation.assignment:
        assignments.review(state, reservation.assignment)
        return
    assert reservation.timeouts is not None
    start_by_ms, match_ms, _, _ = reservation.timeouts
    if start_by_ms is not None and start_by_ms <= state.now_ms:
        why = state.core.reason_of(reservation.job.id)
        message = "it waited too long in the queue" + (f": {why.message}" if why else "")
        _end(state, reservation, assignments.outcome(code_pb2.DEADLINE_EXCEEDED, message))
        return
    if match_ms is None:
        arm(state, reservation, state.now_ms)
        return
    online_ms = state.matcher.last_online_ms(reservation.job.shape, state.awake_ms)
    if online_ms == state.awake_ms:
        arm(state, reservation, state.now_ms + max(0, _MIN_MATCH_CHECK_MS - match_ms))
        return
    since_ms = reservation.created_ms
    if online_ms is not None:
        since_ms = max(since_ms, state.now_ms - (state.awake_ms - online_ms))
    if since_ms + match_ms <= state.now_ms:
        message = _no_bot(reservation.job.shape)
        _end(state, reservation, assignments.outcome(code_pb2.FAILED_PRECONDITION, message))
    else:
        arm(state, reservation, since_ms)


def _withdraw(state: PoolState, reservation: Reservation) -> None:
    if not state.reservations.unparsed.discard(reservation):
        state.scheduler.tell(JobEnded(reservation.job.id, finished=False), state.now_ms)
    state.reservations.forget(reservation)


def _end(
    state: PoolState, reservation: Reservation, ending: assignments.ReservationOutcome
) -> None:
    reconcile = ending.state != reservations_pb2.RESERVATION_CANCELLED
    state.reservations.record_end(reservation, ending.SerializeToString(), reconcile=reconcile)
    _withdraw(state, reservation)


def cancel(
    state: PoolState, reservation_id: str, *, only_if_pending: bool = False, force: bool = False
) -> reservations_pb2.CancelResult.ValueType | RefusedError:
    reservation = state.reservations.get(reservation_id)
    if reservation is None:
        if state.reservations.has_ended(reservation_id):
            return reservations_pb2.TASK_ALREADY_FINISHED
        state.reservations.add_tombstone(reservation_id)
        return unknown(reservation_id)
    assignment = reservation.assignment
    if assignment is None:
        _end(state, reservation, assignments.cancelled())
        return reservations_pb2.CANCELED
    if assignment.ended:
        return reservations_pb2.TASK_ALREADY_FINISHED
    if only_if_pending:
        return reservations_pb2.TASK_ALREADY_ASSIGNED
    if assignment.decided and assignment.behind and not assignment.leases[0].acknowledged:
        # An evicted lease ahead that is given back would otherwise wait again.
        assignment.outcome = assignments.cancelled()
    assignments.decide(
        state, assignment, assignments.cancelled(), Revocation(cause=Revocation.CANCELLED)
    )
    if force:
        assignments.end_grace(state, assignment)
    return reservations_pb2.CANCELLING if assignment.awaited else reservations_pb2.CANCELED


def unknown(reservation_id: str) -> RefusedError:
    return not_found("name", f"there is no reservation {reservation_id}")


def pending_reason(state: PoolState, reservation_id: str) -> PendingReason | None:
    why = state.core.reason_of(reservation_id)
    return PendingReason(reason=why.reason, message=why.message) if why else None


def progress(
    state: PoolState, reservation_id: str, *, with_reason: bool
) -> assignments.ReservationOutcome | None:
    """Returns the fields that the backend sets, or None if the reservation is not in memory."""
    reservation = state.reservations.get(reservation_id)
    if reservation is None:
        return None
    assignment = reservation.assignment
    if assignment is None or (assignment.leases[0].is_waiting and not assignment.ended):
        reason = pending_reason(state, reservation_id) if with_reason else None
        return assignments.ReservationOutcome(
            state=reservations_pb2.RESERVATION_PENDING, pending_reason=reason
        )
    view = assignments.ReservationOutcome.FromString(wire.forms_of(assignment.allocation).outcome)
    if assignment.ended and assignment.outcome:
        view.MergeFrom(assignment.outcome)
    elif all(lease.acknowledged or not lease.awaited for lease in assignment.leases):
        view.state = reservations_pb2.RESERVATION_ACTIVE
    else:
        view.state = reservations_pb2.RESERVATION_ASSIGNED
    return view
