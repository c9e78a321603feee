"""Where each group waits, and what wakes it."""

import math

from slotwise.scheduler.placement.demand import Demand, demand_of, own_quota_for
from slotwise.scheduler.placement.diagnosis import Obstacle, Prospect, Until
from slotwise.scheduler.placement.gauges import SlotsElsewhere, Supply, ThrottleLeft
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.plugins.plugin_set import PluginSet
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.index import WaitIndex
from slotwise.scheduler.queues.queue import ClusterQueue, Group

FEW_GROUPS = 32
"""While no more wait, each is tried again as soon as its reason ends, so that its reason follows
the farm. Past that, a group sleeps until all that it needs is there at once."""


class Waiting:
    """The places where groups wait.

    An *active* group is tried in the next cycle. One in the `index` is tried when its demand is
    met, and if it is also among its queue's *leaders*, when a cycle seeks the job that books. A
    *dormant* one is tried when the farm changes, and until then costs nothing.
    """

    def __init__(self, pool: Pool, plugins: PluginSet) -> None:
        self._pool, self._plugins = pool, plugins
        self.index = WaitIndex(pool)
        self.with_active: set[ClusterQueue] = set()
        self.with_leaders: set[ClusterQueue] = set()
        self.restless: dict[ClusterQueue, set[Group]] = {}
        """By queue, the groups that a start could wake, as they select a scarcity."""
        self._until_layout: dict[Group, None] = {}
        self._until_resize: dict[Group, None] = {}
        self._layout, self._resizes = pool.table.layout, pool.changes.resizes

    def activate(self, group: Group) -> None:
        if group.is_parked:
            self.remove(group)
        group.queue.active.add(group)
        group.queue.untold[group] = None
        self.with_active.add(group.queue)

    def remove(self, group: Group) -> None:
        self.set_aside(group)
        if group.is_parked:
            self._forget(group)

    def _forget(self, group: Group) -> None:
        group.is_parked, group.indexed = False, None
        self.index.remove(group)
        self._until_layout.pop(group, None)
        self._until_resize.pop(group, None)
        if restless := self.restless.get(group.queue):
            restless.discard(group)
            if not restless:
                del self.restless[group.queue]

    def set_aside(self, group: Group) -> None:
        """Takes a group out of sight. `park` or `activate` must follow."""
        queue = group.queue
        if group in queue.active.groups:
            queue.active.discard(group)
            queue.untold.pop(group, None)
            if not queue.active.groups:
                self.with_active.discard(queue)
        elif group in queue.leaders.groups:
            queue.leaders.discard(group)
            if not queue.leaders.groups:
                self.with_leaders.discard(queue)
        if group.rows:
            self.index.hide(group)

    def touch(self, group: Group) -> None:
        """Notes that the group's oldest job, and so its place in line, may have changed."""
        queue = group.queue
        if group in queue.active.groups:
            queue.active.add(group)
        elif group in queue.leaders.groups:
            queue.leaders.add(group)
        if group.rows:
            queue.moved[group] = None

    def wake_dormant(self) -> None:
        pool = self._pool
        if self._resizes != pool.changes.resizes:
            woken = list(self._until_resize)
            if self._layout != pool.table.layout:
                woken += self._until_layout
            self._layout, self._resizes = pool.table.layout, pool.changes.resizes
            for group in woken:
                self.activate(group)

    def any_awake(self) -> bool:
        """Whether a group may be worth a try. With many, a sure answer costs more than the try."""
        index = self.index
        if self.with_active or not index.any_hopeful():
            return bool(self.with_active)
        return len(index.groups) > FEW_GROUPS or bool(index.fitting().size)

    def tell_again_with_new_hosts(self, group: Group) -> None:
        """Notes that an untried group's reason holds only for the present hosts."""
        group.is_parked = True
        self._until_layout[group] = None

    def park(self, group: Group, obstacle: Obstacle, *, few: bool) -> None:
        """Puts away a group that has failed its try, and been set aside."""
        queue, until = group.queue, obstacle.until
        blocks = queue.config.strategy == "strict" and obstacle.prospect > Prospect.SIDELINED
        if until is Until.NEXT_CYCLE or blocks or (few and until is Until.BOOKING_MOVES):
            queue.active.add(group)  # Any rows that it has stay out of sight.
            self.with_active.add(queue)
            return
        if until in (Until.LAYOUT, Until.RESIZE):
            self._forget(group)
            group.is_parked = True
            (self._until_layout if until is Until.LAYOUT else self._until_resize)[group] = None
            return
        self._index(group, until, few=few)
        leads = obstacle.prospect >= Prospect.UNSURE
        books = queue.config.strategy != "best_effort"
        hopeful = until in (Until.DEMAND, Until.BOOKING_MOVES)
        self.index.show(group, capped=books and not leads, hopeful=hopeful)
        if books and leads:
            queue.leaders.add(group)
            self.with_leaders.add(queue)

    def _index(self, group: Group, until: Until, *, few: bool) -> None:
        """Gives the group the rows that it should have now, unless it has them."""
        key, whole = group.key, False
        avoided: tuple[str, ...] = ()
        if until is Until.THROTTLE:
            demands = [Demand([(ThrottleLeft(key.array, key.throttle), 1)])]
        elif few:
            supply = Supply(self._pool, [self._pool.ledger])
            demands = [each.first_unmet(supply) or Demand() for each in self._demands(group)]
        else:
            demands, whole = self._demands(group), True
            if avoided := self._avoided(group):
                demands = [
                    demand._replace(room=[*demand.room, (SlotsElsewhere(avoided), option.slots)])
                    for demand, option in zip(demands, group.need.options, strict=True)
                ]
        if demands is group.indexed or (demands == group.indexed and not whole):
            return
        if group.is_parked:
            self._forget(group)
        group.is_parked, group.indexed = True, demands
        if avoided:
            self._until_resize[group] = None  # It may then avoid fewer hosts.
        if whole and any(demand.scarcity for demand in demands):
            self.restless.setdefault(group.queue, set()).add(group)
        reclaims = group.queue.config.reclaim
        own_quota = own_quota_for(group.account, group.need) if reclaims else ()
        limit_ms = (key.shape.time_limit_ms or math.inf) if whole else 0
        self.index.add(group, demands, own_quota, limit_ms)

    def _avoided(self, group: Group) -> tuple[str, ...]:
        """The hosts that the group keeps off until the farm next changes."""
        table, shape, plugins = self._pool.table, group.key.shape, self._plugins
        if not (shape.avoid or table.set_aside) or plugins.vetoes or plugins.splits_its_own_way:
            return ()
        search = Search(shape, self._pool.room(group.account), plugins)
        columns = (~search.unavoided(group.need)).nonzero()[0]
        return tuple(table.names[at] for at in columns.tolist())

    def _demands(self, group: Group) -> list[Demand]:
        if group.demands is None:
            key, any_split = group.key, self._plugins.splits_its_own_way
            throttle = [(ThrottleLeft(key.array, key.throttle), 1)] if key.throttle else []
            found = (
                demand_of(self._pool, group.account, option, any_split=any_split)
                for option in group.need.options
            )
            # Only a fixed order can tell whether a group that a start wakes has had its turn.
            group.demands = [
                Demand([*throttle, *caps], room, scarcity if group.queue.is_fifo else ())
                for caps, room, scarcity in found
            ]
        return group.demands
