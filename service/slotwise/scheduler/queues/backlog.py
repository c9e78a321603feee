"""All pending jobs, by id and by group."""

import heapq
import itertools
from collections.abc import Iterable

from slotwise.scheduler.events import Job, Shape
from slotwise.scheduler.model.decisions import LINED_UP, GroupKey, Reason, Why
from slotwise.scheduler.plugins.plugin_set import PluginSet
from slotwise.scheduler.pool.pool import Pool
from slotwise.scheduler.queues.queue import ClusterQueue, Group
from slotwise.scheduler.queues.shares import Shares
from slotwise.scheduler.queues.waiting import Waiting
from slotwise.scheduler.request.model import Need

_MAX_NEEDS_CACHED = 4096
_IN_LINE = "lined up"


class Backlog:
    """All pending jobs. Each is in a group, or alone while early, earmarked or lined up."""

    def __init__(self, pool: Pool, plugins: PluginSet) -> None:
        self.jobs: dict[str, Job] = {}
        self.groups: dict[tuple[object, ...], Group] = {}
        self.alone: dict[str, Group] = {}
        self.newly_alone: list[Group] = []
        """The groups that wait alone, and whose reason has not been reported yet."""
        self.stopped: set[str] = set()
        """The queues that an operator has stopped."""
        self._backoff_ends: list[tuple[int, str]] = []
        self.configure(pool, plugins)

    def configure(self, pool: Pool, plugins: PluginSet) -> None:
        """Makes every group active again, in the queue that the new farm file gives it."""
        self._pool = pool
        self._needs: dict[tuple[object, ...], Need] = {}
        nodes = [None, *pool.accounts.tree.values()]
        self.numbered = [ClusterQueue(at, node, pool, plugins) for at, node in enumerate(nodes)]
        self.queues = {queue.name: queue for queue in self.numbered}
        self.with_groups: set[ClusterQueue] = set()
        self.any_order_varies = any(queue.order_varies for queue in self.numbered)
        self.waiting = Waiting(pool, plugins)
        self.shares = Shares(pool, self.numbered)
        for group in self.groups.values():
            group.reset()
            self._enqueue(group)

    def set_stopped(self, name: str, stopped: bool) -> None:
        (self.stopped.add if stopped else self.stopped.discard)(name)
        for node in (
            self._pool.accounts.tree[name].subtree() if name in self._pool.accounts.tree else ()
        ):
            self.activate_all(self.queues[node.name])

    def activate_all(self, queue: ClusterQueue) -> None:
        for group in queue.groups:
            if not group.key.job_id:
                self.waiting.activate(group)

    def any_may_evict(self) -> bool:
        return self._pool.victims.any_queue_evicts and any(q.evicts for q in self.with_groups)

    def why_stopped(self, queue: ClusterQueue) -> Why | None:
        for node in queue.node.path if self.stopped and queue.node else ():
            if node.name in self.stopped:
                return Why(Reason.QUEUE_STOPPED, f"queue {node.name} is stopped")
        return None

    def need(self, shape: Shape) -> Need:
        key = (shape.request, shape.min_slots, shape.max_slots, shape.constraints, shape.host)
        if key not in self._needs:
            if len(self._needs) >= _MAX_NEEDS_CACHED:
                self._needs.clear()
            self._needs[key] = Need(shape, self._pool.farm)
        return self._needs[key]

    def _enqueue(self, group: Group) -> None:
        group.account = self._pool.accounts.of(group.key.shape)
        group.queue = self.queues[group.account.queue]
        group.queue.groups[group] = None
        self.with_groups.add(group.queue)
        if not group.key.job_id:
            self.waiting.activate(group)

    def group_of(self, job: Job) -> Group:
        return self.alone.get(job.id) or self.groups[_key(job, "")]

    def push(self, job: Job, now_ms: int) -> None:
        """Adds a job or replaces its old copy. The group of an unchanged one stays parked."""
        old = self.jobs.get(job.id)
        if old and old == job:
            return
        is_early = job.is_early(now_ms)
        if old:
            left = self.group_of(old)
            self.alone.pop(job.id, None)
        self.jobs[job.id] = job
        self._join(job, _early_as(job) if is_early else "")
        if old:
            self._leave(left, old)
        if is_early:
            heapq.heappush(self._backoff_ends, (job.not_before_ms, job.id))

    def delete(self, job: Job) -> None:
        self._leave(self.group_of(job), job)
        self.alone.pop(job.id, None)
        del self.jobs[job.id]

    def take(
        self, group: Group, most: int, older_than: tuple[int, int, str] | None = None
    ) -> list[Job]:
        """Removes a group's oldest jobs, as `Group.take` does."""
        taken = group.take(most, older_than)
        for job in taken:
            del self.jobs[job.id]
        if not group.size:
            self._disband(group)
        return taken

    def set_apart(self, job: Job) -> None:
        self._leave(self.group_of(job), job)
        self._join(job, job.id)

    def line_up(self, jobs: Iterable[Job]) -> None:
        for left, like in itertools.groupby(jobs, self.group_of):
            first, *others = like
            self._join(first, _IN_LINE)
            line = self.alone[first.id]
            line.why = LINED_UP
            for job in others:
                left.remove(job)
                line.add(job)
                self.alone[job.id] = line
            self._leave(left, first)

    def is_lined_up(self, job_id: str) -> bool:
        return job_id in self.alone and self.alone[job_id].key.job_id == _IN_LINE

    def groups_like(self, job: Job) -> tuple[Group | None, Group | None]:
        """The groups of the jobs like this one that are queued, and that are lined up."""
        return self.groups.get(_key(job, "")), self.groups.get(_key(job, _IN_LINE))

    def bring_back(self, job: Job) -> None:
        self._leave(self.alone.pop(job.id), job)
        self._join(job, "")

    def _join(self, job: Job, alone_as: str) -> None:
        key = _key(job, alone_as)
        group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = Group(GroupKey(*key), self.need)
            self._enqueue(group)
            if alone_as and alone_as != _IN_LINE:
                self.newly_alone.append(group)
        elif group.is_parked or group.queue.active.groups.get(group):
            self.waiting.touch(group)
        group.add(job)
        if alone_as:
            self.alone[job.id] = group

    def _leave(self, group: Group, job: Job) -> None:
        group.remove(job)
        if group.size:
            self.waiting.touch(group)
        else:
            self._disband(group)

    def _disband(self, group: Group) -> None:
        self.waiting.remove(group)
        del group.queue.groups[group], self.groups[group.key]
        if not group.queue.groups:
            self.with_groups.discard(group.queue)

    def next_backoff_end_ms(self) -> int | None:
        while self._backoff_ends:
            end_ms, job_id = self._backoff_ends[0]
            backing_off = job_id in self.alone and job_id not in self._pool.earmarks
            backing_off = backing_off and not self.is_lined_up(job_id)
            if backing_off and self.jobs[job_id].not_before_ms == end_ms:
                return end_ms
            heapq.heappop(self._backoff_ends)
        return None

    def end_backoffs(self, now_ms: int) -> None:
        while (end_ms := self.next_backoff_end_ms()) is not None and end_ms <= now_ms:
            self.bring_back(self.jobs[heapq.heappop(self._backoff_ends)[1]])


def _early_as(job: Job) -> str:
    return job.id if job.backoffs else f"at {job.not_before_ms}"


def _key(job: Job, alone_as: str) -> tuple[Shape, int, str, int, str]:
    throttle = job.throttle if job.array else 0
    return job.shape, job.priority, job.array if throttle else "", throttle, alone_as
