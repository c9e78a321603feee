"""The pools' farm files, as far as they govern what may be submitted."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

import grpc

from slotwise.common.errors import quoted
from slotwise.common.ids import DEFAULT
from slotwise.common.units import format_duration
from slotwise.db.database import Database
from slotwise.db.notifications import Channel, Listener
from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm, Queue
from slotwise.request.parser import parse_request
from slotwise.request.resolve import check_resources, resolve
from slotwise.server.errors import RefusedError, failed_precondition, invalid, reading
from slotwise.server.tokens import Caller, Role
from slotwise.server.turns import aside, next_slice
from slotwise.tasks.store.pools import PoolRow, queues_in_use, read_pool
from slotwise.tasks.store.rows import seconds_of
from slotwise.v1.task_pb2 import Slice, Task

# A change arrives by notification. This bounds its delay if the notification is lost.
_TRUST_SECONDS = 10.0

_QUICK_REQUEST_LENGTH = 500
_REQUESTS_KEPT = 1024

# Every bot of ours has these, so they are fine to ask for before the first has joined.
_ALWAYS_KNOWN = ("slots", "mem")


class PoolRules:
    """What one pool's farm file allows, and how it reads resource requests."""

    def __init__(self, farm: Farm, farm_text: str, known_resources: list[str]) -> None:
        self.farm = farm
        self.farm_text = farm_text
        self.known_resources = known_resources
        self._known = {*_ALWAYS_KNOWN, *known_resources, *self.farm.resources}
        self._lines: OrderedDict[tuple[str, int, int], Sequence[str]] = OrderedDict()

    async def read_request(self, part: Slice, user: str) -> Sequence[str]:
        """How a slice's request is understood, in words. Raises `InputError`."""
        key = (part.request, part.slots, part.max_slots)
        if (lines := self._lines.get(key)) is not None:
            return lines
        if len(part.request) > _QUICK_REQUEST_LENGTH:
            lines = await aside(user, self._resolve, *key)
        else:
            await next_slice()
            lines = self._resolve(*key)
        self._lines[key] = lines
        if len(self._lines) > _REQUESTS_KEPT:
            self._lines.popitem(last=False)
        return lines

    def _resolve(self, request: str, min_slots: int, max_slots: int) -> Sequence[str]:
        resolved = resolve(parse_request(request), min_slots, max_slots, self.farm)
        check_resources(resolved.resources, self._known)
        return resolved.lines

    def queue_name(self, namespace: str, given: str) -> str:
        """The queue of the farm file that a name stands for in this namespace."""
        if name := self.farm.cluster_queue(namespace, given):
            return name
        with reading("task.queue" if namespace in self.farm.namespaces else "task.namespace"):
            return self.farm.require_queue(namespace, given)

    def _max_grace(self, queue: str) -> float:
        """A queue that has left the farm file has the default."""
        return (self.farm.queues.get(queue) or Queue()).max_grace

    def cap_overtime(self, task: Task, queue: str) -> str | None:
        """Cuts a task's overtime to the queue's longest grace, and gives that if it did."""
        if not task.HasField("warning_signal"):
            return None
        most = self._max_grace(queue)
        if seconds_of(task.warning_signal.overtime) <= most:
            return None
        task.warning_signal.overtime.FromMilliseconds(int(most * 1000))
        return format_duration(most)

    def cap_grace(self, task: Task, queue: str) -> str | None:
        """Cuts the task's grace to the queue's `max_grace`. If it did, gives that in words."""
        most = self._max_grace(queue)
        if seconds_of(task.grace) <= most:
            return None
        task.grace.FromMilliseconds(int(most * 1000))
        return format_duration(most)


async def read_farm(text: str) -> Farm:
    """Parses a farm file in a thread, since a big one takes seconds."""
    return await asyncio.to_thread(load_farm, text)


async def _updated(old: PoolRules | None, text: str, known_resources: list[str]) -> PoolRules:
    if old is None or old.farm_text != text:
        return PoolRules(await read_farm(text), text, known_resources)
    return (
        old
        if old.known_resources == known_resources
        else PoolRules(old.farm, text, known_resources)
    )


def check_caps(rules: PoolRules, task: Task, caller: Caller, field: str = "") -> None:
    """A refusal names `field`, or else the option that is over its cap."""
    name = rules.queue_name(task.namespace, task.queue)
    queue = rules.farm.queues[name]
    if task.priority < queue.most_urgent_priority and caller.role is not Role.ADMIN:
        raise RefusedError(
            grpc.StatusCode.PERMISSION_DENIED,
            f"below {queue.most_urgent_priority} it needs an admin, "
            f"or a lower min_priority on the queue {quoted(name)}",
            field=field or "task.priority",
        )
    limit_ms = task.time_limit.ToMilliseconds() if task.HasField("time_limit") else 0
    check_time_limit_fits(rules, name, task, limit_ms, field)


def check_time_limit_fits(
    rules: PoolRules, queue: str, task: Task, limit_ms: int, field: str = ""
) -> None:
    """Refuses a limit that the queue does not allow, or that leaves no time before the warning."""
    cap_seconds = rules.farm.queues[queue].max_time_limit if queue in rules.farm.queues else None
    if cap_seconds and not 0 < limit_ms / 1000 <= cap_seconds:
        most = format_duration(cap_seconds)
        raise invalid(
            field or "task.time_limit", f"the queue {quoted(queue)} allows {most} at most"
        )
    # Such a warning would come as the command starts, and kill it before it could catch it.
    if task.HasField("warning_signal") and 0 < limit_ms <= (
        before_ms := task.warning_signal.before.ToMilliseconds()
    ):
        before = format_duration(before_ms / 1000)
        raise invalid("task.time_limit", f"it must be over {before}, when the warning is sent")


async def refuse_to_strand_tasks(database: Database, pool: str, text: str) -> None:
    """Refuses a farm file that drops a queue or a namespace which still has tasks.

    The backend checks this too, but knows nothing of tasks that are held or on their way.
    """
    farm = await read_farm(text)
    for namespace, queue, example_id in await queues_in_use(database, pool):
        if not farm.cluster_queue(namespace, queue):
            kind, name = (
                ("queue", queue) if namespace in farm.namespaces else ("namespace", namespace)
            )
            raise failed_precondition(
                f"the {kind} {quoted(name)} still has tasks, such as {example_id}; "
                "move or cancel them before removing it"
            )


class RulesCache:
    """Each pool's rules, which are read again when its farm file changes."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._rules: dict[str, PoolRules] = {}
        self._trusted_until: dict[str, float] = {}
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        listener.subscribe(Channel.POOLS, self.distrust)

    def distrust(self) -> None:
        self._trusted_until = {}

    async def of_pool(self, pool: str) -> PoolRules:
        trusted_until = self._trusted_until
        if trusted_until.get(pool, 0) < time.monotonic():
            stored = await read_pool(self._database, pool)
            if not stored and pool != DEFAULT:
                raise invalid("task.pool", f"no backend has ever served the pool {quoted(pool)}")
            text, known_resources = stored or PoolRow("", [])
            async with self._loading[pool]:
                self._rules[pool] = await _updated(self._rules.get(pool), text, known_resources)
            trusted_until[pool] = time.monotonic() + _TRUST_SECONDS
        return self._rules[pool]
