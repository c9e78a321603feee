"""The search for hosts for one job. It leaves every ledger as it found it."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from slotwise.common.units import GPU
from slotwise.farmfile.model import SLOTS
from slotwise.request.model import Name
from slotwise.scheduler.events import Allocation, Shape
from slotwise.scheduler.placement import ranking
from slotwise.scheduler.placement.compound import CompoundSearch, CutShortError
from slotwise.scheduler.placement.gpus import with_gpus
from slotwise.scheduler.placement.select import Evaluator, LoadClauses, selection
from slotwise.scheduler.plugins.api import Ask, Hosts, read_only
from slotwise.scheduler.plugins.plugin_set import PluginSet
from slotwise.scheduler.pool.accounts import UNLIMITED
from slotwise.scheduler.pool.hosts import Amounts, Columns, Mask, Scores
from slotwise.scheduler.pool.ledger import Ledger, TentativeCharges
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.pool.stranding import Stranding
from slotwise.scheduler.request.model import Need, Part, PlacementOption, merge

_MAX_SETS_COMPARED = 64


class Search:
    """One job's search in one room. The class attributes are switches for what-if questions."""

    least = False
    """Take the fewest slots that the job accepts, not the most that fit."""
    idle = False
    """The ledger is of an empty farm: skip the clauses that more load could make true."""
    every_host = False
    """Count the hosts that are not accepting, not from this user, avoided, or have a window."""
    windows = True
    start_ms: int | None = None
    """When the job would start, if not now."""
    allowed: Mask | None = None
    """The hosts to keep to, in place of those that the job does not avoid."""
    topology = True
    nearest_to: Ledger | None = None
    """Prefer the hosts that come nearest to having room in this ledger."""
    sparing: Ledger | None = None
    """Prefer the GPUs that are busy in this ledger, which leaves its free ones to others."""
    stranding: Stranding | None = None
    """Prefer the hosts and GPUs where the least GPU would be stranded."""
    cut_short: tuple[PlacementOption, ...] = ()
    """The options for which it found neither hosts nor a proof that there are none."""

    def __init__(self, shape: Shape, room: Room, plugins: PluginSet) -> None:
        self.shape = shape
        self.room = room
        self.plugins = plugins

    def place(self, need: Need) -> Allocation | None:
        for option in need.options:
            if allocation := self.place_option(option):
                return allocation
        return None

    def place_option(self, option: PlacementOption) -> Allocation | None:
        if len(option.parts) == 1:
            return self.place_part(option.parts[0])
        members = self.place_members(option)
        return merge(members) if members else None

    def place_members(self, option: PlacementOption) -> list[Allocation] | None:
        """Lets the members choose in order. If that fails, every other way is tried."""
        parts = option.parts
        members = self._place_in_turn(parts, [])
        if len(members) == len(parts):
            return members
        if not self._may_fit(option, parts[len(members)]):
            return None
        try:
            found = CompoundSearch(self, parts).run()
        except CutShortError:
            found = self._place_around(parts, len(members))
            if found is None:
                self.cut_short += (option,)
            return found
        if found and len(parts[-1].sizes) > 1 and not self.least:
            found[-1:] = self._place_in_turn(parts[-1:], found[:-1]) or found[-1:]
        return found

    def _may_fit(self, option: PlacementOption, failed: Part) -> bool:
        """Whether the pool's sums allow the option, and the member that failed fits alone."""
        room, least = self.room, option.least(any_split=self.plugins.splits_its_own_way)
        return (
            option.slots <= room.free_slots()
            and all(room.headroom(resource) >= amount for resource, amount in least.items())
            and self._place_slots(failed, failed.slots) is not None
        )

    def _place_around(self, parts: Sequence[Part], failed: int) -> list[Allocation] | None:
        """Lets the members before the one that failed choose again, leaving it room."""
        kept = self._place_slots(parts[failed], parts[failed].slots)
        members = self._place_in_turn(parts[:failed], [kept]) if kept else []
        if len(members) == failed:
            members += self._place_in_turn(parts[failed:], members)
        return members if len(members) == len(parts) else None

    def _place_in_turn(self, parts: Sequence[Part], beside: list[Allocation]) -> list[Allocation]:
        """Places members one after another, up to the first that fails."""
        members: list[Allocation] = []
        with TentativeCharges() as tentative:
            for member in beside:
                tentative.charge(self.room.ledgers, self.room.account, member, as_task=False)
            for part in parts:
                found = self.place_part(part)
                if found is None:
                    break
                members.append(found)
                tentative.charge(self.room.ledgers, self.room.account, found, as_task=False)
        return members

    def place_part(self, part: Part) -> Allocation | None:
        free_slots = self.room.free_slots()
        if free_slots < part.slots:
            return None
        found = self._place_slots(part, part.slots)
        if found is None or self.least:
            return found
        larger = range(part.slots, min(part.sizes.stop, free_slots + 1), part.block)[1:]
        at = len(larger) - 1
        while larger:
            if wider := self._place_slots(part, larger[at]):
                found, larger = wider, larger[at + 1 :]
            else:
                larger = larger[:at]
            at = len(larger) // 2
        return found

    def _place_slots(self, part: Part, slots: int) -> Allocation | None:
        if not self.within_pool(part, slots, part.fewest_hosts(slots)):
            return None
        eligible = self.eligible(part)
        if part.fewest_hosts(slots) == 1 and not self.plugins.splits_its_own_way:
            # The built-in plans and subsets would all come to this.
            fits = eligible
            for term in part.on_host:
                fits = fits & (self.room.usable(term.resource) >= term.total(slots))
            candidates = fits.nonzero()[0]
            if candidates.size:
                only = candidates.size == 1 and not self.plugins.places_its_own_way
                at = candidates.item() if only else self._best_host(part, slots, candidates)
                return self.tried(part, [slots], [at])
            if part.one_host or slots == part.block:
                return self.tried(part, [slots], None)
        capacity = self.capacity(part, eligible)
        if not (part.ptile or self.plugins.splits_its_own_way) and capacity.sum() < slots:
            return None
        found = self._gangs(part, slots, capacity)
        with contextlib.closing(found):
            if self.nearest_to is None:
                return next(found, None)
            readiness, column = self._readiness(part, self.nearest_to), self.room.table.column
            return max(
                itertools.islice(found, _MAX_SETS_COMPARED),
                key=lambda gang: sum(readiness[column[s.host]] * s.slots for s in gang.hosts),
                default=None,
            )

    def _best_host(self, part: Part, slots: int, candidates: Columns) -> int:
        if not (self.stranding and part.takes_gpus):
            at = ranking.best_one(candidates, self.keys(part))
            # A host with no GPU to strand would win anyway, so most jobs are spared that sum.
            if not self.stranding or self.room.free(GPU).item(at) <= 0:
                return at
        return ranking.best_one(candidates, self.keys(part, slots, candidates))

    def _gangs(
        self, part: Part, slots: int, capacity: Amounts
    ) -> Generator[Allocation, None, None]:
        """For each set of hosts in turn, the first plan that fits there."""
        member = part.member if self.topology else replace(part.member, same=(), cu=None)
        ask = Ask(self.shape, member, slots, Hosts(self.room), read_only(capacity))
        candidates = (capacity > 0).nonzero()[0]
        keys = self.keys(part, part.largest_bucket, candidates)
        for subset in self.plugins.subsets(ask, candidates):
            room_for = self._within_subset_caps(part, subset, capacity[subset])
            found = None
            with self.plugins.plans(ask, room_for) as plans:
                for plan in plans:
                    allowed = self.within_pool(part, slots, len(plan))
                    columns = _assign(plan, subset, room_for, keys) if allowed else None
                    if found := self.tried(part, plan, columns):
                        break
            if found:
                yield found

    def tried(self, part: Part, plan: Sequence[int], at: list[int] | None) -> Allocation | None:
        """Turns a plan and its hosts into an allocation. The tracer overrides it to see each."""
        return None if at is None else self.allocate(part, plan, at)

    def allocate(self, part: Part, plan: Sequence[int], at: Sequence[int]) -> Allocation:
        names = self.room.table.names
        allocation = part.allocate([names[column] for column in at], plan)
        return with_gpus(self, part, allocation) if part.takes_gpus else allocation

    def within_pool(self, part: Part, slots: int, hosts: int) -> bool:
        if not part.shared and not self.room.account.capped:
            return True
        return all(self.room.headroom(t.resource) >= t.total(slots, hosts) for t in part.terms)

    def eligible(self, part: Part) -> Mask:
        """The hosts that it may use, whether or not they have room."""
        room = self.room
        mask, rising, erratic = selection(part, room)
        clauses = rising if self.idle else rising + erratic
        if clauses and part.is_costly:
            key = ("load clauses", part.filter, self.idle)
            mask = mask & room.table.derived(key, lambda: LoadClauses(clauses)).truth(room)
        else:
            for clause in clauses:
                mask = mask & Evaluator(room).truth(clause.expression)
        if room.table.closed and not self.every_host:
            mask = mask & room.table.accepting
        if room.table.restricted and not self.every_host:
            mask = mask & room.table.taking(self.shape.user)
        if not self.every_host:
            if room.table.with_windows and self.windows:
                mask = mask & self.clear_of_windows()
            if self.shape.avoid or room.table.set_aside:
                mask = mask & self.unavoided(part.need)
        if room.account.exclusive:
            mask = mask & room.vacant()
        if room.account.by_host:
            mask = mask & room.takes_a_task()
        return self.unvetoed(part, mask) if self.plugins.places_its_own_way else mask

    def clear_of_windows(self) -> Mask:
        table = self.room.table
        start_ms = table.now_ms if self.start_ms is None else self.start_ms
        return table.calendar.clear_for(start_ms, self.shape.time_limit_ms)

    def unavoided(self, need: Need) -> Mask:
        """The hosts that are left without those on which it failed and those that are set aside.

        The answer does not depend on the load or the time, so no wait ends unnoticed by it.
        """
        if self.allowed is not None:
            return self.allowed
        if self.plugins.vetoes or self.plugins.splits_its_own_way:
            return self._find_unavoided(need)
        return self.room.table.until_change(self.shape, lambda: self._find_unavoided(need))

    def _find_unavoided(self, need: Need) -> Mask:
        """Leaves out as many of those hosts as it can, with the rest still able to hold it."""
        table, failed = self.room.table, list(self.shape.avoid)
        set_aside = table.set_aside_for(self.shape.user)
        empty = table.derived("empty ledger", lambda: Ledger(table))
        room = Room([empty], self.room.account, dict.fromkeys(self.room.shared, UNLIMITED))
        search = Search(self.shape, room, self.plugins)
        search.least, search.windows = True, False
        choices = [failed + set_aside, set_aside, failed] if failed and set_aside else []
        for avoided in filter(None, choices or [failed + set_aside]):
            others = ~table.named(avoided)
            search.allowed = others & table.calendar.staying()
            if search.place(need):
                return others
        return table.everywhere

    def unvetoed(self, part: Part, mask: Mask) -> Mask:
        """Those of the hosts that the plugins' filters pass."""
        for _, passed in self.plugins.filters(self.shape, part.member, Hosts(self.room)):
            mask = mask & passed
        return mask

    def capacity(self, part: Part, eligible: Mask) -> Amounts:
        """How many of the part's slots each host has room for."""
        capacity = None
        for resource, per_slot, per_host, per_job in part.on_host:
            free = self.room.usable(resource)
            if per_slot:
                slots = free if per_slot == 1 else free // per_slot
                capacity = slots if capacity is None else np.minimum(capacity, slots)
            else:
                eligible = eligible & (free >= per_host + per_job)
        assert capacity is not None, "every part takes slots"
        return capacity * (eligible & (capacity > 0))

    def _within_subset_caps(self, part: Part, subset: Columns, room_for: Amounts) -> Amounts:
        """Deals out what a limit on several hosts leaves, to the roomiest of them first."""
        room = self.room
        for cap in room.account.subset_caps if room.limited else ():
            term = next((term for term in part.on_host if term.resource == cap.resource), None)
            if term is None:
                continue
            left = cap.amount - room.used(cap.key) - term.per_job
            inside = room.hosts_of(cap)[subset].nonzero()[0]
            for at in inside[np.argsort(-room_for[inside], kind="stable")].tolist():
                slots = min(room_for.item(at), part.ptile or room_for.item(at))
                if term.per_slot:
                    slots = min(slots, left // term.per_slot // part.block * part.block)
                room_for[at] = slots = slots if left >= term.per_host else 0
                left -= term.per_slot * slots + term.per_host * bool(slots)
        return room_for

    def keys(
        self, part: Part, bucket: int = 0, candidates: Columns | None = None
    ) -> list[ranking.Key]:
        """What ranks the hosts for a part, from the foremost.

        Stranding counts only if it is given the candidates for a bucket of some size.
        """
        keys: list[ranking.Key] = []
        if self.nearest_to:
            keys.append(self._readiness(part, self.nearest_to))
        if self.shape.avoid:
            keys.append(~self.room.table.named(self.shape.avoid) * 1)
        for order in part.member.order:
            values = Evaluator(self.room).number(Name(order.name))
            if np.ndim(values):
                values = values if order.highest_first else -values
                keys.append(np.fmax(values, -np.inf) if values.dtype.kind == "f" else values)
        if self.shape.preferences:
            keys.append(self.room.table.matches(self.shape.preferences))
        if self.stranding and candidates is not None and not self.plugins.scores_its_own_way:
            keys.append(self.stranding.scores(self.room, part.bite(bucket), candidates))
        keys.append(self.plugins.score(self.shape, part.member, Hosts(self.room)))
        return keys

    def _readiness(self, part: Part, ledger: Ledger) -> Scores:
        """For each host, the parts of what a bucket there needs that are free, added up."""
        bucket = np.clip(self.room.usable(SLOTS), 1, part.ptile or part.slots)
        readiness = np.zeros(bucket.size)
        for resource, per_slot, per_host, per_job in part.on_host:
            needed = bucket * per_slot + per_host + per_job
            readiness += np.clip(ledger.free(resource) / needed, 0, 1)
        return readiness - ledger.fullness() if self.shape.exclusive else readiness


def _assign(
    plan: Sequence[int], subset: Columns, room_for: Amounts, keys: Sequence[ranking.Key]
) -> list[int] | None:
    """A host of its own for each bucket. The largest choose first, so none is crowded out."""
    positions: dict[int, list[int]] = {}
    for position, size in enumerate(plan):
        positions.setdefault(size, []).append(position)
    columns, left = [0] * len(plan), room_for.copy()
    for size, wanting in sorted(positions.items(), reverse=True):
        candidates = subset[left >= max(size, 1)]
        if candidates.size < len(wanting):
            return None
        chosen = ranking.best(candidates, keys, len(wanting))
        left[subset.searchsorted(chosen)] = 0
        for position, column in zip(wanting, chosen, strict=True):
            columns[position] = column
    return columns
