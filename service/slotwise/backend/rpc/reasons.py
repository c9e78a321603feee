"""The present reason why a task has not started, whether or not the scheduler has placed it."""

import time
from collections.abc import Iterable, Iterator

from slotwise.backend.model.records import Assignment, Charge
from slotwise.backend.state.pool import PoolState
from slotwise.common.units import format_duration
from slotwise.scheduler.model.decisions import GroupKey, Reason
from slotwise.server.tokens import Caller
from slotwise.v1.pools_pb2 import Explanation
from slotwise.v1.scheduling_pb2 import PendingReason

_BOTS_NAMED = 5
_FRESH_SECONDS = 0.05
"""The leader spends at most about this much of each second on fresh reasons for listings."""
_NEXT = PendingReason(reason="NEXT", message="it fits, and starts when its turn comes")


class ReasonLister:
    """The source of reasons for listings: fresh ones within its budget, then the last known."""

    def __init__(self) -> None:
        self._second = 0
        self._spent_seconds = 0.0

    def of(
        self, state: PoolState, ids: Iterable[str], caller: Caller
    ) -> Iterator[tuple[str, PendingReason]]:
        by_group: dict[GroupKey, PendingReason | None] = {}
        for one in ids:
            if group := state.core.group_of(one):
                if group not in by_group:
                    by_group[group] = self._queued_reason(state, one, caller)
                reason = by_group[group]
            else:
                reason = placed_reason(state, one)
            if reason:
                yield one, reason

    def _queued_reason(
        self, state: PoolState, reservation_id: str, caller: Caller
    ) -> PendingReason | None:
        start = time.monotonic()
        if int(start) != self._second:
            self._second, self._spent_seconds = int(start), 0.0
        core = state.core
        is_fresh = self._spent_seconds < _FRESH_SECONDS and core.is_quick_to_explain()
        why = (
            core.fresh_reason_of(reservation_id, state.now_ms)
            if is_fresh
            else core.reason_of(reservation_id)
        )
        reason = PendingReason(reason=why.reason, message=why.message) if why else None
        if reason and is_fresh:
            name_lost_bots(state, reservation_id, reason, caller)
        self._spent_seconds += time.monotonic() - start
        return reason or (_NEXT if is_fresh else None)


def name_lost_bots(
    state: PoolState, reservation_id: str, why: PendingReason | Explanation, caller: Caller
) -> None:
    """Adds the lost or offline bots behind a wait. The scheduler knows only those online."""
    shape = state.reservations[reservation_id].job.shape
    causes = []
    if why.reason == Reason.NO_HOST_MATCHES and (shape.constraints or shape.host):
        causes = [
            f"the bot {bot.name}, which has the dimensions that it asks for, is offline"
            for bot in state.matcher.offline(shape)
        ]
    elif lost := {key: bot for bot in state.bots.values() for key in bot.lost_leases}:
        found = state.core.explain(reservation_id, state.now_ms)
        causes = [
            f"task {job.task or job.id} lost its bot {lost[job.id].name}, and counts until that "
            "bot rejoins or SLOTWISE_LICENCE_HOLD has passed"
            for job in (holder.job for holder in (found.holders if found else ()))
            if job.id in lost and caller.sees(job.shape.namespace)
        ]
    why.message = "; ".join([*causes[:_BOTS_NAMED], why.message])


def placed_reason(state: PoolState, reservation_id: str) -> PendingReason | None:
    """Says why a placed task has not started on its hosts. Returns None if it is not placed."""
    assignment = state.reservations[reservation_id].assignment
    if assignment is None:
        return None
    if assignment.decided or assignment.ended:
        cause = assignment.outcome.status.message if assignment.outcome else ""
        hosts = [lease.host for lease in assignment.leases]
        message = f"its place on {_listed(hosts)} was given up"
        return PendingReason(reason="ASSIGNED", message=message + (f": {cause}" if cause else ""))
    if (lease := assignment.leases[0]).line and lease.is_waiting:
        before = lease.line.leases.index(lease)
        bot = _with_silence(state, lease.host)
        message = f"the bot {bot} starts it once {before} short task(s) before it have ended"
        return PendingReason(reason=Reason.LINED_UP, message=message)
    return PendingReason(reason="ASSIGNED", message=_not_started(state, assignment))


def _not_started(state: PoolState, assignment: Assignment) -> str:
    leases = [lease for lease in assignment.leases if lease.charge is Charge.ROOM]
    late = [lease.host for lease in leases if not lease.acknowledged]
    bots = [_with_silence(state, name) for name in late or [lease.host for lease in leases]]
    since = format_duration((state.now_ms - assignment.started_ms) / 1000)
    return f"it was placed {since} ago, and waits to be started by {_listed(bots)}"


def _with_silence(state: PoolState, bot_name: str) -> str:
    silent_seconds = (state.awake_ms - state.bots[bot_name].heard_ms) / 1000
    return f"{bot_name} (last heard {format_duration(silent_seconds)} ago)"


def _listed(bots: list[str]) -> str:
    more = f" and {len(bots) - _BOTS_NAMED} more" if len(bots) > _BOTS_NAMED else ""
    return f"the bot{'s' if len(bots) > 1 else ''} {', '.join(bots[:_BOTS_NAMED])}{more}"
