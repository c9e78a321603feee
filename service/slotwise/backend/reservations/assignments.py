"""A placed reservation, from its start until all that it used is free.

Three things happen in order, often in one tick. Its outcome is *decided*, which revokes the leases
that are left. It *ends* when no lease is awaited any more. It is *released* when no bot can still
be running it.
"""

from google.rpc import code_pb2, status_pb2

from slotwise.backend.model.records import Bot, Holding, Lease, Reservation, Run
from slotwise.backend.model.validation import MAX_MESSAGE_LENGTH, MAX_RESULT_BYTES
from slotwise.backend.model.wire import placed
from slotwise.backend.state.pool import State, ms
from slotwise.common.units import format_duration
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.events import Allocation, JobEnded, MemberEnded
from slotwise.v1.scheduling_pb2 import Eviction, Revocation

Outcome = reservations_pb2.Reservation


def outcome(code: int, message: str) -> Outcome:
    return Outcome(
        state=reservations_pb2.RESERVATION_COMPLETED,
        status=status_pb2.Status(code=code, message=message),
    )


def cancelled() -> Outcome:
    ending = outcome(code_pb2.CANCELLED, "the reservation was cancelled")
    ending.state = reservations_pb2.RESERVATION_CANCELLED
    return ending


def new_run(reservation: Reservation, allocation: Allocation, started_ms: int) -> Run:
    size = len(allocation.hosts)
    reservation.reading = None
    run = reservation.run = Run(allocation, started_ms, awaited=size, holding=size)
    run.leases = [
        Lease(reservation, run, rank, share.host) for rank, share in enumerate(allocation.hosts)
    ]
    return run


def start(state: State, reservation: Reservation, allocation: Allocation) -> None:
    run = new_run(reservation, allocation, state.now_ms)
    ack_by_ms = state.awake_ms + ms(state.settings.ack_timeout)
    for lease in run.leases:
        bot = state.bots[lease.host]
        bot.leases[reservation.job.id] = lease
        lease.unreported_since_ms = state.awake_ms
        state.to_answer[bot] = None
        state.bot_deadlines.arm(bot, ack_by_ms)
    if reservation.timeouts:
        state.reservation_deadlines.disarm(reservation)
        arm(state, reservation, run)
    if len(run.leases) > 1:
        ready_by_ms = state.awake_ms + ms(state.core.farm.scheduler.ready_timeout)
        state.gang_deadlines.arm(reservation, ready_by_ms)
    state.save(reservation)


def _end_by_ms(reservation: Reservation, run: Run) -> int | None:
    timeouts = reservation.timeouts
    if timeouts is None or run.ended:
        return None
    if timeouts.execution_ms is None:
        return timeouts.end_by_ms
    ran_out_ms = run.started_ms + timeouts.execution_ms
    return ran_out_ms if timeouts.end_by_ms is None else min(ran_out_ms, timeouts.end_by_ms)


def arm(state: State, reservation: Reservation, run: Run) -> None:
    for due_ms in (_end_by_ms(reservation, run), run.hold_until_ms or None):
        if due_ms is not None:
            state.reservation_deadlines.arm(reservation, due_ms)


def review(state: State, reservation: Reservation, run: Run) -> None:
    """Acts on a placed reservation's timeouts that have run out."""
    end_by_ms = _end_by_ms(reservation, run)
    if end_by_ms is not None and end_by_ms <= state.now_ms:
        late = outcome(code_pb2.DEADLINE_EXCEEDED, "it ran past its execution or expiry time")
        decide(state, run, late, Revocation(cause=Revocation.ABANDONED))
        for lease in run.leases:
            _stop_awaiting(state, lease)
    if 0 < run.hold_until_ms <= state.now_ms:
        run.hold_until_ms = 0
        for lease in run.leases:
            if lease.holding is Holding.CAPS:
                release(state, lease)
    if run.holding:
        arm(state, reservation, run)


def decide(state: State, run: Run, ending: Outcome, revocation: Revocation) -> None:
    """Makes the outcome final and revokes the leases. Only the first call has any effect."""
    if run.decided:
        return
    run.decided, run.outcome = True, ending
    state.save(run.leases[0].reservation)
    for lease in run.leases:
        if lease.holding is Holding.ROOM:
            lease.revocation = revocation
            if lease.sent:
                state.to_answer[state.bots[lease.host]] = None
            else:
                release(state, lease)


def end_grace(state: State, run: Run) -> None:
    """Tells the bots whose leases are revoked, for whatever cause, to kill the command at once."""
    for lease in run.leases:
        if lease.holding is Holding.ROOM and lease.revocation and not lease.revocation.force:
            forced = Revocation(force=True)
            forced.MergeFrom(lease.revocation)
            lease.revocation, lease.revocation_sent = forced, False
            state.to_answer[state.bots[lease.host]] = None
            state.save(lease.reservation)


def evict(state: State, run: Run, eviction: Eviction) -> None:
    ending = outcome(code_pb2.ABORTED, eviction.message)
    ending.eviction.CopyFrom(eviction)
    decide(state, run, ending, Revocation(cause=Revocation.EVICTED, eviction=eviction))


def _evict_unready(state: State, run: Run, cause: str) -> None:
    message = f"the gang did not become ready: {cause}"
    eviction = Eviction(cause=Eviction.GANG_NOT_READY, message=message)
    tries = run.leases[0].reservation.job.backoffs + 1
    if tries <= state.core.farm.scheduler.max_backoffs:
        evict(state, run, eviction)
    else:
        message = f"the gang did not become ready in {tries} tries; in the last, {cause}"
        ending = outcome(code_pb2.FAILED_PRECONDITION, message)
        decide(state, run, ending, Revocation(cause=Revocation.EVICTED, eviction=eviction))


def time_out_gang(state: State, reservation: Reservation) -> None:
    run = reservation.run
    if run is None or run.ready or run.decided or run.ended:
        return
    absent = [lease for lease in run.leases if lease.awaited and not lease.acknowledged]
    cause = f"{format_duration(state.core.farm.scheduler.ready_timeout)} passed"
    _evict_unready(state, run, cause + (f" with no answer from {absent[0].host}" if absent else ""))
    for lease in absent:
        stop_polling(state, state.bots[lease.host])
        _stop_awaiting(state, lease)


def mark_ready(state: State, lease: Lease) -> None:
    if not lease.run.ready and len(lease.run.leases) > 1:
        lease.run.ready = True
        state.save(lease.reservation)


def stop_polling(state: State, bot: Bot) -> None:
    """Stops giving the bot new leases, until its next update."""
    bot.polling_until_ms = None
    state.changed_hosts[bot] = None


def _reported(lease: Lease, report: bots_pb2.Lease) -> Outcome:
    if not report.HasField("result"):
        said = f": {report.status.message[:MAX_MESSAGE_LENGTH]}" if report.status.message else ""
        return outcome(code_pb2.INTERNAL, f"bot {lease.host} gave no result{said}")
    if len(report.result.value) + len(report.result.type_url) > MAX_RESULT_BYTES:
        limit = f"over the limit of {MAX_RESULT_BYTES // 2**20} MiB"
        return outcome(code_pb2.INTERNAL, f"bot {lease.host} gave a result {limit}")
    ending = Outcome(state=reservations_pb2.RESERVATION_COMPLETED, result=report.result)
    ending.status.code = report.status.code
    if message := report.status.message:
        ending.status.message = message[:MAX_MESSAGE_LENGTH]
    return ending


def complete(state: State, lease: Lease, report: bots_pb2.Lease) -> None:
    run = lease.run
    if lease.awaited:
        ending = _reported(lease, report)
        if run.decided:
            if run.outcome and not run.outcome.HasField("result") and ending.HasField("result"):
                run.outcome.result.CopyFrom(ending.result)
        elif len(run.leases) > 1 and (report.ends_gang or ending.status.code):
            decide(state, run, ending, Revocation(cause=Revocation.GANG_ENDED))
        elif lease.rank == 0:
            run.outcome = ending
        _stop_awaiting(state, lease, settled=report.settled)
    release(state, lease)


def abandon(state: State, lease: Lease, cause: str) -> None:
    """Stops waiting for a lease. Its room stays taken until the bot shows that it is free."""
    run = lease.run
    if lease.awaited and not run.decided:
        if len(run.leases) > 1 and not run.ready:
            _evict_unready(state, run, cause)
        else:
            lost = outcome(code_pb2.ABORTED, cause)
            decide(state, run, lost, Revocation(cause=Revocation.PEER_LOST))
        lease.revocation = Revocation(cause=Revocation.ABANDONED)
    _stop_awaiting(state, lease)


def lose(state: State, lease: Lease, cause: str, *, may_still_run: bool) -> None:
    """Gives up a lease because its bot's session has ended."""
    abandon(state, lease, cause)
    run, bot = lease.run, state.bots[lease.host]
    reservation_id = lease.reservation.job.id
    if may_still_run and lease.holding is Holding.ROOM and state.core.is_capped(reservation_id):
        # The scheduler is told nothing, so the share stays charged though its host is removed.
        lease.holding = Holding.CAPS
        bot.lost_leases[reservation_id] = bot.leases.pop(reservation_id)
        run.hold_until_ms = state.now_ms + ms(state.settings.licence_hold)
        arm(state, lease.reservation, run)
        state.save(lease.reservation)
    else:
        release(state, lease)


def _stop_awaiting(state: State, lease: Lease, *, settled: bool = False) -> None:
    if not lease.awaited:
        return
    run = lease.run
    lease.awaited = False
    run.awaited -= 1
    run.settled &= settled
    state.save(lease.reservation)
    if run.ended:
        assert run.outcome is not None
        ending = run.outcome.SerializeToString() + placed(run.allocation).outcome
        state.record_end(lease.reservation, ending, reconcile=not run.settled)
        state.gang_deadlines.disarm(lease.reservation)


def release(state: State, lease: Lease) -> None:
    """Frees what a lease uses, once its bot is known not to be running it."""
    if lease.holding is Holding.NOTHING:
        return
    _stop_awaiting(state, lease)
    reservation, run, bot = lease.reservation, lease.run, state.bots[lease.host]
    held_room = lease.holding is Holding.ROOM
    del (bot.leases if held_room else bot.lost_leases)[reservation.job.id]
    lease.holding = Holding.NOTHING
    run.holding -= 1
    if run.holding:
        state.tell(MemberEnded(reservation.job.id, lease.host))
        state.save(reservation)
    else:
        finished = run.outcome is not None and run.outcome.status.code == code_pb2.OK
        state.tell(JobEnded(reservation.job.id, finished))
        state.forget(reservation)
