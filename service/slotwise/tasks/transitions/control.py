"""What an owner can do to an unfinished task: cancel, hold, release and move it."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

from slotwise.common.ids import format_first_ids, format_task_id, head_key
from slotwise.common.suspension import SUSPENDED
from slotwise.server.errors import denied, failed_precondition, invalid, reading
from slotwise.server.tokens import Caller, Role
from slotwise.tasks.checks import MAX_PRIORITY, check_range, check_text, check_time_limit
from slotwise.tasks.queries.finder import TaskFinder, check_filter
from slotwise.tasks.queries.views import View
from slotwise.tasks.rules import RulesCache, check_caps
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.listing import has_element_outside, is_in_states, wanted_states
from slotwise.tasks.store.rows import (
    UNFINISHED,
    UNMADE,
    ArrayRow,
    LiveRow,
    TaskState,
    is_running,
    unmade,
)
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.transitions.arrays import Check, Transition, align, apply_to_task, expand
from slotwise.tasks.transitions.cancel import cancel
from slotwise.tasks.transitions.hold import move, release
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.move import Move, check_move
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import MoveTaskRequest, TaskFilter

# Beyond this many unmade elements a cancel answers first, and the workers finish the job.
_CANCELLED_IN_THE_CALL = 200_000
# The same for elements that have rows, after any change to their array.
_PAGES_ALIGNED_IN_THE_CALL = 10
_ELEMENTS_NAMED = 5


class TaskControl:
    def __init__(self, store: TaskStore, finder: TaskFinder, rules: RulesCache) -> None:
        self._store = store
        self._finder = finder
        self._rules = rules
        self._cancels: set[asyncio.Task[int]] = set()

    async def cancel(self, key: int, force: bool) -> bool:
        """Cancels a task, an array or an element. Gives False if it had already ended."""
        row = await self._apply(key, partial(cancel, force=force))
        if 0 < unmade(row) <= _CANCELLED_IN_THE_CALL:
            while await expand(self._store, key, follow_up=False):
                pass
        return row is not None

    async def cancel_matching(self, asked: TaskFilter, caller: Caller, force: bool) -> int:
        """Cancels every task that matches, and goes on even if the caller stops waiting."""
        wanted = _cancellable(asked, caller)
        cancelling = asyncio.create_task(self._cancel_all(wanted, caller, force))
        self._cancels.add(cancelling)
        cancelling.add_done_callback(self._cancels.discard)
        return await asyncio.shield(cancelling)

    async def _cancel_all(self, wanted: TaskFilter, caller: Caller, force: bool) -> int:
        order = _CancelOrder(wanted_states(wanted), wanted.queue, force)
        cancelled = position = 0
        while wanted.states or wanted.suspended:
            found = await self._finder.find(wanted, caller, position, PAGE_SIZE + 1)
            keys = [key for _, key in found[:PAGE_SIZE]]
            cancelled += await self._cancel_page(keys, order)
            if len(found) <= PAGE_SIZE:
                break
            position = found[PAGE_SIZE][0]
        return cancelled

    async def _cancel_page(self, keys: list[int], order: "_CancelOrder") -> int:
        page = await self._cancel_plain(keys, order)
        for key, size in page.arrays:
            if not order.queue:
                page.cancelled += size * await self.cancel(key, order.force)
            elif await self._cancel_array_if_all_in_queue(key, order):
                page.cancelled += size
            else:
                in_queue = replace(order, states=UNFINISHED)
                page.cancelled += await self._cancel_elements(key, in_queue)
        for key in page.partly_suspended:
            page.cancelled += await self._cancel_elements(key, replace(order, states={SUSPENDED}))
        if page.unmade:
            # Elements are made in order, so once the last of these has a row they all do.
            await apply_to_task(self._store, page.unmade[-1], lambda change, row: None)
            page.cancelled += (await self._cancel_plain(page.unmade, order)).cancelled
        return page.cancelled

    async def _cancel_array_if_all_in_queue(self, key: int, order: "_CancelOrder") -> bool:
        # The array's lock keeps any element from moving between the look and the cancel.
        async with change_tasks(self._store, [key], Detail.SUMMARY) as change:
            head = change.rows.get(key)
            if not head or head.queue != order.queue:
                return False
            if await has_element_outside(change, key, order.queue):
                return False
            cancel(change, head, order.force)
        await self.cancel(key, order.force)
        return True

    async def _cancel_elements(self, key: int, order: "_CancelOrder") -> int:
        """Cancels the part of an array that matches, and leaves the rest to run."""
        cancelled, cursor = 0, key
        while True:
            heads = await self._finder.existing([key])
            while keys := await self._store.elements_after(cursor):
                cancelled += (await self._cancel_plain(keys, order)).cancelled
                cursor = keys[-1]
            more = any(unmade(head.live) and head.row.queue == order.queue for head in heads)
            if not (more and TaskState.PENDING in order.states):
                return cancelled
            await expand(self._store, key, follow_up=False)
            # An array may list its indexes in any order, so new rows can come before the cursor.
            cursor = key

    async def _cancel_plain(self, keys: list[int], order: "_CancelOrder") -> "_Page":
        """Cancels a page in a transaction of its own, so that no claim or result waits for it."""
        async with change_tasks(self._store, keys, Detail.SUMMARY) as change:
            return _cancel_plain(change, keys, order)

    async def change(self, view: View, transition: Transition) -> None:
        """Applies a hold, and refuses if the task is running or has ended."""
        task_id = format_task_id(view.key)
        row = await self._apply(view.key, transition)
        if row is None:
            raise failed_precondition(f"task {task_id} has ended")
        if is_running(row):
            raise failed_precondition(f"task {task_id} is already running")

    async def release(self, view: View) -> None:
        """Releasing what is not held changes nothing, so the call is safe to repeat."""
        await self._apply(view.key, release)

    async def move(self, view: View, request: MoveTaskRequest, caller: Caller) -> None:
        priority = request.priority if request.HasField("priority") else None
        changes_place = bool(request.queue) or priority is not None
        if request.HasField("time_limit"):
            with reading("time_limit"):
                check_time_limit(request.time_limit)
        elif not changes_place:
            raise invalid("queue", "give a queue, a priority or a time limit")
        with reading("queue"):
            check_text(request.queue)
        with reading("priority"):
            check_range(request.priority, MAX_PRIORITY)
        moved = view.to_task()
        given = request.queue or (view.live.given_queue if view.live else moved.queue)
        moved.MergeFrom(Task(queue=given, priority=priority))
        rules = await self._rules.of_pool(moved.pool)
        if limit_ms := request.time_limit.ToMilliseconds():
            moved.time_limit.FromMilliseconds(limit_ms)
        if changes_place:
            check_caps(rules, moved, caller)
        queue = (given, rules.queue_name(moved.namespace, given)) if request.queue else None
        to = Move(queue, priority, limit_ms or None)
        if not await self._apply(view.key, partial(move, to=to), partial(check_move, rules, to)):
            raise failed_precondition(f"task {format_task_id(view.key)} has ended")

    async def time_limit_notes(self, array: Task, caller: Caller) -> list[str]:
        """After a move, names the running elements that were already past the new time limit."""
        running = TaskFilter(parent=array.id, states=[Task.RUNNING])
        keys = [key for _, key in await self._finder.find(running, caller, 0, PAGE_SIZE)]
        # Locking an element gives it its array's limit, if it can take it.
        async with change_tasks(self._store, keys) as change:
            kept = [
                row.key
                for row in filter(None, map(change.to_run, keys))
                if is_running(row) and row.time_limit_ms != array.time_limit.ToMilliseconds()
            ]
        names = format_first_ids(kept, _ELEMENTS_NAMED)
        note = f"array {array.id} has its new time limit, except where it has already passed"
        return [f"{note}: {names}"] if kept else []

    async def _apply(
        self, key: int, transition: Transition, check: Check | None = None
    ) -> LiveRow | None:
        """Commits the change, then aligns some of an array's elements for the reply to show."""
        row = await apply_to_task(self._store, key, transition, check)
        cursor = key if isinstance(row, ArrayRow) else None
        for _ in range(_PAGES_ALIGNED_IN_THE_CALL):
            if cursor is None:
                break
            cursor = await align(self._store, cursor, follow_up=False)
        return row


def _cancellable(asked: TaskFilter, caller: Caller) -> TaskFilter:
    check_filter(asked)
    if asked.bot:
        raise invalid("filter.bot", "a cancel can't choose by bot; drain the bot with a deadline")
    wanted = TaskFilter()
    wanted.CopyFrom(asked)
    wanted.or_any_element = False
    if caller.role is not Role.ADMIN:
        if asked.user not in ("", caller.name):
            raise denied("only an admin may cancel other users' tasks")
        wanted.user = caller.name
    unfinished = {Task.State.Value(state) for state in UNFINISHED}
    wanted.states[:] = unfinished.intersection(
        asked.states or (() if asked.suspended else unfinished)
    )
    return wanted


@dataclass(frozen=True, slots=True)
class _CancelOrder:
    """The parts of a filter that are checked again under each row's lock, and how to cancel."""

    states: Collection[str]
    queue: str
    force: bool


@dataclass(slots=True)
class _Page:
    """What one transaction cancelled, and the arrays and unmade elements that it left."""

    cancelled: int = 0
    arrays: list[tuple[int, int]] = field(default_factory=list)
    """The key of each array, and how many of its elements are unfinished."""
    partly_suspended: list[int] = field(default_factory=list)
    """The arrays that match only by their suspended elements."""
    unmade: list[int] = field(default_factory=list)


def _cancel_plain(change: Change, keys: list[int], order: _CancelOrder) -> _Page:
    page, states, force = _Page(), order.states, order.force
    for key in keys:
        row = change.rows.get(key)
        if row is None:
            if unmade(change.rows.get(head_key(key))):
                page.unmade.append(key)
        elif isinstance(row, ArrayRow) and row.state not in states:
            if SUSPENDED in states and row.suspended:
                page.partly_suspended.append(key)
        # A task that was found pending may have started since, or moved.
        elif is_in_states(row, states) and not (
            row.cancel_forced if force else row.cancel_requested
        ):
            if isinstance(row, ArrayRow):
                page.arrays.append((key, _unfinished_elements(row)))
            elif order.queue in ("", row.queue):
                page.cancelled += 1
                cancel(change, row, force)
    return page


def _unfinished_elements(head: ArrayRow) -> int:
    return sum(head.array_counts.get(state, 0) for state in (UNMADE, *UNFINISHED))
