"""A list of pending jobs, oldest first."""

import bisect
import itertools
import operator

from slotwise.scheduler.events import Job

age = operator.attrgetter("queued_at_ms", "sequence", "id")
"""The key that puts the oldest job first."""

_MAX_INSERTS = 64


class JobList:
    """Jobs in order of age. Adding and removing are cheap anywhere, as sorting is put off."""

    __slots__ = ("_first", "_gone", "_jobs", "_newcomers", "size")

    def __init__(self) -> None:
        self.size = 0
        self._jobs: list[Job] = []
        self._first = 0
        self._newcomers: list[Job] = []  # not yet in order
        self._gone: set[int] = set()  # the identities of removed jobs that are still in a list

    def add(self, job: Job) -> None:
        self.size += 1
        if self._gone and id(job) in self._gone:
            self._gone.remove(id(job))
        else:
            self._newcomers.append(job)

    def remove(self, job: Job) -> None:
        self.size -= 1
        self._gone.add(id(job))
        if len(self._gone) > self.size:
            self.in_order()

    def head(self) -> Job:
        if self._newcomers:
            self._merge()
        while self._gone and id(self._jobs[self._first]) in self._gone:
            self._gone.remove(id(self._jobs[self._first]))
            self._first += 1
        return self._jobs[self._first]

    def take(self, most: int, older_than: tuple[int, int, str] | None = None) -> list[Job]:
        """Removes the oldest job, and more up to `most` if they are older than the given age."""
        self.head()
        jobs, first = self._jobs, self._first
        stop = min(first + most, len(jobs))
        if older_than:
            stop = bisect.bisect_left(jobs, older_than, first + 1, stop, key=age)
        taken = jobs[first:stop]
        if self._gone:
            taken = [job for job in taken if id(job) not in self._gone]
            self._gone.difference_update(map(id, jobs[first:stop]))
        self._first = stop
        self.size -= len(taken)
        if 2 * stop > len(jobs):
            del jobs[:stop]
            self._first = 0
        return taken

    def oldest(self, count: int) -> list[Job]:
        self.head()
        jobs, gone = self._jobs, self._gone
        present = (jobs[at] for at in range(self._first, len(jobs)) if id(jobs[at]) not in gone)
        return list(itertools.islice(present, count))

    def in_order(self) -> list[Job]:
        """The group's own list, which the caller must not change."""
        self._merge()
        if self._first or self._gone:
            self._jobs = [job for job in self._jobs[self._first :] if id(job) not in self._gone]
            self._first, self._gone = 0, set()
        return self._jobs

    def count_older(self, than: tuple[int, int, str]) -> int:
        self._merge()
        jobs = self.in_order() if self._gone else self._jobs
        return bisect.bisect_left(jobs, than, self._first, key=age) - self._first

    def _merge(self) -> None:
        newcomers, jobs = self._newcomers, self._jobs
        self._newcomers = []
        newcomers.sort(key=age)
        if not newcomers or len(jobs) == self._first or age(jobs[-1]) < age(newcomers[0]):
            jobs += newcomers
        elif len(newcomers) < _MAX_INSERTS:
            for job in newcomers:
                bisect.insort(jobs, job, self._first, key=age)
        else:
            at = bisect.bisect_left(jobs, age(newcomers[0]), self._first, key=age)
            jobs[at:] = sorted(jobs[at:] + newcomers, key=age)
