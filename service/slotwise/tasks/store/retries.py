"""What a retry needs to know about the task that it repeats, and about that task's dependants."""

from slotwise.common.ids import INDEX_BITS, INDEX_MASK, head_key, last_key
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.db.statements import Query

MAX_DEPENDANTS = 10_000

_DEPENDANTS = """
    SELECT DISTINCT task_key
    FROM unnest(%(firsts)s::bigint[], %(lasts)s::bigint[]) AS span(first, last), LATERAL (
        SELECT task_key, met FROM dependency WHERE on_key BETWEEN first AND last OFFSET 0) AS e"""
_SKIPPED_DEPENDANTS = Query(
    int,
    f"""{_DEPENDANTS}
    WHERE NOT met AND (SELECT state FROM task_result WHERE key = task_key) = 'SKIPPED'
        AND (SELECT id FROM task WHERE retry_of = task_key LIMIT 1) IS NULL""",
)
_DEPENDENT_RETRIES = Query(
    int,
    f"""{_DEPENDANTS}
    WHERE (SELECT retry_of FROM task WHERE id = task_key >> {INDEX_BITS}) IS NOT NULL""",
)
_GIVEN_QUEUE = Query(
    str, "SELECT coalesce(queue_alias, queue) FROM task_result WHERE key = %(key)s::bigint"
)
_UNMET = Query(
    int,
    """SELECT on_key FROM (
        SELECT on_key, met, group_number, bool_or(met) OVER (PARTITION BY group_number) AS any_met
        FROM dependency WHERE task_key = %(key)s::bigint) AS edge
    WHERE CASE group_number WHEN 0 THEN met ELSE any_met END IS NOT true""",
)
# The `|| ''` keeps the planner on the primary key, and off the index of states.
_FAILED_ELEMENTS = Query(
    int,
    """SELECT key FROM task_result
    WHERE key > %(key)s::bigint AND key <= %(last)s::bigint AND state || '' <> 'SUCCEEDED'
    """,
)
_MOVED_ELEMENTS = Query(
    int,
    """SELECT element.key FROM task_result AS element, task_result AS head
    WHERE head.key = %(key)s::bigint AND element.key > %(key)s::bigint
        AND element.key <= %(last)s::bigint AND element.state || '' <> 'SUCCEEDED'
        AND (coalesce(element.queue_alias, element.queue), element.priority)
            <> (coalesce(head.queue_alias, head.queue), head.priority)
    ORDER BY element.key LIMIT %(limit)s::integer""",
)
_RETRIES = Query(int, "SELECT id FROM task WHERE retry_of = ANY(%(keys)s::bigint[])")


async def skipped_dependants(database: Database, key: int) -> list[int]:
    """The tasks that were skipped because of this one, however far down, and not yet retried."""
    return await _follow(database, _SKIPPED_DEPENDANTS, key)


async def dependent_retries(database: Database, key: int) -> list[int]:
    """The retries that wait, or waited, for this task, however far down."""
    return await _follow(database, _DEPENDENT_RETRIES, key)


async def _follow(database: Database, dependants: Query[int], key: int) -> list[int]:
    found: set[int] = set()
    newest = {key}
    while newest and len(found) < MAX_DEPENDANTS:
        lasts = integers(one if one & INDEX_MASK else last_key(one) for one in newest)
        newest = set(await database.fetch(dependants, firsts=integers(newest), lasts=lasts)) - found
        found |= newest
    return sorted(found)[: MAX_DEPENDANTS - 1]


async def given_queue(database: Database, key: int) -> str | None:
    """The queue name that the user last gave to an ended task."""
    return next(iter(await database.fetch(_GIVEN_QUEUE, key=key)), None)


async def unmet_dependencies(database: Database, key: int) -> set[int]:
    return set(await database.fetch(_UNMET, key=head_key(key)))


async def failed_elements(database: Database, key: int) -> list[int]:
    return await database.fetch(_FAILED_ELEMENTS, key=key, last=last_key(key))


async def moved_elements(database: Database, key: int, limit: int) -> list[int]:
    """The first failed elements that ended with another queue or priority than their array."""
    return await database.fetch(_MOVED_ELEMENTS, key=key, last=last_key(key), limit=limit)


async def retries_of(database: Database, key: int) -> list[int]:
    """The ids of the retries of a task, or of an element and its array."""
    return await database.fetch(_RETRIES, keys=integers({key, head_key(key)}))
