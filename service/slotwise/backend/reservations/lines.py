"""How a room passes along a line of leases, and how leases ahead are taken back.

Only the first lease of a line is charged. The room is free again only when the line is empty, and
a lease that may have reached its bot leaves only on the bot's word, so no room is given out twice.
"""

from slotwise.backend.model.records import Lease, Line
from slotwise.backend.state.pool import PoolState
from slotwise.scheduler.events import JobRetimed


def close(state: PoolState, line: Line, *, first_too: bool = False) -> None:
    """Takes back all the line's leases that wait unclaimed. It gets no more."""
    state.lines.close(line)
    for lease in line.leases[0 if first_too else 1 :]:
        if not (lease.acknowledged or lease.taken_back):
            lease.taken_back = True
            state.answers.add(state.bots[lease.host])


def close_all(state: PoolState) -> None:
    for like in list(state.lines.by_kind.values()):
        for line in list(like):
            close(state, line)


def leave(state: PoolState, lease: Lease) -> Lease | None:
    """Takes a lease out of its line, and returns the one that takes over its room, if any."""
    line = lease.line
    assert line is not None
    position = line.leases.index(lease)
    del line.leases[position]
    lease.line = None
    if position or not (line.leases and lease.assignment.ended):
        close(state, line, first_too=not position)
    if position == len(line.leases):
        return None
    if position:
        line.leases[position].assignment.behind = line.leases[position - 1].reservation.job.id
    return None if position else line.leases[0]


def note_start(state: PoolState, heir: Lease) -> None:
    """Call once the scheduler knows that the lease has taken over its room."""
    assignment = heir.assignment
    assignment.has_room_since_ms = state.now_ms
    if assignment.retimings:
        retimed = JobRetimed(heir.reservation.job.id, assignment.time_limit_ms)
        state.scheduler.tell(retimed, state.now_ms)
