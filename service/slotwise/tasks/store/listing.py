"""Finding the keys of the tasks that match a filter, a page at a time."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    FromClause,
    Integer,
    Select,
    Text,
    cast,
    literal_column,
    or_,
    select,
    union_all,
)
from sqlalchemy.dialects.postgresql import JSONB, array

from slotwise.common.ids import INDEX_BITS, INDEX_MASK, last_key, task_key
from slotwise.common.suspension import SUSPENDED
from slotwise.db.bulk import integers
from slotwise.db.schema.tasks import ended_attempt, task, task_result, task_to_run
from slotwise.db.statements import Query
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.deltas import counts_sql, state_sql
from slotwise.tasks.store.rows import UNFINISHED, LiveRow, TaskState, is_suspended
from slotwise.tasks.store.tasks import EndedRow, TaskStore
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import TaskFilter


class QueueAndLimit(NamedTuple):
    queue: str
    time_limit_ms: int | None
    is_running: bool


_SUCCEEDED = literal_column(f"'{TaskState.SUCCEEDED}'", Text)
_MATCHING_ELEMENTS = Query(
    int,
    " UNION ALL ".join(
        f"SELECT key FROM {table} WHERE key = ANY(%(keys)s::bigint[]) "
        f"AND (state = ANY(%(states)s::text[]) {also}) AND %(queue)s::text IN ('', queue)"
        for table, also in (
            ("task_to_run", f"OR suspended > 0 AND '{SUSPENDED}' = ANY(%(states)s::text[])"),
            ("task_result", ""),
        )
    ),
)
_ELEMENT_OUTSIDE_QUEUE = Query(
    int,
    """SELECT key FROM task_to_run
    WHERE key > %(key)s::bigint AND key <= %(last)s::bigint AND queue <> %(queue)s::text LIMIT 1""",
)
_QUEUES_AND_LIMITS = Query(
    QueueAndLimit,
    """SELECT DISTINCT queue, time_limit_ms, state = 'RUNNING' AS is_running FROM task_to_run
    WHERE key > %(key)s::bigint AND key <= %(last)s::bigint""",
)


def wanted_states(wanted: TaskFilter) -> set[str]:
    """The names of the filter's states, among which may be `SUSPENDED`."""
    names = {Task.State.Name(state) for state in wanted.states}
    return names | {SUSPENDED} if wanted.suspended else names or set(TaskState)


def is_in_states(row: LiveRow | EndedRow, states: Collection[str]) -> bool:
    return row.state in states or (
        SUSPENDED in states and not isinstance(row, EndedRow) and is_suspended(row)
    )


def _keys_on_bot(wanted: TaskFilter, low: int, high: int) -> CompoundSelect[Any]:
    """The keys in that range that have an attempt on the filter's bot."""
    is_only_running = wanted_states(wanted) <= {TaskState.RUNNING, SUSPENDED}
    return union_all(
        *(
            select(table.c.key).where(
                table.c.bots.bool_op("@>")([wanted.bot]), table.c.key.between(low, high)
            )
            for table in ([task_to_run] if is_only_running else [task_to_run, ended_attempt])
        )
    )


def _is_on_bot(number: ColumnElement[Any], wanted: TaskFilter, before: int) -> ColumnElement[bool]:
    keys = _keys_on_bot(wanted, 0, task_key(before)).subquery()
    return number.in_(select(keys.c.key.op(">>")(literal_column(str(INDEX_BITS), Integer))))


def _conditions(wanted: TaskFilter, namespaces: Collection[str]) -> list[ColumnElement[bool]]:
    columns = {
        task.c.user_name: wanted.user,
        task.c.pool: wanted.pool,
        task.c.namespace: wanted.namespace,
        task.c.project: wanted.project,
        task.c.name: wanted.name,
    }
    conditions = [column == value for column, value in columns.items() if value]
    if wanted.name_part:
        conditions.append(task.c.name.icontains(wanted.name_part, autoescape=True))
    if wanted.tags:
        conditions.append(task.c.tags.bool_op("@>")(list(wanted.tags)))
    if namespaces:
        conditions.append(task.c.namespace.in_(namespaces))
    return conditions


def _single_matches(table: FromClause, states: set[str], wanted: TaskFilter) -> ColumnElement[bool]:
    matches: ColumnElement[bool] = table.c.state.in_(sorted(states))
    if SUSPENDED in states:
        matches |= table.c.suspended > 0
    if wanted.queue:
        matches &= table.c.queue == wanted.queue
    return table.c.array_counts.is_(None) & matches


def _array_matches(table: FromClause, states: set[str], wanted: TaskFilter) -> ColumnElement[bool]:
    state: ColumnElement[str] = table.c.state
    counts = cast(table.c.array_counts, JSONB)
    if table is task_to_run:
        # An array's own row lags behind its deltas.
        counts = cast(literal_column(counts_sql(task_to_run.name)), JSONB)
        if not states >= UNFINISHED:
            state = cast(literal_column(state_sql(task_to_run.name)), Text)
    matches: ColumnElement[bool] = state.in_(sorted(states))
    if SUSPENDED in states:
        matches |= table.c.suspended > 0
    if wanted.or_any_element and wanted.states:
        # An array that succeeded has no other elements, and saying so lets an index serve.
        matches |= (table.c.state != _SUCCEEDED) & counts.has_any(
            array(sorted(wanted_states(wanted)))
        )
    if wanted.queue:
        matches &= _has_queue(table, wanted.queue)
    return table.c.array_counts.is_not(None) & matches


def _has_queue(arrays: FromClause, queue: str) -> ColumnElement[bool]:
    """An array is in its own queue, and in that of each of its elements."""
    key = arrays.c.key
    has_element = (
        select(element.c.key)
        .where(element.c.key > key, element.c.key <= key + INDEX_MASK, element.c.queue == queue)
        .exists()
        for element in (task_to_run.alias(), task_result.alias())
    )
    return or_(arrays.c.queue == queue, *has_element)


def _recent_results(since: datetime) -> FromClause:
    """These are read first. The planner would otherwise walk all of a user's tasks for a page."""
    columns = task_result.c
    return (
        select(columns.key, columns.state, columns.queue, columns.array_counts)
        .where(columns.ended_at >= since, columns.key.op("&")(INDEX_MASK) < 1)
        .cte("recent")
        .prefix_with("MATERIALIZED")
    )


def _newest(
    table: FromClause,
    matches: ColumnElement[bool],
    wanted: TaskFilter,
    namespaces: Collection[str],
    before: int,
) -> Select[Any]:
    """The numbers of the table's rows that match, and that also fit the rest of the filter."""
    is_ended = table is not task_to_run
    is_recent = is_ended and table is not task_result
    key, bits = table.c.key, literal_column(str(INDEX_BITS), Integer)
    query = (
        select(key.op(">>")(bits).label("id"))
        .select_from(table)
        .where(matches, key < task_key(before))
    )
    if wanted.bot:
        query = query.where(_is_on_bot(key.op(">>")(bits), wanted, before))
    texts = (wanted.pool, wanted.namespace, wanted.project, wanted.name, wanted.name_part)
    asks_more = any((*texts, wanted.tags, namespaces))
    if asks_more or (wanted.user and is_ended):
        same = key == task.c.id.op("<<")(bits)
        # With both forms, the planner can look up either table from the other.
        query = query.join(task, same & (key.op(">>")(bits) == task.c.id) if is_recent else same)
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
    if wanted.states or wanted.suspended or wanted.queue or wanted.HasField("ended_after"):
        states = wanted_states(wanted)
        results: FromClause = task_result
        if wanted.HasField("ended_after"):
            results = _recent_results(wanted.ended_after.ToDatetime(UTC))
        # Arrays are sought apart. Their subqueries would make a scan of all rows ten times slower.
        parts = [
            _newest(table, matches(table, some, wanted), wanted, namespaces, before).limit(limit)
            for table, some in (
                (task_to_run, states & {*UNFINISHED, SUSPENDED}),
                (results, states - {*UNFINISHED, SUSPENDED}),
            )
            if some or (wanted.or_any_element and table is task_to_run)
            for matches in (_single_matches, _array_matches)
        ]
        number = union_all(*parts).subquery().c.id
        query = select(number)
    else:
        number = task.c.id
        query = select(number).where(number < before, *_conditions(wanted, namespaces))
        if wanted.bot:
            query = query.where(_is_on_bot(number, wanted, before))
    rows = await store.database.report(query.order_by(number.desc()).limit(limit))
    return [task_key(row.id) for row in rows]


async def keys_on_bot(
    store: TaskStore, key: int, wanted: TaskFilter, *, is_array: bool
) -> set[int]:
    """Those of an array's elements, or of a single task, that have an attempt on the bot."""
    query = _keys_on_bot(wanted, key, last_key(key) if is_array else key)
    return {row.key for row in await store.database.report(select(query.subquery().c.key))}


async def has_element_outside(change: Change, key: int, queue: str) -> bool:
    """Whether an unfinished element of a locked array is in any other queue."""
    return bool(
        await change.connection.fetch(
            _ELEMENT_OUTSIDE_QUEUE, key=key, last=last_key(key), queue=queue
        )
    )


async def queues_and_limits(change: Change, key: int) -> list[QueueAndLimit]:
    """Each pair of a queue and a time limit among the unfinished elements of a locked array."""
    return await change.connection.fetch(_QUEUES_AND_LIMITS, key=key, last=last_key(key))


async def matching_elements(store: TaskStore, keys: Iterable[int], wanted: TaskFilter) -> set[int]:
    """Those of the keys whose rows have the filter's state and queue."""
    states = sorted(wanted_states(wanted))
    return set(
        await store.database.fetch(
            _MATCHING_ELEMENTS, keys=integers(keys), states=states, queue=wanted.queue
        )
    )
