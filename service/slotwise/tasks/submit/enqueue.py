"""Storing new tasks, with the first try of each, in one commit."""

import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from slotwise.common.arrays import ArraySpec
from slotwise.common.ids import parse_task_id, task_key
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.turns import in_slices
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.dependencies import Edge
from slotwise.tasks.store.new_ids import Known, NewIds
from slotwise.tasks.store.new_tasks import insert_tasks, is_race_for_request_key
from slotwise.tasks.store.rows import UNMADE, ArrayRow, TaskState, ToRun, seconds_of, set_time
from slotwise.tasks.store.specs import Spec
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.singletons import NewNamesakeError, confirm_edges, singleton_edges
from slotwise.tasks.transitions.arrays import make_elements, make_rest_later
from slotwise.tasks.transitions.dependencies import add_dependencies
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.tries import join_queue
from slotwise.v1.task_pb2 import Task

# So that a small array starts without waiting for a worker to expand it.
_ELEMENTS_MADE_AT_ONCE = 500


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


@dataclass(slots=True)
class NewTask:
    """A task that has been admitted: valid, allowed, and with its defaults and user filled in."""

    task: Task
    request_key: str | None = None
    fingerprint: str | None = None
    named: list[tuple[int, "NewTask"]] = field(default_factory=list)
    """Positions in `task.after` that mean another task of the same atomic batch."""
    queue: str = ""
    """The queue of the farm file that `task.queue` stands for."""
    array: ArraySpec | None = None
    """`task.array`, parsed."""
    prototype: Spec | None = None
    """See `Spec.prototype`."""
    token_id: int | None = None
    """The token that submitted it."""
    number: int = 0
    """The task's id, which `enqueue` sets."""
    view: View | None = None
    """The task as it was stored, unless this was a repeat."""
    refusal: RefusedError | None = None


@dataclass(slots=True)
class Submission:
    tasks: Sequence[NewTask]
    atomic: bool = False


async def enqueue(store: TaskStore, submissions: Sequence[Submission]) -> None:
    """Gives each task its `number` or its `refusal`."""
    everything = [new for submission in submissions for new in submission.tasks]
    request_keys = [new.request_key for new in everything if new.request_key]
    new_ids = store.new_ids.take_spare(len(everything))
    while True:
        if new_ids is None:
            new_ids = await store.new_ids.allot(len(everything), request_keys, len(submissions))
        try:
            return await _enqueue(store, submissions, new_ids)
        except NewNamesakeError:
            pass
        except Exception as error:
            if not is_race_for_request_key(error):
                raise
        # The next look finds the task that has the request key.
        new_ids = None


async def _enqueue(store: TaskStore, submissions: Sequence[Submission], new_ids: NewIds) -> None:
    now, numbers, known = new_ids
    fresh = _assign_numbers(submissions, numbers, known)
    dependants = [new for new in fresh if new.task.after]
    edges = {edge async for new in in_slices(dependants) for edge in _edges(new)}
    has_singleton = any(new.task.singleton for new in fresh)
    keyed = [(task_key(new.number), new.task) for new in fresh] if has_singleton else []
    if has_singleton:
        edges |= await singleton_edges(store.database, keyed)
    blocked = {edge.key for edge in edges}
    locked = {edge.on_key for edge in edges}
    async with _change(store, locked if locked or has_singleton else None, now) as change:
        if has_singleton:
            await confirm_edges(change, keyed, edges)
        rows = [_add_task(change, new, blocked) async for new in in_slices(fresh)]
        add_dependencies(change, edges)
        inputs = {
            (new.number, file.sha256) for new in fresh for file in new.task.inputs if file.sha256
        }
        insert_tasks(change, rows, inputs)
    for new in fresh:
        store.specs.add(new.number, change.specs[new.number])


@asynccontextmanager
async def _change(store: TaskStore, locked: set[int] | None, now: float) -> AsyncIterator[Change]:
    """A change for new tasks. With nothing to lock, its one statement is the transaction."""
    if locked is not None:
        async with change_tasks(store, locked) as change:
            yield change
    else:
        change = Change(store.database, now, {}, {})
        yield change
        await store.commit(change)


def _assign_numbers(
    submissions: Sequence[Submission], numbers: list[int], known: Known
) -> list[NewTask]:
    """Gives each task an id, and returns those that are neither repeats nor refused."""
    unused = iter(numbers)
    fresh: list[NewTask] = []
    for submission in submissions:
        added = []
        for new in submission.tasks:
            new.view = new.refusal = None
            if new.request_key not in known:
                new.number = next(unused)
                added.append(new)
                if new.request_key:
                    known[new.request_key] = (new.number, new.fingerprint)
                continue
            number, fingerprint = known[new.request_key]
            if fingerprint == new.fingerprint:
                new.number = number
            else:
                new.refusal = invalid(
                    "request_id", f"it was already used for a different task, {number}"
                )
        if submission.atomic and any(new.refusal for new in submission.tasks):
            for new in added:
                known.pop(new.request_key or "", None)
        else:
            fresh += added
    return fresh


def _edges(new: NewTask) -> list[Edge]:
    for position, other in new.named:
        dependency = new.task.after[position]
        # An element's index stays, where a retry waits for one element of a retried array.
        dependency.id = str(other.number) + "".join(dependency.id.partition("[")[1:])
    key = task_key(new.number)
    offsets = [index + 1 for index in new.array.indices()] if new.array and _is_paired(new) else []
    return [
        Edge(key + offset, parse_task_id(one.id) + offset, one.condition, one.group)
        for one in new.task.after
        for offset in (offsets if one.paired else [0])
    ]


def _is_paired(new: NewTask) -> bool:
    return any(one.paired for one in new.task.after)


def _add_task(change: Change, new: NewTask, blocked: set[int]) -> dict[str, object]:
    task = new.task
    task.id = str(new.number)
    set_time(task.create_time, change.now)
    if task.HasField("begin_after"):
        set_time(task.begin_time, change.now + seconds_of(task.begin_after))
    stored = task.SerializeToString()
    spec = change.specs[new.number] = Spec(task, len(stored))
    spec.prototype = new.prototype

    row_type = ArrayRow if new.array else ToRun
    row = row_type(
        task_key(new.number), TaskState.WAITING, task.user, task.pool, task.queue, task.priority
    )
    row.set_queue(task.queue, new.queue or task.queue)
    row.held, row.blocked = task.hold, row.key in blocked
    change.add(row)
    new.view = View(row.key, spec, row, [])
    if isinstance(row, ArrayRow):
        assert new.array
        spec.array = new.array
        row.queued_at = change.now
        row.array_counts = {UNMADE: new.array.size}
        # An element that has dependencies of its own needs its row before they are decided.
        most = new.array.size if _is_paired(new) else _ELEMENTS_MADE_AT_ONCE - len(change.rows)
        make_elements(change, row, max(0, most))
        make_rest_later(change, row)
    else:
        row.blocked |= task.reuse
        join_queue(change, row)
    return {
        "id": new.number,
        "user_name": row.user_name,
        "request_key": new.request_key,
        "fingerprint": new.fingerprint,
        "retry_of": parse_task_id(task.retry_of) if task.retry_of else None,
        "pool": row.pool,
        "namespace": task.namespace,
        "project": task.project or None,
        "name": task.name or None,
        "tags": list(task.tags) or None,
        "token_id": new.token_id,
        "created_at": change.now,
        "spec": stored,
        **spec.shorter_forms(),
    }
