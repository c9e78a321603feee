"""Leases ahead: when busy bots are offered them, and when they are taken back."""

from slotwise.backend.model.records import Bot, Lease, Line, Reservation
from slotwise.backend.reservations import assignments, lines
from slotwise.backend.state.pool import PoolState
from slotwise.scheduler.events import Job, JobsLinedUp

MAX_DEPTH = 16
"""The most leases ahead in one room."""
MAX_PER_BOT = 1024
"""The most leases ahead of like tasks on one bot, since each of its updates lists them all."""


def review(state: PoolState) -> None:
    """Takes back the leases ahead whose room the scheduler would no longer give them."""
    for like in list(state.lines.by_kind.values()):
        verdicts: dict[str, bool] = {}
        for line in list(like):
            first = line.leases[0]
            if first.host not in verdicts:
                found = state.core.followers(first.reservation.job.id, 0, state.now_ms)
                verdicts[first.host] = found is not None
            if verdicts[first.host]:
                # What is particular to a host changes only with its bot or the farm file.
                break
            lines.close(state, line)


def close_lines_of(state: PoolState, bot: Bot) -> None:
    for lease in bot.leases.values():
        if lease.line and lease.line.is_open:
            lines.close(state, lease.line)


def fill(state: PoolState) -> None:
    """Offers leases ahead to the bots that are running out of them."""
    bots, state.lines.to_fill = state.lines.to_fill, {}
    if not (state.core.has_pending and state.lines.paces.any_short(state.now_ms)):
        return
    for bot in bots:
        rooms: dict[object, list[Lease]] = {}
        for lease in bot.leases.values() if bot.accepting else ():
            if not lease.is_waiting and _may_be_followed(state, lease):
                kind = lease.line.kind if lease.line else _kind_of(lease)
                rooms.setdefault(kind, []).append(lease)
        for kind, firsts in rooms.items():
            _fill_rooms(state, kind, firsts)


def _kind_of(lease: Lease) -> object:
    """What the rooms that the same jobs could take over have in common."""
    job, allocation = lease.reservation.job, lease.assignment.allocation
    array = (job.array, job.throttle) if job.throttle else None
    return job.shape, job.priority, array, allocation.hosts[0].records, allocation.shared


def _may_be_followed(state: PoolState, first: Lease) -> bool:
    assignment, line = first.assignment, first.line
    return (
        state.now_ms - assignment.has_room_since_ms < state.lines.paces.short_ms
        and len(assignment.leases) == 1
        and not (assignment.decided or assignment.retimings)
        and (line is None or line.is_open)
    )


def _length(first: Lease) -> int:
    return len(first.line.leases) - 1 if first.line else 0


def _fill_rooms(state: PoolState, kind: object, firsts: list[Lease]) -> None:
    job, now_ms = firsts[0].reservation.job, state.now_ms
    mean_ms = state.lines.paces.mean_ms(job.shape, now_ms)
    if mean_ms is None:
        return
    # A line is to last a quarter of the time that its leases may wait.
    depth = int(state.lines.claim_within_ms / 4 / max(1, mean_ms))
    depth = min(max(1, depth), MAX_DEPTH, MAX_PER_BOT // len(firsts))
    lengths = list(map(_length, firsts))
    if min(lengths) > (depth - 1) // 2:
        return
    # Each round gives one to every room that is short, so that older jobs start sooner.
    places = [
        first
        for level in range(min(lengths), depth)
        for first, length in zip(firsts, lengths, strict=True)
        if length <= level
    ]
    jobs = state.core.followers(job.id, len(places), now_ms) or ()
    offered = []
    for first, follower in zip(places, jobs, strict=False):
        if not (reservation := _if_patient(state, follower)):
            break
        if first.line is None:
            first.line = Line(kind, [first])
            state.lines.open(first.line)
        assignments.offer_ahead(state, reservation, first.line)
        offered.append(follower.id)
    if offered:
        assignments.await_answer(state, state.bots[firsts[0].host])
        state.scheduler.tell(JobsLinedUp(tuple(offered)), now_ms)


def _if_patient(state: PoolState, job: Job) -> Reservation | None:
    """The job's reservation, unless it could expire in a line."""
    reservation = state.reservations[job.id]
    start_by_ms = reservation.timeouts.start_by_ms if reservation.timeouts else None
    if start_by_ms is not None and start_by_ms <= state.now_ms + state.lines.claim_within_ms:
        return None
    return reservation
