"""Why a job does not fit, and what to wait for."""

import functools
from collections.abc import Callable, Collection, Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from slotwise.scheduler.events import Allocation, Shape
from slotwise.scheduler.model.decisions import Allowance, Reason, Why
from slotwise.scheduler.model.trace import Check
from slotwise.scheduler.placement import causes
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.placement.select import selection
from slotwise.scheduler.plugins.plugin_set import PluginSet
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.request.model import Need, PlacementOption


class Prospect(IntEnum):
    """How near a job that failed is to starting, which decides what it may do to others."""

    SIDELINED = 0
    """The job is out of the line for now, so even a strict queue goes past it."""
    HOPELESS = 1
    """No eviction could help the job, and it gets no booking."""
    CAPPED = 2
    """A limit or quota stops the job, so it gets no booking."""
    UNSURE = 3
    """The job gets no booking now, but may after other jobs start."""
    LACKS_ROOM = 4
    """The job lacks only room, and may book it."""


class Until(Enum):
    """What must happen before a job that failed is worth another try, from the soonest."""

    NEXT_CYCLE = auto()
    """The cause is not known, so the job is tried in every cycle."""
    DEMAND = auto()
    """Its demand is met. More load may help it, so no release is needed."""
    BOOKING_MOVES = auto()
    """Its demand is met beside the bookings too."""
    RELEASE = auto()
    """Room has been released, and its demand is met."""
    THROTTLE = auto()
    RESIZE = auto()
    """What an idle farm could hold has changed."""
    LAYOUT = auto()
    """A host has joined or left, or changed its resources or labels."""


class Obstacle(NamedTuple):
    """What keeps a job from starting, and what must change before it can."""

    reason: Reason
    describe: Callable[[], str]
    """Makes the message, on demand since that is slow. Call it before the pool changes."""
    prospect: Prospect
    until: Until
    allowance: Allowance | None = None

    def why(self) -> Why:
        return Why(self.reason, self.describe())


class Diagnosis:
    """Finds a job's obstacle, by asking what would fit with each possible cause taken away."""

    def __init__(
        self, pool: Pool, plugins: PluginSet, shape: Shape, need: Need, account: Account
    ) -> None:
        self._pool, self._plugins = pool, plugins
        self._shape, self._need, self._account = shape, need, account
        self._room = pool.room(account)

    def obstacle(self, cut_short: Collection[PlacementOption] = ()) -> Obstacle:
        """The obstacle of a job that does not fit now: that of its most hopeful option."""
        options = self._need.options
        return self._combined([self._never(o) or self._for_now(o, o in cut_short) for o in options])

    def never(self) -> Obstacle | None:
        """Why it would not fit even an idle farm."""
        obstacles = [obstacle for option in self._need.options if (obstacle := self._never(option))]
        return self._combined(obstacles) if len(obstacles) == len(self._need.options) else None

    def _combined(self, obstacles: list[Obstacle]) -> Obstacle:
        if not obstacles:
            return Obstacle(
                Reason.TOO_BIG, lambda: self._need.error, Prospect.HOPELESS, Until.LAYOUT
            )
        if len(obstacles) == 1:
            return obstacles[0]
        best = max(obstacles, key=lambda obstacle: obstacle.prospect)
        return best._replace(until=min((each.until for each in obstacles), key=lambda u: u.value))

    def is_monotone(self) -> bool:
        """Whether more load can never turn a failed search into a success."""
        return all(map(self._is_monotone, self._need.options))

    def _is_monotone(self, option: PlacementOption) -> bool:
        part, *others = option.parts
        by_rule_of_thumb = part.slots > 1 and (part.member.cu or self._account.subset_caps)
        erratic = part.member.select and selection(part, self._room).erratic
        return not (others or by_rule_of_thumb or erratic or self._plugins.vetoes)

    def _search(self, *, idle: bool = False, limits: bool = True, vetoes: bool = True) -> Search:
        room = self._pool.room(self._account, self._pool.idle if idle else self._pool.ledger)
        room.limited = limits
        search = Search(self._shape, room, self._plugins if vetoes else self._plugins.plans_only)
        search.idle, search.least = idle, True
        return search

    def _on_bare_hosts(self) -> Search:
        search = self._search(idle=True, limits=False, vetoes=False)
        search.every_host = True
        search.room.shared = dict.fromkeys(self._pool.shared, 2**61)
        return search

    def _never(self, option: PlacementOption) -> Obstacle | None:
        layout = self._pool.table.layout
        if option.fits_idle_farm[0] != layout or self._plugins.splits_its_own_way:
            search = self._on_bare_hosts()
            fits = bool(search.place_option(option))
            option.fits_idle_farm = layout, None if search.cut_short else fits
        if option.fits_idle_farm[1] is False:
            return self._too_big(option)
        for check in self._checks(option) if self._pool.shared else ():
            # A count of 0 is a licence server that is down, which waiting does cure.
            if check.kind == "shared" and 0 < check.cap < check.needs:
                message = f"needs {check.needs} of {check.resource}, and the pool has {check.cap}"
                return self._until_resized(Reason.TOO_BIG, message.__str__)
        return None

    def _too_big(self, option: PlacementOption) -> Obstacle:
        search = self._on_bare_hosts()
        reason, describe = Reason.TOO_BIG, lambda: causes.shortage(search, option)
        if unmatched := [part for part in option.parts if not search.eligible(part).any()]:
            reason, describe = Reason.NO_HOST_MATCHES, lambda: causes.no_match(search, unmatched[0])
        return Obstacle(reason, describe, Prospect.HOPELESS, Until.LAYOUT)

    def _until_resized(self, reason: Reason, describe: Callable[[], str]) -> Obstacle:
        return Obstacle(reason, describe, Prospect.HOPELESS, Until.RESIZE)

    def _checks(self, option: PlacementOption) -> Iterator[Check]:
        """The least that the option takes from the pool, adding one member after another."""
        needs: dict[str, int] = {}
        for part in option.parts:
            for term in part.terms if part is option.parts[0] else part.terms[:-1]:
                hosts = 1 if self._plugins.splits_its_own_way else part.fewest_hosts(part.slots)
                needs[term.resource] = needs.get(term.resource, 0) + term.total(part.slots, hosts)
                yield from self._room.checks(term.resource, needs[term.resource])

    def _for_now(self, option: PlacementOption, cut_short: bool) -> Obstacle:
        failed = []
        if self._account.capped or self._pool.shared:
            failed = [check for check in self._checks(option) if not check.passed]
        for check in failed:
            if obstacle := self._capped(check):
                return obstacle
        for check in failed:
            if check.kind == "shared" and check.needs > check.cap:
                return self._until_resized(Reason.SHARED_RESOURCE, check.__str__)
        if option.fits_idle_farm[1] is None:
            # It may never fit, so it books nothing. On a busier farm there is less to search.
            return _cut_short(option, "an idle farm", Prospect.HOPELESS, Until.NEXT_CYCLE)
        if obstacle := self._not_even_when_idle(option):
            return obstacle
        if failed:
            check = min(failed, key=lambda each: each.kind == "shared")
            return Obstacle(check.reason, check.__str__, Prospect.LACKS_ROOM, Until.RELEASE)
        if cut_short:
            return _cut_short(option, "the free hosts", Prospect.LACKS_ROOM, Until.DEMAND)
        until = Until.RELEASE if self._is_monotone(option) else Until.DEMAND
        return Obstacle(*self._cause(option, idle=False), until)

    def _capped(self, check: Check) -> Obstacle | None:
        """The obstacle if the check is a cap, and None if it is only a lack of room.

        Own quota that others have borrowed is a lack of room, or they could keep it for ever.
        """
        if check.kind == "shared":
            return None
        node = self._account.node
        if (
            check.kind == "quota"
            and node
            and check.used + check.needs <= node.quota[check.resource]
        ):
            return None
        return Obstacle(check.reason, check.__str__, Prospect.CAPPED, Until.RELEASE)

    def _not_even_when_idle(self, option: PlacementOption) -> Obstacle | None:
        """The obstacle if closed hosts, windows, limits or plugins keep it off an idle farm."""
        table = self._pool.table
        some_closed = table.closed or table.restricted or table.with_windows
        if not (some_closed or self._account.by_host or self._plugins.vetoes):
            return None
        if self._search(idle=True).place_option(option):
            return None
        reason, describe, _ = self._cause(option, idle=True)
        if self._is_monotone(option):
            return self._until_resized(reason, describe)
        return Obstacle(reason, describe, Prospect.UNSURE, Until.DEMAND)

    def _cause(
        self, option: PlacementOption, *, idle: bool
    ) -> tuple[Reason, Callable[[], str], Prospect]:
        search = self._search(idle=idle)
        if self._pool.table.with_windows:
            at_any_time = self._search(idle=idle)
            at_any_time.windows = False
            if there := at_any_time.place_option(option):
                describe = functools.partial(causes.maintenance, search, there)
                return Reason.MAINTENANCE, describe, Prospect.LACKS_ROOM
        if self._account.by_host or self._account.capped:
            found = self._search(idle=idle, limits=False).place_option(option)
            for check in search.room.checks_on(found) if found else ():
                if found and not check.passed:
                    prospect = self._prospect_under(check, found)
                    return check.reason, check.__str__, prospect
        if any(part.member.same or part.member.cu for part in option.parts):
            anywhere = self._search(idle=idle)
            anywhere.topology = False
            if anywhere.place_option(option):
                return Reason.TOPOLOGY, lambda: _scattered(option), Prospect.LACKS_ROOM
        if self._plugins.vetoes and self._search(idle=idle, vetoes=False).place_option(option):
            return Reason.PLUGIN, lambda: _vetoed(search, option), Prospect.LACKS_ROOM
        return Reason.HOST_RESOURCES, lambda: causes.shortage(search, option), Prospect.LACKS_ROOM

    def _prospect_under(self, check: Check, allocation: Allocation) -> Prospect:
        """The prospect under a failed check. A host's cap on everyone is only a lack of room."""
        for cap in self._account.host_caps:
            limit = cap.config
            if any(check.name == f"{cap.limit} on {share.host}" for share in allocation.hosts):
                personal = limit.users or limit.queues or limit.namespaces
                return Prospect.UNSURE if personal else Prospect.LACKS_ROOM
        return Prospect.UNSURE


def _cut_short(option: PlacementOption, where: str, prospect: Prospect, until: Until) -> Obstacle:
    message = (
        f"the search for a way to fit its {len(option.parts)} members on {where} was cut short, "
        "and there may be one; a select that keeps each member to its own hosts shortens it"
    )
    return Obstacle(Reason.SEARCH_CUT_SHORT, message.__str__, prospect, until)


def _scattered(option: PlacementOption) -> str:
    text = " + ".join(p.member.text for p in option.parts if p.member.same or p.member.cu)
    return f"there is room for its {option.slots} slots, but not on hosts that meet {text}"


def _vetoed(search: Search, option: PlacementOption) -> str:
    by_plugins = [
        f"{cause.part} rules out {cause.hosts} of {len(search.room.table.names)} hosts"
        for part in option.parts
        for cause in causes.ruled_out(search, part)
        if cause.part.startswith("plugin ")
    ]
    return "; ".join(by_plugins) or "there is room, but in no set of hosts that the plugins allow"
