"""Tasks as callers see them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from slotwise.common.ids import (
    INDEX_BITS,
    array_index,
    format_task_id,
    head_key,
    reservation_name,
)
from slotwise.server.errors import not_found
from slotwise.tasks.store.rows import (
    UNMADE,
    ArrayRow,
    LiveRow,
    TaskState,
    ToRun,
    is_suspended,
    set_time,
    unmade,
)
from slotwise.tasks.store.specs import Detail, Spec
from slotwise.tasks.store.tasks import EndedRow, TaskStore
from slotwise.v1.task_pb2 import Attempt, Task

VIEWS_READ_AT_ONCE = 250
"""Reading this many holds up the event loop for only a few milliseconds."""


@dataclass(slots=True)
class View:
    """What the database holds of one task, array or element at one moment."""

    key: int
    spec: Spec
    row: LiveRow | EndedRow
    ended_attempts: list[bytes]

    @property
    def live(self) -> LiveRow | None:
        return None if isinstance(self.row, EndedRow) else self.row

    @property
    def array_counts(self) -> dict[str, int]:
        return {} if isinstance(self.row, ToRun) else self.row.array_counts or {}

    @property
    def is_array(self) -> bool:
        return bool(self.array_counts)

    def attempts(self) -> list[Attempt]:
        attempts = [Attempt.FromString(detail) for detail in self.ended_attempts]
        if isinstance(self.row, ToRun) and self.row.claims and self.row.state == TaskState.RUNNING:
            # Some members of a gang may have reported, but the attempt runs until all have.
            running = Attempt()
            running.CopyFrom(self.row.claims.attempt)
            running.state = Attempt.RUNNING
            running.ClearField("exit_code")
            attempts.append(running)
        return attempts

    def to_task(self, private: bool = False) -> Task:
        """The task for a reply. `private` includes what only the owner and admins may see."""
        task, row = Task(), self.row
        task.CopyFrom(self.spec.task if private else self.spec.public)
        if private and self.spec.detail is not Detail.WHOLE:
            task.abridged = True
        task.state = Task.State.Value(row.state)
        task.queue, task.priority = row.queue, row.priority
        if row.time_limit_ms:
            task.time_limit.FromMilliseconds(row.time_limit_ms)
        if array_index(self.key) is not None:
            task.id = format_task_id(self.key)
            task.array = ""
        if attempts := self.attempts():
            task.attempts.extend(attempts)
            task.start_time.CopyFrom(attempts[-1].start_time)
        if not isinstance(row, EndedRow):
            self._describe_live(task, row)
        else:
            task.hold = False
            task.message = row.message or ""
            task.array_counts.update(row.array_counts or {})
            set_time(task.end_time, row.ended_at)
            last = attempts[-1] if attempts else Attempt()
            # A late result's exit code of 0 must not make a lost task look as if it succeeded.
            is_telling = last.exit_code or last.state != Attempt.BOT_DIED
            is_cause = Attempt.State.Name(last.state) == row.state
            if last.HasField("exit_code") and is_cause and is_telling:
                task.exit_code = last.exit_code
            # The row has the time at which the result arrived, from which retention counts.
            if is_cause and last.state in (Attempt.SUCCEEDED, Attempt.FAILED, Attempt.TIMED_OUT):
                task.end_time.CopyFrom(last.end_time)
        return task

    def _describe_live(self, task: Task, row: LiveRow) -> None:
        task.hold = row.held
        task.cancel_requested = row.cancel_requested
        task.suspended = is_suspended(row)
        if isinstance(row, ArrayRow):
            task.suspended_elements = row.suspended
            for state, count in row.array_counts.items():
                task.array_counts[row.state_of_unmade if state == UNMADE else state] += count
        elif row.reservation_id:
            task.requeue_requested = bool(row.claims and row.claims.requeue_requested)
            to_run = task.task_to_run
            to_run.shard = self.spec.shard(row.slice_index)
            to_run.id = row.to_run_id
            to_run.slice_index = row.slice_index
            to_run.reservation = reservation_name(row.pool, row.reservation_id)
            if row.expires_at:
                set_time(to_run.expire_time, row.expires_at)


async def read_views(store: TaskStore, keys: Collection[int]) -> dict[int, View]:
    """A view of each key that is a task. Of a large task's spec it has only the summary."""
    ordered = list(keys)
    views: dict[int, View] = {}
    for start in range(0, len(ordered), VIEWS_READ_AT_ONCE):
        views |= await _read_page(store, ordered[start : start + VIEWS_READ_AT_ONCE])
    return views


async def _read_page(store: TaskStore, keys: list[int]) -> dict[int, View]:
    found = await store.read_with_attempts({*keys, *map(head_key, keys)})
    specs = await store.specs.load(
        store.database, (key >> INDEX_BITS for key in keys), Detail.SUMMARY
    )
    views = {
        key: View(key, spec, row, attempts)
        for key, (row, attempts) in found.items()
        if (spec := specs.get(key >> INDEX_BITS))
    }
    without_rows = defaultdict(set)
    for key in keys:
        if key not in views and (head := views.get(head_key(key))) and unmade(head.live):
            without_rows[head.key].add(key - head.key - 1)
    for key, indices in without_rows.items():
        if array := (await in_detail(store, views[key], Detail.OUTLINE)).spec.array:
            for index in array.among(indices):
                views[key + index + 1] = _unmade_element(views[key], key + index + 1)
    return views


async def in_detail(store: TaskStore, view: View, detail: Detail) -> View:
    """The same view, with at least so much of its spec."""
    if view.spec.detail >= detail:
        return view
    number = view.key >> INDEX_BITS
    specs = await store.specs.load(store.database, [number], detail)
    if number not in specs:
        raise not_found("id", f"there is no task {format_task_id(view.key)}")
    return replace(view, spec=specs[number])


def _unmade_element(array: View, key: int) -> View:
    head = array.live
    assert isinstance(head, ArrayRow)
    row = head.element(key, head.state_of_unmade)
    row.cancel_requested = head.cancel_requested
    return View(key, array.spec, row, [])
