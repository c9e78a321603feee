"""What is true of the service's tables at every commit, however busy the farm is."""

from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncConnection

from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, format_task_id
from slotwise.db.database import Database
from slotwise.tasks.store.deltas import counts_sql
from slotwise.tasks.store.dependencies import unmet_of
from slotwise.tasks.store.rows import UNFINISHED, UNMADE, ArraySetting, TaskState
from slotwise.v1.task_pb2 import Task

MAX_VIOLATIONS = 20

_LIVE_STATES = ", ".join(f"'{state}'" for state in sorted(UNFINISHED))
_FINAL_STATES = ", ".join(f"'{state}'" for state in TaskState if state not in UNFINISHED)

# A deleted task's rows go a few at a time, and meanwhile add up to nothing.
_KEPT = f"NOT EXISTS (SELECT FROM purge WHERE task_id = key >> {INDEX_BITS})"

_ROWS = f"""(
    SELECT key, state, ({counts_sql("task_to_run")})::json AS array_counts FROM task_to_run
    UNION ALL SELECT key, state, array_counts FROM task_result
)"""


def _head(key: str) -> str:
    return f"({key} & ~{INDEX_MASK}::bigint)"


def _no_item(kind: str, key: str) -> str:
    return f"NOT EXISTS (SELECT FROM push_queue AS item WHERE kind = '{kind}' AND {key})"


_NOT_TO_BE_ALIGNED = _no_item("align", "task_key >= head.key AND task_key < element.key")

# Each query gives the key of a task that breaks the invariant, and how it does.
_QUERIES = {
    "every task is either unfinished or has a result": f"""
        SELECT id << {INDEX_BITS}, 'it is neither unfinished nor has a result' FROM task
        WHERE NOT EXISTS (SELECT FROM task_to_run WHERE key = id << {INDEX_BITS})
            AND NOT EXISTS (SELECT FROM task_result WHERE key = id << {INDEX_BITS})
        UNION ALL
        SELECT key, 'it is unfinished and has a result'
        FROM task_to_run JOIN task_result USING (key)
        UNION ALL
        SELECT key, 'it is unfinished yet ' || state FROM task_to_run
        WHERE state NOT IN ({_LIVE_STATES})
        UNION ALL
        SELECT key, 'its result is ' || state FROM task_result WHERE state NOT IN ({_FINAL_STATES})
    """,
    "every row belongs to a task": f"""
        SELECT key, 'it has no task, but rows in ' || source FROM (
            SELECT key, 'task_to_run' AS source FROM task_to_run
            UNION ALL SELECT key, 'task_result' FROM task_result
            UNION ALL SELECT key, 'attempt' FROM attempt
            UNION ALL SELECT key, 'reuse' FROM reuse
            UNION ALL SELECT key, 'checkpoint' FROM checkpoint
            UNION ALL SELECT task_key, 'dependency' FROM dependency
            UNION ALL SELECT task_id << {INDEX_BITS}, 'task_file' FROM task_file
        ) AS found
        WHERE NOT EXISTS (SELECT FROM task WHERE id = key >> {INDEX_BITS}) AND {_KEPT}
    """,
    "a task has what its state needs": """
        SELECT key, 'it is ' || state || ' ' || fault FROM (
            SELECT key, state, CASE
                WHEN state <> 'RUNNING' AND suspended > 0 THEN 'and suspended'
                WHEN state = 'WAITING' AND NOT (held OR blocked) THEN 'for nothing'
                WHEN state = 'WAITING' AND secret IS NOT NULL THEN 'but can be claimed'
                WHEN state = 'WAITING' THEN NULL
                WHEN reservation_id IS NULL OR secret IS NULL THEN 'with no reservation'
                WHEN state = 'PENDING' AND (held OR blocked OR cancel_requested)
                    THEN 'though held, blocked or cancelled'
                WHEN state = 'RUNNING' AND claims IS NULL THEN 'with no claim'
            END AS fault
            FROM task_to_run WHERE array_counts IS NULL
        ) AS found WHERE fault IS NOT NULL
    """,
    "an array's counts match its elements": f"""
        SELECT key, format('it counts %s %s, and has %s',
            coalesce(stated.n, 0), state, coalesce(found.n, 0))
        FROM (
            SELECT head.key, count.key AS state, count.value::bigint AS n
            FROM {_ROWS} AS head, json_each_text(array_counts) AS count
            WHERE array_counts IS NOT NULL AND count.key <> '{UNMADE}'
        ) AS stated FULL JOIN (
            SELECT {_head("key")} AS key, state, count(*) AS n FROM {_ROWS} AS element
            WHERE key & {INDEX_MASK} <> 0 GROUP BY 1, 2
        ) AS found USING (key, state)
        WHERE coalesce(stated.n, 0) <> coalesce(found.n, 0) AND {_KEPT}
    """,
    "an array counts its suspended elements": f"""
        SELECT key, format('it counts %s, and has %s', suspended, found.n)
        FROM task_to_run AS head, LATERAL (
            SELECT coalesce(sum(suspended), 0) AS n FROM task_to_run
            WHERE key > head.key AND key <= head.key + {INDEX_MASK}
        ) AS found
        WHERE array_counts IS NOT NULL AND suspended <> found.n
    """,
    "an array ends with its last element": f"""
        SELECT key, 'it has ended before its elements' FROM task_result
        WHERE array_counts::jsonb ?| ARRAY['{UNMADE}', {_LIVE_STATES}]
        UNION ALL
        SELECT key, 'its elements have ended, and it has not' FROM task_to_run
        WHERE NOT {counts_sql("task_to_run")} ?| ARRAY['{UNMADE}', {_LIVE_STATES}]
        UNION ALL
        SELECT DISTINCT key, 'it has deltas, but is no unfinished array' FROM array_delta
        WHERE NOT EXISTS (
            SELECT FROM task_to_run AS head
            WHERE head.key = array_delta.key AND array_counts IS NOT NULL)
    """,
    "an array's elements catch up with it": f"""
        SELECT key, 'no item will make the rest of its elements' FROM task_to_run
        WHERE array_counts ->> '{UNMADE}' IS NOT NULL AND {_no_item("expand", "task_key = key")}
        UNION ALL
        SELECT element.key, 'no item will cancel, skip or unblock it as its array was'
        FROM task_to_run AS element JOIN task_to_run AS head ON head.key = {_head("element.key")}
        WHERE head.key <> element.key
            AND (head.cancel_requested > element.cancel_requested
                OR head.skip_reason IS NOT NULL OR element.blocked > head.blocked
                    AND NOT EXISTS (SELECT FROM dependency WHERE task_key = element.key)
                    AND NOT element.held AND {_no_item("wake", "task_key = element.key")})
            AND {_NOT_TO_BE_ALIGNED}
        UNION ALL
        SELECT element.key, 'it differs from its array in ' || name || ', for good'
        FROM task_to_run AS element JOIN task_to_run AS head ON head.key = {_head("element.key")},
        LATERAL (VALUES
            ('{ArraySetting.HELD}', element.held <> head.held),
            ('{ArraySetting.PRIORITY}', element.priority <> head.priority),
            ('{ArraySetting.TIME_LIMIT}',
                element.time_limit_ms IS DISTINCT FROM head.time_limit_ms),
            ('{ArraySetting.QUEUE}', coalesce(element.queue_alias, element.queue)
                <> coalesce(head.queue_alias, head.queue))
        ) AS setting(name, differs),
        LATERAL (SELECT coalesce(head.changes ->> name, '0') AS count) AS changed
        WHERE differs AND element.changes ->> name IS DISTINCT FROM changed.count
            AND (changed.count = '0' OR element.state <> 'RUNNING' AND {_NOT_TO_BE_ALIGNED})
    """,
    "attempts are numbered from 1 without gaps": f"""
        SELECT key, format('it has %s attempts, from %s to %s', count(*), min(number), max(number))
        FROM ended_attempt WHERE {_KEPT}
        GROUP BY key HAVING min(number) <> 1 OR max(number) <> count(*)
        UNION ALL
        SELECT key, format('it has started %s attempts, and %s have ended', attempts, ended)
        FROM task_to_run, LATERAL (
            SELECT count(*) AS ended FROM ended_attempt WHERE key = task_to_run.key
        ) AS stored
        WHERE array_counts IS NULL AND attempts <> ended + (state = 'RUNNING')::integer
    """,
    "a task that ran has an attempt": f"""
        SELECT key, 'it is ' || state || ' with no attempt' FROM task_result
        WHERE state IN ('SUCCEEDED', 'FAILED', 'TIMED_OUT') AND array_counts IS NULL
            AND NOT EXISTS (SELECT FROM ended_attempt WHERE key = task_result.key) AND {_KEPT}
    """,
    "output belongs to an attempt and has no gaps": f"""
        SELECT key, format('the output of attempt %s %s', number,
            CASE WHEN attempt.key IS NULL THEN 'has no attempt' ELSE 'has a gap' END)
        FROM (
            SELECT key, attempt AS number, max(sequence) + 1 = count(*) AS whole
            FROM output GROUP BY key, attempt, rank
        ) AS stream LEFT JOIN ended_attempt AS attempt USING (key, number)
        WHERE (attempt.key IS NULL OR NOT whole) AND {_KEPT} AND NOT EXISTS (
            SELECT FROM task_to_run AS live
            WHERE live.key = stream.key AND live.attempts = number AND live.state = 'RUNNING'
        )
    """,
    "no task is queued before its dependencies are met": f"""
        SELECT DISTINCT key, 'it was let go with a dependency unmet'
        FROM task_to_run, LATERAL {unmet_of("key")} AS unmet WHERE NOT blocked
    """,
    "a blocked task will be woken": f"""
        SELECT key, 'its dependencies are decided, and no item will wake it' FROM task_to_run
        WHERE blocked AND key & {INDEX_MASK} = 0 AND skip_reason IS NULL AND NOT cancel_requested
            AND (EXISTS (SELECT FROM {unmet_of("key")} AS unmet WHERE NOT met)
                OR NOT held AND NOT EXISTS {unmet_of("key")})
            AND {_no_item("wake", "task_key = key")}
        UNION ALL
        SELECT DISTINCT waiter.key, 'nothing will tell it that a task it depends on has ended'
        FROM task_to_run AS waiter JOIN dependency ON task_key = waiter.key AND met IS NULL
        LEFT JOIN task_to_run AS awaited ON awaited.key = on_key
        LEFT JOIN task_to_run AS head ON head.key = {_head("on_key")}
        LEFT JOIN task_result AS ended ON ended.key = on_key
        WHERE CASE
            WHEN awaited.key IS NOT NULL THEN NOT awaited.watched
            WHEN ended.key IS NULL AND head.array_counts ->> '{UNMADE}' IS NOT NULL THEN false
            ELSE {_no_item("resolve", "item.task_key = on_key")}
        END
    """,
}

_ARRAY_SIZES = f"""
    SELECT key, spec, (SELECT sum(value::bigint) FROM json_each_text(array_counts))
    FROM {_ROWS} AS head JOIN task ON id = key >> {INDEX_BITS} WHERE array_counts IS NOT NULL
"""


async def check(database: Database) -> dict[str, list[str]]:
    """The first violations of each invariant, by its name. All are empty if the state is sound."""
    async with database.reporting() as connection:
        await connection.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
        found = {name: await _violations(connection, query) for name, query in _QUERIES.items()}
        found["an array has as many elements as were asked for"] = await _wrong_sizes(connection)
    return found


def _describe(key: int, fault: str) -> str:
    return f"task {format_task_id(key)}: {fault}"


async def _violations(connection: AsyncConnection, query: str) -> list[str]:
    # Without the fence, the LIMIT would favour plans that are quick only if violations abound.
    rows = await connection.execute(
        text(f"WITH bad AS MATERIALIZED ({query}) SELECT * FROM bad LIMIT {MAX_VIOLATIONS}")
    )
    return [_describe(key, fault) for key, fault in rows]


async def _wrong_sizes(connection: AsyncConnection) -> list[str]:
    wrong: list[str] = []
    async with connection.stream(text(_ARRAY_SIZES)) as rows:
        async for key, spec, counted in rows:
            try:
                size = parse_array(Task.FromString(spec).array).size
            except InputError:
                size = 0
            if counted != size and len(wrong) < MAX_VIOLATIONS:
                wrong.append(_describe(key, f"it counts {counted} elements of {size}"))
    return wrong
