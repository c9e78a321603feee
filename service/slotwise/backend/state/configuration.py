"""What operators have set for the pool."""

from collections.abc import Iterable
from dataclasses import replace

from slotwise.backend.model.validation import ShapeChecker
from slotwise.backend.state.journal import Journal
from slotwise.backend.store.changes import RECONFIGURED, PublishedPool, ValueKind
from slotwise.farmfile.model import Farm


class PoolConfiguration:
    """The pool's farm file, known resources and stopped queues. Each change is also stored."""

    def __init__(
        self, row: PublishedPool, farm: Farm, stopped: Iterable[str], journal: Journal
    ) -> None:
        self.row = row
        self.shapes = ShapeChecker(farm)
        self.stopped_queues = set(stopped)
        self._journal = journal

    def set_farm(self, farm: Farm, text: str, resources: Iterable[str], *, remap: bool) -> None:
        """`remap` says that a namespace's queue now leads to another of the pool's queues."""
        self.shapes = ShapeChecker(farm)
        known = self.row.known_resources.union(resources)
        self.row = self._journal.changes.pool_row = PublishedPool(
            text, self.row.farm_version + 1, known
        )
        self._journal.changes.queues_remapped |= remap

    def learn_resources(self, names: Iterable[str]) -> None:
        known = self.row.known_resources
        if not known.issuperset(names):
            self.row = replace(self.row, known_resources=known.union(names))
            self._journal.changes.pool_row = self.row

    def set_stopped(self, queue: str, *, stopped: bool) -> None:
        (self.stopped_queues.add if stopped else self.stopped_queues.discard)(queue)
        self._journal.changes.values[ValueKind.STOPPED_QUEUE, queue] = stopped or None

    def save_shared_count(self, resource: str, count: int | None) -> None:
        """A count of None is deleted."""
        self._journal.changes.values[ValueKind.SHARED_COUNT, resource] = count

    def mark_reconfigured(self, now_ms: int) -> None:
        self._journal.changes.values[ValueKind.MARK, RECONFIGURED] = now_ms
