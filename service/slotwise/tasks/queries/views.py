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
from slotwise.db.bulk import integers
from slotwise.server.errors import not_found
from slotwise.tasks.store.rows import COLUMN_COUNT, COLUMNS, UNMADE, TaskState, ToRun
from slotwise.tasks.store.specs import Detail, Spec
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.arrays import unmade
from slotwise.tasks.transitions.tries import set_time
from slotwise.v1.task_pb2 import Attempt, Task

VIEWS_READ_AT_ONCE = 250
"""So many hold up the event loop for only a few milliseconds."""

# One statement, so one snapshot: a task is never seen between its two tables.
_READ = f"""
    SELECT k, live.*, ended.*,
        (SELECT array_agg(detail ORDER BY number) FROM attempt WHERE key = k)
    FROM unnest(%s::bigint[]) AS k
    LEFT JOIN LATERAL (SELECT {COLUMNS} FROM task_to_run WHERE key = k LIMIT 1) AS live ON true
    LEFT JOIN LATERAL (
        SELECT state, queue, priority, date_part('epoch', ended_at), message, array_counts
        FROM task_result WHERE key = k LIMIT 1) AS ended ON true"""


@dataclass(slots=True)
class EndedRow:
    state: str
    queue: str
    priority: int
    ended_at: float
    message: str | None
    array_counts: dict[str, int] | None


@dataclass(slots=True)
class View:
    key: int
    spec: Spec
    row: ToRun | EndedRow
    ended_attempts: list[bytes]

    @property
    def live(self) -> ToRun | None:
        return self.row if isinstance(self.row, ToRun) else None

    @property
    def is_array(self) -> bool:
        return self.row.array_counts is not None

    def attempts(self) -> list[Attempt]:
        attempts = [Attempt.FromString(detail) for detail in self.ended_attempts]
        if self.live and self.live.claims and self.live.state == TaskState.RUNNING:
            # Some members of a gang may have reported, but the attempt runs until all have.
            running = Attempt()
            running.CopyFrom(self.live.claims.attempt)
            running.state = Attempt.RUNNING
            running.ClearField("exit_code")
            attempts.append(running)
        return attempts

    def to_task(self, private: bool = False) -> Task:
        """`private` includes what only the owner and admins may see."""
        task, row = Task(), self.row
        task.CopyFrom(self.spec.task if private else self.spec.public)
        if private and self.spec.detail is not Detail.WHOLE:
            task.abridged = True
        task.state = Task.State.Value(row.state)
        task.queue, task.priority = row.queue, row.priority
        if array_index(self.key) is not None:
            task.id = format_task_id(self.key)
            task.array = ""
        if attempts := self.attempts():
            task.attempts.extend(attempts)
            task.start_time.CopyFrom(attempts[-1].start_time)
        if isinstance(row, ToRun):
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
        return task

    def _describe_live(self, task: Task, row: ToRun) -> None:
        task.hold = row.held
        task.cancel_requested = row.cancel_requested
        for state, count in (row.array_counts or {}).items():
            task.array_counts[state_of_unmade(row) if state == UNMADE else state] += count
        if row.reservation_id:
            to_run = task.task_to_run
            to_run.shard = self.spec.shard(row.slice_index)
            to_run.id = row.to_run_id
            to_run.slice_index = row.slice_index
            to_run.reservation = reservation_name(row.pool, row.reservation_id)
            if row.expires_at:
                set_time(to_run.expire_time, row.expires_at)


def state_of_unmade(head: ToRun) -> TaskState:
    return TaskState.WAITING if head.held or head.blocked else TaskState.PENDING


async def read_views(store: TaskStore, keys: Collection[int]) -> dict[int, View]:
    """Those of the keys that are tasks, each with its summary."""
    ordered = list(keys)
    views: dict[int, View] = {}
    for start in range(0, len(ordered), VIEWS_READ_AT_ONCE):
        views |= await _read_page(store, ordered[start : start + VIEWS_READ_AT_ONCE])
    return views


async def _read_page(store: TaskStore, keys: list[int]) -> dict[int, View]:
    found = await store.database.rows(_READ, integers({*keys, *map(head_key, keys)}))
    specs = await store.specs.load(
        store.database, (key >> INDEX_BITS for key in keys), Detail.SUMMARY
    )
    views = {}
    for key, *columns, attempts in found:
        live, ended = columns[:COLUMN_COUNT], columns[COLUMN_COUNT:]
        spec = specs.get(key >> INDEX_BITS)
        if spec and (live[0] or ended[0]):
            row = ToRun.from_row(tuple(live)) if live[0] else EndedRow(*ended)
            views[key] = View(key, spec, row, attempts or [])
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
    assert head
    row = ToRun(key, state_of_unmade(head), head.user_name, head.pool, head.queue, head.priority)
    row.held, row.blocked = head.held, head.blocked
    row.cancel_requested = head.cancel_requested
    return View(key, array.spec, row, [])
