"""Storing new tasks, with the first try of each, in one commit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from slotwise.common.arrays import ArraySpec
from slotwise.common.ids import (
    INDEX_MASK,
    array_index,
    format_task_id,
    head_key,
    parse_task_id,
    task_key,
)
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.turns import in_slices
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.dependencies import Edge
from slotwise.tasks.store.new_ids import NewIds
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
    partners: dict[int, list[int]] = field(default_factory=dict)
    """For each paired position in a retry's `task.after`, the keys that its elements wait for."""
    retried_partners: dict[int, "NewTask"] = field(default_factory=dict)
    """Those of the partners that the same batch runs again, each with its retry."""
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
    needs_locks = any(new.task.after or new.task.singleton for new in everything)
    guess = None if needs_locks else store.new_ids.guess(len(everything))
    while True:
        try:
            if guess and await _enqueue_on_guess(store, submissions, guess, request_keys):
                break
            new_ids = await store.new_ids.allot(len(everything), request_keys)
            await (_enqueue_locking if needs_locks else _enqueue)(store, submissions, new_ids)
            break
        except NewNamesakeError:
            pass
        except Exception as error:
            # The next look finds the task that has the request key.
            if not is_race_for_request_key(error):
                raise
        guess = None
    for new in everything:
        if new.view:
            store.specs.add(new.number, new.view.spec)


async def _enqueue_on_guess(
    store: TaskStore, submissions: Sequence[Submission], guess: NewIds, request_keys: list[str]
) -> bool:
    """Takes one round trip, and says whether the guess was right."""
    change = Change(store.database, guess.now, {}, {})
    await _add_tasks(change, _assign_numbers(submissions, guess), set())
    change.gather(store.blobs)
    version = await store.new_ids.write_if_right(change.writes, guess, request_keys)
    if version is not None:
        store.note_commit(change, version)
    return version is not None


async def _enqueue(store: TaskStore, submissions: Sequence[Submission], new_ids: NewIds) -> None:
    """With nothing to lock, one statement is the transaction."""
    change = Change(store.database, new_ids.now, {}, {})
    await _add_tasks(change, _assign_numbers(submissions, new_ids), set())
    await store.commit(change)


async def _enqueue_locking(
    store: TaskStore, submissions: Sequence[Submission], new_ids: NewIds
) -> None:
    """Locks the tasks that the new ones wait for."""
    fresh = _assign_numbers(submissions, new_ids)
    dependants = [new for new in fresh if new.task.after]
    edges = {edge async for new in in_slices(dependants) for edge in _edges(new)}
    has_singleton = any(new.task.singleton for new in fresh)
    keyed = [(task_key(new.number), new.task) for new in fresh] if has_singleton else []
    if has_singleton:
        edges |= await singleton_edges(store.database, keyed)
    async with change_tasks(store, {edge.on_key for edge in edges}) as change:
        if has_singleton:
            await confirm_edges(change, keyed, edges)
        await _add_tasks(change, fresh, {edge.key for edge in edges})
        add_dependencies(change, edges)


async def _add_tasks(change: Change, fresh: list[NewTask], blocked: set[int]) -> None:
    rows = [_add_task(change, new, blocked) async for new in in_slices(fresh)]
    inputs = {(new.number, file.sha256) for new in fresh for file in new.task.inputs if file.sha256}
    insert_tasks(change, rows, inputs)


def _assign_numbers(submissions: Sequence[Submission], new_ids: NewIds) -> list[NewTask]:
    """Gives each task an id, and returns those that are neither repeats nor refused."""
    unused, known = iter(new_ids.numbers), new_ids.known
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
    return [
        Edge(key + (on_key & INDEX_MASK if one.paired else 0), on_key, one.condition, one.group)
        for position, one in enumerate(new.task.after)
        for on_key in (_partners(new, position) if one.paired else [parse_task_id(one.id)])
    ]


def _partners(new: NewTask, position: int) -> list[int]:
    """The element that each one waits for. Those of a retry may be in several arrays."""
    assert new.array
    dependency = new.task.after[position]
    if position not in new.partners:
        array = parse_task_id(dependency.id)
        return [array + index + 1 for index in new.array.indices()]
    keys = [
        task_key(retry.number, array_index(key))
        if (retry := new.retried_partners.get(key))
        else key
        for key in new.partners[position]
    ]
    if len(arrays := set(map(head_key, keys))) == 1:
        dependency.id = format_task_id(*arrays)
    return keys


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
