"""Finding the keys of the tasks that match a filter, a page at a time."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Integer, Select, Table, literal_column, select, union_all

from slotwise.common.ids import INDEX_BITS, INDEX_MASK, task_key
from slotwise.db.bulk import integers
from slotwise.db.schema.tasks import task, task_result, task_to_run
from slotwise.tasks.queries.views import View, state_of_unmade
from slotwise.tasks.store.rows import UNFINISHED, TaskState
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.arrays import unmade
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import TaskFilter

_ELEMENTS_SCANNED_AT_ONCE = 20_000

_MATCHING_ELEMENTS = " UNION ALL ".join(
    f"SELECT key FROM {table} WHERE key = ANY(%s::bigint[]) "
    "AND state = ANY(%s::text[]) AND %s::text IN ('', queue)"
    for table in ("task_to_run", "task_result")
)


def _states(wanted: TaskFilter) -> set[str]:
    return {Task.State.Name(state) for state in wanted.states} or set(TaskState)


def _conditions(wanted: TaskFilter, namespaces: Collection[str]) -> list[ColumnElement[bool]]:
    columns = {
        task.c.user_name: wanted.user,
        task.c.pool: wanted.pool,
        task.c.namespace: wanted.namespace,
        task.c.name: wanted.name,
    }
    conditions = [column == value for column, value in columns.items() if value]
    if wanted.tags:
        conditions.append(task.c.tags.bool_op("@>")(list(wanted.tags)))
    if namespaces:
        conditions.append(task.c.namespace.in_(namespaces))
    return conditions


def _in_states(
    table: Table, states: set[str], wanted: TaskFilter, namespaces: Collection[str], before: int
) -> Select[Any]:
    key, bits = table.c.key, literal_column(str(INDEX_BITS), Integer)
    query = (
        select(key.op(">>")(bits).label("id"))
        .select_from(table)
        .where(table.c.state.in_(sorted(states)), key < task_key(before))
    )
    if wanted.queue:
        query = query.where(table.c.queue == wanted.queue)
    asks_more = wanted.pool or wanted.namespace or wanted.name or wanted.tags or namespaces
    if asks_more or (wanted.user and table is task_result):
        query = query.join(task, key == task.c.id.op("<<")(bits))
        conditions = _conditions(wanted, namespaces)
        return query.where(task.c.id < before, *conditions).order_by(task.c.id.desc())
    if wanted.user:
        query = query.where(table.c.user_name == wanted.user)
    # Given `= 0`, the planner expects so few rows that it reads and sorts them all for each page.
    return query.where(key.op("&")(INDEX_MASK) < 1).order_by(key.desc())


async def list_tasks(
    store: TaskStore, wanted: TaskFilter, namespaces: Collection[str], before: int, limit: int
) -> list[int]:
    """Whole tasks numbered below `before`, newest first. No `namespaces` means all."""
    if wanted.states or wanted.queue:
        states = _states(wanted)
        parts = [
            _in_states(table, its_states, wanted, namespaces, before).limit(limit)
            for table, its_states in (
                (task_to_run, states & UNFINISHED),
                (task_result, states - UNFINISHED),
            )
            if its_states
        ]
        number = union_all(*parts).subquery().c.id
        query = select(number)
    else:
        number = task.c.id
        query = select(number).where(number < before, *_conditions(wanted, namespaces))
    rows = await store.database.report(query.order_by(number.desc()).limit(limit))
    return [task_key(row[0]) for row in rows]


def _spec_matches(spec: Task, wanted: TaskFilter) -> bool:
    names = ("user", "pool", "namespace", "name")
    same = all(getattr(wanted, name) in ("", getattr(spec, name)) for name in names)
    return same and set(wanted.tags) <= set(spec.tags)


async def list_elements(
    store: TaskStore, parent: View, wanted: TaskFilter, position: int, limit: int
) -> list[tuple[int, int]]:
    """Pairs of position and key, from `position` on, in the order that the array lists them."""
    states, array = _states(wanted), parent.spec.array
    if not _spec_matches(parent.spec.task, wanted):
        return []
    if not (parent.is_array and array):
        matches = parent.row.state in states and wanted.queue in ("", parent.row.queue)
        return [(0, parent.key)] if matches and not position else []

    def keys_between(start: int, stop: int) -> list[tuple[int, int]]:
        keys = (parent.key + index + 1 for index in array.indices(start, stop))
        return list(enumerate(keys, start))

    if not wanted.states and not wanted.queue:
        return keys_between(position, position + limit)
    head = parent.live
    made = array.size - unmade(head)
    found: list[tuple[int, int]] = []
    some_match = bool(states & (parent.row.array_counts or {}).keys())
    while some_match and position < made and len(found) < limit:
        page = keys_between(position, min(made, position + _ELEMENTS_SCANNED_AT_ONCE))
        parameters = (integers(key for _, key in page), sorted(states), wanted.queue)
        matching = {
            row[0] for row in await store.database.rows(_MATCHING_ELEMENTS, *parameters * 2)
        }
        found += [pair for pair in page if pair[1] in matching]
        position += len(page)
    if head and state_of_unmade(head) in states and wanted.queue in ("", head.queue):
        start = max(position, made)
        found += keys_between(start, start + limit)
    return found[:limit]
