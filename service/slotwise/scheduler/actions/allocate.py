"""Whether and where a group's oldest job may start now."""

from slotwise.common.units import GPU, format_duration
from slotwise.scheduler.actions.backfill import UNKNOWN, Booking, Bookings
from slotwise.scheduler.events import Allocation, Shape
from slotwise.scheduler.model.decisions import Allowance, Reason, Why
from slotwise.scheduler.model.trace import Check
from slotwise.scheduler.placement.diagnosis import Diagnosis, Obstacle, Prospect, Until
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.api import Hosts
from slotwise.scheduler.plugins.plugin_set import PluginSet
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.queues.queue import ClusterQueue, Group

_MAX_ERROR_LENGTH = 500


class Allocator:
    """Tries jobs against the pool and one cycle's bookings. It starts nothing itself."""

    def __init__(self, pool: Pool, plugins: PluginSet, now_ms: int, queues: int) -> None:
        """`queues` is how many have pending jobs."""
        self.pool, self.plugins, self.now_ms = pool, plugins, now_ms
        self.bookings = Bookings(pool, plugins, now_ms, queues)
        packs_gpus = (
            pool.stranding.mix.kinds and GPU in pool.table.resources and not plugins.spreads
        )
        self.stranding = pool.stranding if packs_gpus else None
        self.errors: dict[str, Exception] = {}
        """What tries have raised, by job id, unless the job already waited on such an error."""

    def search(self, shape: Shape, room: Room) -> Search:
        """A search for where a job is to start."""
        search = Search(shape, room, self.plugins)
        search.stranding = self.stranding
        return search

    def diagnosis(self, group: Group) -> Diagnosis:
        return Diagnosis(self.pool, self.plugins, group.key.shape, group.need, group.account)

    def attempt(self, group: Group) -> tuple[Allocation, Room] | Obstacle:
        """Where it may start and the room it was found in, or else why it may not."""
        if obstacle := self.barred(group):
            return obstacle
        pool, shape = self.pool, group.key.shape
        room = pool.room(group.account)
        search = self.search(shape, room)
        allocation = search.place(group.need)
        if allocation is None:
            return self.diagnosis(group).obstacle(search.cut_short)
        while self.bookings.in_force:
            if due := self.bookings.outlasted_by(shape.time_limit_ms):
                room = pool.room(group.account, pool.ledger, *(each.ledger for each in due))
                beside = self.search(shape, room).place(group.need)
                if beside is None:
                    return self._reserved(group, due, allocation, room)
                allocation = beside
            if not self.bookings.enforce(group.queue):
                break
        return allocation, room

    def bind(self, group: Group, allocation: Allocation) -> Allocation:
        """The allocation with its device numbers and the plugins' annotations."""
        if not self.pool.devices.names.isdisjoint(group.need.resources):
            allocation = self.pool.devices.numbered(allocation)
        return self.plugins.bind(group.key.shape, allocation)

    def current_why(self, group: Group) -> Why | None:
        """The group's reason to wait, from a fresh search. None if it fits."""
        try:
            outcome = self.attempt(group)
            if isinstance(outcome, Obstacle):
                return outcome.why()
            self.bind(group, outcome[0])
            return None
        except Exception as error:
            return self.failure(group, error).why()

    def barred(self, group: Group) -> Obstacle | None:
        """What stops it before any search."""
        key, pool = group.key, self.pool
        if refusal := group.account.refusal:
            return Obstacle(
                refusal.reason, refusal.message.__str__, Prospect.SIDELINED, Until.LAYOUT
            )
        if group.error:
            return self.failure(group, group.error)
        if key.throttle and (running := pool.in_array[key.array]) >= key.throttle:
            message = f"array throttle: {running} of {key.throttle} running"
            if never := self.diagnosis(group).never():
                return never._replace(prospect=Prospect.SIDELINED, until=Until.THROTTLE)
            return Obstacle(
                Reason.ARRAY_THROTTLE, message.__str__, Prospect.SIDELINED, Until.THROTTLE
            )
        if self.plugins.prechecks:
            hosts = Hosts(pool.room(group.account))
            if veto := self.plugins.precheck(key.shape, hosts):
                return Obstacle(Reason.PLUGIN, veto.__str__, Prospect.HOPELESS, Until.NEXT_CYCLE)
        return None

    def failure(self, group: Group, error: Exception) -> Obstacle:
        """Turns an error into an obstacle, so that only this job fails, and only this cycle."""
        reason, text = Reason.PLUGIN, str(error)
        if not self.plugins.is_foreign(error):
            reason = Reason.INTERNAL
            text = (
                "a fault in Slotwise's scheduler, and not in this task; "
                f"the backend's log has the traceback of {type(error).__name__}: {error}"
            )
        if group.why is None or group.why.reason != reason:
            self.errors[group.head().id] = error
        return Obstacle(
            reason, lambda: text[:_MAX_ERROR_LENGTH], Prospect.SIDELINED, Until.NEXT_CYCLE
        )

    def _reserved(self, group: Group, due: list[Booking], fit: Allocation, room: Room) -> Obstacle:
        """`fit` is where it could start but for the bookings, and `room` is what they leave."""
        limit_ms = group.key.shape.time_limit_ms

        def describe() -> str:
            limit = f"a time limit of {format_duration(limit_ms / 1000)}"
            first = min(due, key=lambda booking: booking.at_ms)
            short = next((check for check in room.checks_on(fit) if not check.passed), None)
            return (
                f"it fits, but with {limit if limit_ms else 'no time limit'} "
                f"it would delay a reservation {self.describe(first)}"
                + (f"; what is reserved includes {_name_of(short)}" if short else "")
            )

        jobs = sum(
            min(room.headroom(name) // n for name, n in option.least(any_split=False).items() if n)
            for option in group.need.options
        )
        allowance = Allowance(max(0, jobs), tuple(booking.job.id for booking in due))
        return Obstacle(
            Reason.RESERVED, describe, Prospect.LACKS_ROOM, Until.BOOKING_MOVES, allowance
        )

    def describe(self, booking: Booking) -> str:
        first, *others = booking.allocation.hosts
        where = f"{first.host} and {len(others)} more" if others else first.host
        when = f"due in {format_duration((booking.at_ms - self.now_ms) / 1000)}"
        if booking.at_ms == UNKNOWN:
            when = "due when tasks with no time limit end"
        slots = booking.allocation.slots
        return f"of {slots} slot{'s' if slots > 1 else ''} on {where}, {when}"

    def why_untried(self, group: Group, why: Why) -> Why:
        """The reason of a job whose turn does not come: `why`, unless it could never start."""
        try:
            never = self.diagnosis(group).never()
            return group.account.refusal or (never.why() if never else why)
        except Exception as error:
            return self.failure(group, error).why()

    def why_alone(self, group: Group) -> Why:
        """The reason of a job that waits for its victims, its backoff or its begin time."""
        job = group.head()
        if job.id in self.pool.earmarks:
            victims = sum(run.evicted_for == job.id for run in self.pool.victims.exiting.values())
            message = f"its room is held while {victims or 'other'} evicted task(s) exit"
            return Why(Reason.AWAITING_EVICTION, message)
        left = format_duration(max(0, job.not_before_ms - self.now_ms) / 1000)
        if not job.backoffs:
            return self.why_untried(group, Why(Reason.BEGIN_TIME, f"its begin time is in {left}"))
        message = f"its gang was not ready in time; backoff {job.backoffs} ends in {left}"
        return self.why_untried(group, Why(Reason.BACKOFF, message))


def _name_of(check: Check) -> str:
    if check.kind == "shared":
        return f"the shared resource {check.resource}"
    return f"the {check.resource} of {check.kind} {check.name}"


def behind(queue: ClusterQueue) -> Why:
    return Why(Reason.BEHIND, f"queue {queue.name} is strict, and a task ahead can't start yet")
