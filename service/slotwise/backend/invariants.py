"""What must hold of the backend's tables at every moment, for `slotwise check`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from slotwise.backend.leader import loading
from slotwise.backend.model.records import Assignment, Bot, Charge, Lease, Reservation
from slotwise.backend.store import audit
from slotwise.backend.store.changes import RECONFIGURED, ValueKind
from slotwise.common.units import PARTS_PER_GPU, from_count, to_count
from slotwise.db.database import Database
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Snapshot

MAX_VIOLATIONS = 100
"""The most violations that are listed for each invariant."""


@dataclass(slots=True)
class _StoredPool:
    bots: dict[str, Bot]
    placed: list[tuple[Reservation, Assignment]]
    snapshot: Snapshot
    """The scheduler's view of the pool, without the pending reservations."""
    reconfigured_ms: int
    ended_but_live: set[str]
    recording_gaps: list[int]

    def leases(self, charge: Charge = Charge.ROOM) -> Iterator[tuple[str, Lease]]:
        for reservation, assignment in self.placed:
            for one in assignment.leases:
                if one.charge is charge and not one.is_waiting:
                    yield reservation.job.id, one


def _leases_have_sessions(pool: _StoredPool) -> Iterator[str]:
    for name, lease in pool.leases():
        if lease.host not in pool.bots or pool.bots[lease.host].session is None:
            yield f"{name} has a lease on {lease.host}, which has no session"


def _hosts_fit_their_leases(pool: _StoredPool) -> Iterator[str]:
    used: Counter[tuple[str, str]] = Counter()
    grown = set()
    for _, lease in pool.leases():
        for resource, amount in lease.assignment.allocation.hosts[lease.rank].records:
            used[lease.host, resource] += to_count(resource, amount)
            if lease.assignment.started_ms > pool.reconfigured_ms:
                grown.add((lease.host, resource))
    for host, resource in sorted(grown):
        total = pool.bots[host].host.resources.get(resource, 0) if host in pool.bots else 0
        if (leased := from_count(resource, used[host, resource])) > total:
            yield f"{host} has {total} {resource}, and {leased} are leased"


def _devices_are_leased_once(pool: _StoredPool) -> Iterator[str]:
    """Shares of a GPU may be leased side by side, while they add up to no more than the whole."""
    holders = defaultdict(list)
    parts: Counter[str] = Counter()
    for name, lease in pool.leases():
        share = lease.assignment.allocation.hosts[lease.rank]
        for resource, numbers in share.devices:
            for number in numbers:
                device = f"{resource} {number} of {lease.host}"
                holders[device].append(name)
                parts[device] += round(min(dict(share.records).get(resource, 1), 1) * PARTS_PER_GPU)
    for device, names in holders.items():
        if parts[device] > PARTS_PER_GPU:
            yield f"{device} is leased to {' and '.join(sorted(names))}"


def _leases_ahead_match_their_room(pool: _StoredPool) -> Iterator[str]:
    for name, first in pool.leases():
        for lease in first.line.leases[1:] if first.line else ():
            if lease.assignment.allocation != first.assignment.allocation:
                yield f"{lease.reservation.job.id} is behind {name}, and has another placement"


def _caps(snapshot: Snapshot) -> dict[str, tuple[float, float]]:
    """The use and the cap of each shared resource, limit and quota."""
    core = Core.restore(snapshot)
    caps: dict[str, tuple[float, float]] = {
        f"shared {one.resource}": (one.used, one.total) for one in core.shared()
    }
    for limit in core.limits():
        subject = f" for {limit.subject}" if limit.subject else ""
        caps[f"limit {limit.name} on {limit.resource}{subject}"] = (limit.used, limit.cap)
    for queue in core.queues(0):
        for resource, borrowed in queue.borrowed.items():
            most = snapshot.farm.queues[queue.name].borrow.get(resource) if queue.parent else 0
            if most is not None:
                used = queue.used.get(resource, 0)
                caps[f"quota of {queue.name} on {resource}"] = (
                    used,
                    round(used - borrowed + most, 3),
                )
    return caps


def _caps_hold(pool: _StoredPool) -> Iterator[str]:
    """Finds use above a cap. Lowering a cap stops nothing, so only use added since then counts."""
    older = tuple(
        assignment
        for assignment in pool.snapshot.running
        if assignment.started_at_ms <= pool.reconfigured_ms
    )
    before = _caps(replace(pool.snapshot, running=older))
    for name, (used, cap) in _caps(pool.snapshot).items():
        if used > max(cap, before.get(name, (0, 0))[0]):
            yield f"{name}: {used} in use, of {cap}"


def _charges_will_end(pool: _StoredPool) -> Iterator[str]:
    for reservation, assignment in pool.placed:
        if not assignment.charged:
            yield f"{reservation.job.id} is stored as running, and has no lease"
    for name, lease in pool.leases(Charge.CAPS):
        if not lease.assignment.charged_until_ms:
            yield f"{name} is held for the lost bot {lease.host} with no end"


def _ends_are_final(pool: _StoredPool) -> Iterator[str]:
    lingering = {reservation.job.id for reservation, assignment in pool.placed if assignment.ended}
    for name in sorted(pool.ended_but_live - lingering):
        yield f"{name} has ended, and is still queued or running"


def _recording_is_whole(pool: _StoredPool) -> Iterator[str]:
    for position in pool.recording_gaps:
        yield f"bytes are missing before position {position}"


_INVARIANTS: dict[str, Callable[[_StoredPool], Iterator[str]]] = {
    "every lease has a session": _leases_have_sessions,
    "no host is over-committed": _hosts_fit_their_leases,
    "no device is leased twice": _devices_are_leased_once,
    "a lease ahead has the room of the one before": _leases_ahead_match_their_room,
    "no licence, limit or quota is over-committed": _caps_hold,
    "all that is held will be freed": _charges_will_end,
    "an ended reservation is not live": _ends_are_final,
    "the recording has no gap": _recording_is_whole,
}


def _restore_pool(rows: audit.AuditedRows) -> _StoredPool:
    bots = list(map(loading.restore_bot, rows.bots))
    placed = list(map(loading.restore_reservation, rows.placed))
    loading.restore_lines({one.job.id: one for one in placed})
    values = loading.restore_values(rows.values)
    return _StoredPool(
        bots={bot.name: bot for bot in bots},
        placed=[(one, one.assignment) for one in placed if one.assignment],
        snapshot=loading.snapshot_of(rows.farm_text, placed, bots, values),
        reconfigured_ms=values[ValueKind.MARK].get(RECONFIGURED, 0),
        ended_but_live=rows.ended_but_live,
        recording_gaps=rows.recording_gaps,
    )


async def check(database: Database) -> dict[str, list[str]]:
    """Each invariant's violations, from one snapshot. An empty list means that it holds."""
    pools = {name: _restore_pool(rows) for name, rows in (await audit.read_pools(database)).items()}
    return {
        invariant: [
            f"pool {name}: {violation}" for name, pool in pools.items() for violation in test(pool)
        ][:MAX_VIOLATIONS]
        for invariant, test in _INVARIANTS.items()
    }
