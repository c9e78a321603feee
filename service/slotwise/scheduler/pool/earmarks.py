"""Earmarks: room that is kept for a job between the eviction of its victims and its start."""

from typing import Any, NamedTuple

from slotwise.scheduler.events import Allocation, HostShare, Job, Record
from slotwise.scheduler.pool.accounts import Account
from slotwise.scheduler.pool.hosts import HostTable
from slotwise.scheduler.pool.ledger import Ledger
from slotwise.scheduler.pool.memory import Memory

_PREFIX = "hold/"
"""The start of an earmark's key in the memory. Databases and recordings store it."""


class Earmark(NamedTuple):
    job: Job
    account: Account
    allocation: Allocation


class Earmarks(dict[str, Earmark]):
    """A pool's earmarks, by job id. Change them through `Pool`, which also charges for them."""

    def __init__(self, table: HostTable, memory: Memory) -> None:
        self._memory = memory
        self.ledger = Ledger(table)
        """The part of the pool's ledger that is only earmarked."""

    def add(self, earmark: Earmark) -> None:
        self[earmark.job.id] = earmark
        self.ledger.charge(earmark.account, earmark.allocation, 1)

    def remove(self, job_id: str) -> Earmark:
        earmark = self.pop(job_id)
        self.ledger.charge(earmark.account, earmark.allocation, -1)
        self.forget(job_id)
        return earmark

    def any_in(self, queue: str) -> bool:
        return any(earmark.account.queue == queue for earmark in self.values())

    def remember(self, job_id: str, allocation: Allocation) -> None:
        """Stores an earmark for a restart, as lists: a store of JSON may reorder an object."""
        hosts = [
            [
                share.host,
                list(map(list, share.records)),
                *([name, list(units)] for name, units in share.devices),
            ]
            for share in allocation.hosts
        ]
        self._memory.put(_PREFIX + job_id, [hosts, list(map(list, allocation.shared))])

    def forget(self, job_id: str) -> None:
        self._memory.forget(_PREFIX + job_id)

    def remembered(self) -> dict[str, Allocation]:
        return {
            job_id: Allocation(
                tuple(_share(*each) for each in hosts),
                tuple(map(Record._make, shared)),
            )
            for job_id, (hosts, shared) in self._memory.under(_PREFIX).items()
        }


def _share(host: str, records: list[Any], *devices: list[Any]) -> HostShare:
    numbered = tuple((name, tuple(units)) for name, units in devices)
    return HostShare(host, tuple(map(Record._make, records)), numbered)
