"""Trying out a list of victims, and cutting it down to those that must go."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from slotwise.scheduler.actions.allocate import Allocator
from slotwise.scheduler.events import Allocation
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.pool.ledger import Ledger, TentativeCharges, totals
from slotwise.scheduler.pool.quota import Counts, QueueNode
from slotwise.scheduler.pool.running import Run
from slotwise.scheduler.queues.queue import Group


def within_quota(node: QueueNode, counts: Counts, amounts: Mapping[str, int]) -> bool:
    return all(
        node.borrowed(counts, resource) + amount <= 0
        for resource, amount in amounts.items()
        if resource in node.limited
    )


class VictimTrial:
    """One group's search for victims. Exiting jobs must already be off the ledger."""

    def __init__(self, allocator: Allocator, group: Group, *, reclaims: bool) -> None:
        self._ledger = allocator.pool.ledger
        self._held = allocator.pool.earmarks.ledger.counts
        self._group = group
        self._reclaims = reclaims
        self._allocator = allocator
        self._search = self._search_beside(())
        self._by_amounts_alone = allocator.diagnosis(group).is_monotone() and not any(
            part.member.select for part in group.need.parts
        )

    def _search_beside(self, ledgers: Iterable[Ledger]) -> Search:
        room = self._allocator.pool.room(self._group.account, self._ledger, *ledgers)
        search = Search(self._group.key.shape, room, self._allocator.plugins)
        search.least = True
        return search

    def fit_beside(self, victims: Iterable[Run], ledgers: Iterable[Ledger]) -> Allocation | None:
        """A place that the victims leave, and that is free in these ledgers too."""
        with TentativeCharges() as tentative:
            tentative.release(self._ledger, victims)
            return self.fit(self._search_beside(ledgers))

    def fit(self, search: Search | None = None) -> Allocation | None:
        search = search or self._search
        for option in self._group.need.options:
            allocation = search.place_option(option)
            if allocation and self._within_quota(allocation):
                return allocation
        return None

    def _within_quota(self, allocation: Allocation) -> bool:
        node = self._group.account.node
        assert node is not None
        return not self._reclaims or within_quota(node, self._ledger.counts, totals(allocation))

    def fewest(self, scenario: Iterable[Run]) -> tuple[list[Run], Allocation] | None:
        """Victims from the front of the list, none of whom could be spared."""
        with TentativeCharges() as tentative:
            victims: list[Run] = []
            released = self._release(scenario, tentative)
            while not (allocation := self.fit()):
                more = list(itertools.islice(released, len(victims) or 1))
                if not more:
                    return None
                victims += more
            needed = []
            for run in reversed(victims):
                tentative.charge([self._ledger], run.account, run.held, 1)
                if still := allocation if self._still_fits(allocation) else self.fit():
                    allocation = still
                else:
                    tentative.charge([self._ledger], run.account, run.held, -1)
                    needed.append(run)
            return needed[::-1], allocation

    def _still_fits(self, allocation: Allocation) -> bool:
        return (
            self._by_amounts_alone
            and self._search.room.admits(allocation)
            and self._within_quota(allocation)
        )

    def _release(self, scenario: Iterable[Run], tentative: TentativeCharges) -> Iterator[Run]:
        for run in scenario:
            if run.account.node is self._group.account.node or self._is_borrowing(run):
                tentative.charge([self._ledger], run.account, run.held, -1)
                yield run

    def _is_borrowing(self, run: Run) -> bool:
        """Whether its queue is over its quota of something that it holds and the group needs,
        as is each queue above it up to where the two meet. An earmark does not count as use."""
        lender, node = self._group.account.node, run.account.node
        assert lender is not None and node is not None
        apart = [step for step in node.path if step not in lender.path] or [node]
        counts = self._ledger.counts
        return any(
            all(step.borrowed(counts, name) > step.used(self._held, name) for step in apart)
            for name in lender.limited & self._group.need.resources & totals(run.held).keys()
        )
