"""A running attempt's clock: its time limit, and the suspensions that stop it.

The bots enforce the limit, and the backend plans by it, so both are told of every change.
"""

import math

from slotwise.common.ids import INDEX_MASK, reservation_name
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.pushqueue.items import retime_item
from slotwise.tasks.reservations import allowed_ms
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import ToRun, seconds_of, set_time
from slotwise.v1.batch_reservations_pb2 import Retiming
from slotwise.v1.instructions_pb2 import Instruction, SetClock


def suspend(change: Change, row: ToRun, max_seconds: float | None) -> None:
    """The attempt times out if it is not resumed within `max_seconds`."""
    assert row.claims
    if not row.suspended:
        _count_suspended(change, row, 1)
        set_time(row.claims.attempt.suspend_time, change.now)
        _announce(change, row, max_seconds)


def resume(change: Change, row: ToRun) -> None:
    if row.suspended:
        end_suspension(change, row)
        _announce(change, row)


def end_suspension(change: Change, row: ToRun) -> None:
    """Notes that the task is not suspended. A bot that stops a command resumes it unasked."""
    if row.suspended:
        assert row.claims
        attempt = row.claims.attempt
        _count_suspended(change, row, -1)
        seconds = max(0, change.now - seconds_of(attempt.suspend_time))
        total_seconds = seconds_of(attempt.suspended_for) + seconds
        attempt.suspended_for.FromMilliseconds(round(total_seconds * 1000))
        attempt.ClearField("suspend_time")


def used_seconds(change: Change, row: ToRun) -> float:
    """How much of its time limit the running attempt has used."""
    assert row.claims
    attempt = row.claims.attempt
    until = seconds_of(attempt.suspend_time) if row.suspended else change.now
    return until - seconds_of(attempt.start_time) - seconds_of(attempt.suspended_for)


def set_running_limit(change: Change, row: ToRun, limit_ms: int) -> None:
    """Gives a running attempt a new limit, unless it has already run for longer than that."""
    if limit_ms != row.time_limit_ms and limit_ms / 1000 > used_seconds(change, row):
        row.time_limit_ms = limit_ms
        _announce(change, row)


def _count_suspended(change: Change, row: ToRun, step: int) -> None:
    row.suspended += step
    if row.key & INDEX_MASK:
        change.head(row).suspended += step


def _announce(change: Change, row: ToRun, max_suspension_seconds: float | None = None) -> None:
    assert row.claims and row.reservation_id
    clock = SetClock(suspended=bool(row.suspended))
    if row.time_limit_ms:
        clock.time_limit.FromMilliseconds(row.time_limit_ms)
    if max_suspension_seconds:
        clock.max_suspension.FromMilliseconds(math.ceil(max_suspension_seconds * 1000))
    change.instruct(row, Instruction(set_clock=clock))

    row.claims.retimings += 1
    name = reservation_name(row.pool, row.reservation_id)
    retiming = Retiming(name=name, number=row.claims.retimings)
    limit_ms = allowed_ms(change.spec(row).task, row.time_limit_ms)
    if limit_ms and not row.suspended:
        limit_ms += row.claims.attempt.suspended_for.ToMilliseconds()
        retiming.time_limit.FromMilliseconds(min(limit_ms, MAX_DURATION_SECONDS * 1000))
    change.items.append(
        retime_item(row.pool, row.key, row.reservation_id, retiming.SerializeToString())
    )
