"""A placed reservation, from its start until all that it used is free.

Three things happen in order, often in one tick. Its outcome is *decided*, which revokes the leases
that are left. It *ends* when no lease is awaited any more. It is *released* when no bot can still
be running it.
"""

from google.rpc import code_pb2, status_pb2

from slotwise.backend import metrics
from slotwise.backend.model.records import Assignment, Bot, Charge, Lease, Line, Reservation
from slotwise.backend.model.validation import MAX_MESSAGE_LENGTH, MAX_RESULT_BYTES
from slotwise.backend.model.wire import forms_of
from slotwise.backend.reservations import lines
from slotwise.backend.state.pool import PoolState, ms
from slotwise.common.units import format_duration
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.events import (
    Allocation,
    JobAdded,
    JobEnded,
    JobRetimed,
    JobReturned,
    MemberEnded,
)
from slotwise.v1.scheduling_pb2 import Eviction, Revocation

ReservationOutcome = reservations_pb2.Reservation

_WENT_WELL = ReservationOutcome(state=reservations_pb2.RESERVATION_COMPLETED)
"""The outcome of a settled reservation, whose result nobody will read."""


def outcome(code: int, message: str) -> ReservationOutcome:
    return ReservationOutcome(
        state=reservations_pb2.RESERVATION_COMPLETED,
        status=status_pb2.Status(code=code, message=message),
    )


def cancelled() -> ReservationOutcome:
    ending = outcome(code_pb2.CANCELLED, "the reservation was cancelled")
    ending.state = reservations_pb2.RESERVATION_CANCELLED
    return ending


def start(state: PoolState, reservation: Reservation, allocation: Allocation) -> None:
    assignment = reservation.assign(allocation, state.now_ms)
    if state.settings.metrics_listen:
        _observe_wait(state, reservation)
    _hand_out(state, assignment)
    for lease in assignment.leases:
        bot = state.bots[lease.host]
        await_answer(state, bot)
        if bot.takes_leases_ahead:
            state.lines.to_fill[bot] = None
    if len(assignment.leases) > 1:
        ready_by_ms = state.awake_ms + ms(state.core.farm.scheduler.ready_timeout)
        state.reservations.gang_deadlines.arm(reservation, ready_by_ms)


def offer_ahead(state: PoolState, reservation: Reservation, line: Line) -> None:
    """Puts a reservation at the end of a line. The caller tells the scheduler and the bot."""
    last = line.leases[-1]
    assignment = reservation.assign(
        last.assignment.allocation, state.now_ms, behind=last.reservation.job.id
    )
    (lease,) = assignment.leases
    lease.line = line
    line.leases.append(lease)
    _hand_out(state, assignment)
    # The bot tells of its claim only later, so its silence alone must not end the lease.
    lease.unreported_since_ms = None


def _hand_out(state: PoolState, assignment: Assignment) -> None:
    reservation = assignment.reservation
    for lease in assignment.leases:
        state.bots[lease.host].leases[reservation.job.id] = lease
        lease.unreported_since_ms = state.awake_ms
    if reservation.timeouts:
        state.reservations.deadlines.disarm(reservation)
        arm(state, assignment)


def await_answer(state: PoolState, bot: Bot) -> None:
    """Sends the bot its new leases, which it must then acknowledge in time."""
    state.answers.add(bot)
    state.bots.deadlines.arm(bot, state.awake_ms + ms(state.settings.ack_timeout))


def _observe_wait(state: PoolState, reservation: Reservation) -> None:
    job = reservation.job
    queue = state.core.farm.cluster_queue(job.shape.namespace, job.shape.queue)
    waited_ms = state.now_ms - max(reservation.created_ms, job.not_before_ms)
    metrics.WAIT_SECONDS.labels(state.settings.pool, queue).observe(waited_ms / 1000)


def _end_by_ms(assignment: Assignment) -> int | None:
    timeouts = assignment.reservation.timeouts
    if timeouts is None or assignment.ended:
        return None
    if timeouts.execution_ms is None:
        return timeouts.end_by_ms
    ran_out_ms = assignment.started_ms + timeouts.execution_ms
    return ran_out_ms if timeouts.end_by_ms is None else min(ran_out_ms, timeouts.end_by_ms)


def arm(state: PoolState, assignment: Assignment) -> None:
    for due_ms in (_end_by_ms(assignment), assignment.charged_until_ms or None):
        if due_ms is not None:
            state.reservations.deadlines.arm(assignment.reservation, due_ms)


def review(state: PoolState, assignment: Assignment) -> None:
    """Acts on a placed reservation's timeouts that have run out."""
    end_by_ms = _end_by_ms(assignment)
    if end_by_ms is not None and end_by_ms <= state.now_ms:
        late = outcome(code_pb2.DEADLINE_EXCEEDED, "it ran past its execution or expiry time")
        decide(state, assignment, late, Revocation(cause=Revocation.ABANDONED))
        for lease in assignment.leases:
            _stop_awaiting(state, lease)
    if 0 < assignment.charged_until_ms <= state.now_ms:
        assignment.charged_until_ms = 0
        for lease in assignment.leases:
            if lease.charge is Charge.CAPS:
                release(state, lease)
    if assignment.charged:
        arm(state, assignment)


def decide(
    state: PoolState, assignment: Assignment, ending: ReservationOutcome, revocation: Revocation
) -> None:
    """Makes the outcome final and revokes the leases. Only the first call has any effect."""
    if assignment.decided:
        return
    assignment.decided, assignment.outcome = True, ending
    for lease in assignment.leases:
        if lease.charge is Charge.ROOM:
            lease.revocation, lease.revocation_sent = revocation, False
            if lease.line:
                lines.close(state, lease.line)
            if lease.sent:
                state.answers.add(state.bots[lease.host])
            else:
                release(state, lease)


def end_grace(state: PoolState, assignment: Assignment) -> None:
    """Tells the bots whose leases are revoked, for whatever cause, to kill the command at once."""
    for lease in assignment.leases:
        if lease.charge is Charge.ROOM and lease.revocation and not lease.revocation.force:
            forced = Revocation(force=True)
            forced.MergeFrom(lease.revocation)
            lease.revocation, lease.revocation_sent = forced, False
            state.answers.add(state.bots[lease.host])


def retime(state: PoolState, assignment: Assignment, number: int, time_limit_ms: int) -> None:
    """Changes when the scheduler expects the room back, unless a later retiming came first."""
    if number > assignment.retimings:
        assignment.retimings, assignment.time_limit_ms = number, time_limit_ms
        state.scheduler.tell(JobRetimed(assignment.reservation.job.id, time_limit_ms), state.now_ms)


def evict(state: PoolState, assignment: Assignment, eviction: Eviction) -> None:
    ending = outcome(code_pb2.ABORTED, eviction.message)
    ending.eviction.CopyFrom(eviction)
    decide(state, assignment, ending, Revocation(cause=Revocation.EVICTED, eviction=eviction))


def _evict_unready(state: PoolState, assignment: Assignment, cause: str) -> None:
    message = f"the gang did not become ready: {cause}"
    eviction = Eviction(cause=Eviction.GANG_NOT_READY, message=message)
    tries = assignment.reservation.job.backoffs + 1
    if tries <= state.core.farm.scheduler.max_backoffs:
        evict(state, assignment, eviction)
    else:
        message = f"the gang did not become ready in {tries} tries; in the last, {cause}"
        ending = outcome(code_pb2.FAILED_PRECONDITION, message)
        decide(state, assignment, ending, Revocation(cause=Revocation.EVICTED, eviction=eviction))


def time_out_gang(state: PoolState, reservation: Reservation) -> None:
    assignment = reservation.assignment
    if assignment is None or assignment.ready or assignment.decided or assignment.ended:
        return
    absent = [lease for lease in assignment.leases if lease.awaited and not lease.acknowledged]
    cause = f"{format_duration(state.core.farm.scheduler.ready_timeout)} passed"
    _evict_unready(
        state, assignment, cause + (f" with no answer from {absent[0].host}" if absent else "")
    )
    for lease in absent:
        stop_polling(state, state.bots[lease.host])
        _stop_awaiting(state, lease)


def mark_ready(state: PoolState, lease: Lease) -> None:
    if not lease.assignment.ready and len(lease.assignment.leases) > 1:
        lease.assignment.ready = True


def stop_polling(state: PoolState, bot: Bot) -> None:
    """Stops giving the bot new leases, until its next update."""
    bot.polling_until_ms = None
    state.bots.mark_changed(bot)


def _reported(lease: Lease, report: bots_pb2.Lease) -> ReservationOutcome:
    if not report.HasField("result"):
        said = f": {report.status.message[:MAX_MESSAGE_LENGTH]}" if report.status.message else ""
        return outcome(code_pb2.INTERNAL, f"bot {lease.host} gave no result{said}")
    if len(report.result.value) + len(report.result.type_url) > MAX_RESULT_BYTES:
        limit = f"over the limit of {MAX_RESULT_BYTES // 2**20} MiB"
        return outcome(code_pb2.INTERNAL, f"bot {lease.host} gave a result {limit}")
    ending = ReservationOutcome(state=reservations_pb2.RESERVATION_COMPLETED, result=report.result)
    ending.status.code = report.status.code
    if message := report.status.message:
        ending.status.message = message[:MAX_MESSAGE_LENGTH]
    return ending


def complete(state: PoolState, lease: Lease, report: bots_pb2.Lease) -> None:
    assignment = lease.assignment
    if lease.awaited:
        is_alone, settled = len(assignment.leases) == 1, report.settled
        went_well = settled and is_alone and not (assignment.decided or report.status.code)
        ending = _WENT_WELL if went_well else _reported(lease, report)
        if is_alone and report.HasField("succeeded"):
            note = state.suspects.note_success if report.succeeded else state.suspects.note_failure
            note(lease.host, lease.reservation.job, state.now_ms)
        if assignment.decided:
            decided = assignment.outcome
            if decided and not decided.HasField("result") and ending.HasField("result"):
                with_result = ReservationOutcome(result=ending.result)
                with_result.MergeFrom(decided)
                assignment.outcome = with_result
        elif not is_alone and (report.ends_gang or ending.status.code):
            decide(state, assignment, ending, Revocation(cause=Revocation.GANG_ENDED))
        elif lease.rank == 0:
            assignment.outcome = ending
        _stop_awaiting(state, lease, settled=settled)
    release(state, lease, has_run=not report.refused)


def give_back(state: PoolState, lease: Lease) -> None:
    """Lets a lease ahead that was never claimed wait in the queue again, unless it is over."""
    reservation, assignment = lease.reservation, lease.assignment
    if assignment.ended or (assignment.outcome and not assignment.outcome.HasField("eviction")):
        _stop_awaiting(state, lease, settled=assignment.outcome == cancelled())
        release(state, lease)
        return
    del state.bots[lease.host].leases[reservation.job.id]
    if lease.is_waiting:
        lines.leave(state, lease)
        state.scheduler.tell(JobReturned(reservation.job.id), state.now_ms)
    else:
        _vacate(state, lease, finished=False)
        state.scheduler.tell(JobAdded(reservation.job), state.now_ms)
    reservation.assignment = None
    reservation.note_change()
    state.reservations.deadlines.disarm(reservation)
    if reservation.timeouts:
        state.reservations.deadlines.arm(reservation, state.now_ms)


def abandon(state: PoolState, lease: Lease, cause: str) -> None:
    """Stops waiting for a lease. Its room stays taken until the bot shows that it is free."""
    assignment = lease.assignment
    if lease.awaited and not assignment.decided:
        if len(assignment.leases) > 1 and not assignment.ready:
            _evict_unready(state, assignment, cause)
        else:
            lost = outcome(code_pb2.ABORTED, cause)
            if lease.is_waiting:
                lost.status.details.add().Pack(Revocation(cause=Revocation.TAKEN_BACK))
            decide(state, assignment, lost, Revocation(cause=Revocation.PEER_LOST))
        lease.revocation = Revocation(cause=Revocation.ABANDONED)
    _stop_awaiting(state, lease)


def lose(state: PoolState, lease: Lease, cause: str, *, may_still_run: bool) -> None:
    """Gives up a lease because its bot's session has ended. Those behind it must go first."""
    abandon(state, lease, cause)
    assignment, bot = lease.assignment, state.bots[lease.host]
    reservation_id = lease.reservation.job.id
    has_room = lease.charge is Charge.ROOM and not lease.is_waiting
    if may_still_run and has_room and state.core.is_capped(reservation_id):
        # The scheduler is told nothing, so the share stays charged though its host is removed.
        # That covers whichever lease of its line the bot has got to.
        if lease.line:
            lines.leave(state, lease)
        lease.charge = Charge.CAPS
        bot.lost_leases[reservation_id] = bot.leases.pop(reservation_id)
        assignment.charged_until_ms = state.now_ms + ms(state.settings.licence_hold)
        arm(state, assignment)
    else:
        release(state, lease)


def _stop_awaiting(state: PoolState, lease: Lease, *, settled: bool = False) -> None:
    if not lease.awaited:
        return
    assignment = lease.assignment
    lease.awaited = False
    assignment.awaited -= 1
    assignment.settled &= settled
    if assignment.awaited:
        return
    state.reservations.gang_deadlines.disarm(lease.reservation)
    if assignment.settled and not assignment.decided:
        state.reservations.record_settled(lease.reservation)
    else:
        assert assignment.outcome is not None
        ending = assignment.outcome.SerializeToString() + forms_of(assignment.allocation).outcome
        state.reservations.record_end(lease.reservation, ending, reconcile=not assignment.settled)


def release(state: PoolState, lease: Lease, *, has_run: bool = True) -> None:
    """Frees what a lease uses, once its bot is known not to be running it."""
    if lease.charge is Charge.NOTHING:
        return
    _stop_awaiting(state, lease)
    reservation, assignment, bot = lease.reservation, lease.assignment, state.bots[lease.host]
    had_room = lease.charge is Charge.ROOM
    del (bot.leases if had_room else bot.lost_leases)[reservation.job.id]
    lease.charge = Charge.NOTHING
    assignment.charged -= 1
    if assignment.charged:
        state.scheduler.tell(MemberEnded(reservation.job.id, lease.host), state.now_ms)
    else:
        ending = assignment.outcome
        finished = has_run and ending is not None and ending.status.code == code_pb2.OK
        if finished and not lease.is_waiting:
            shape, ran_ms = reservation.job.shape, state.now_ms - assignment.has_room_since_ms
            state.run_times.add(shape, ran_ms)
            if bot.takes_leases_ahead:
                state.lines.paces.add(shape, ran_ms, state.now_ms)
        _vacate(state, lease, finished=finished)
        state.reservations.forget(reservation)


def _vacate(state: PoolState, lease: Lease, *, finished: bool) -> None:
    """Ends the lease's job in the scheduler. The next in its line takes over any room it had."""
    heir = lines.leave(state, lease) if lease.line else None
    heir_id = heir.reservation.job.id if heir else ""
    state.scheduler.tell(JobEnded(lease.reservation.job.id, finished, heir_id), state.now_ms)
    if heir:
        lines.note_start(state, heir)
        if state.settings.metrics_listen:
            _observe_wait(state, heir.reservation)
