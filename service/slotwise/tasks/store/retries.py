"""What a retry needs to know about the task that it repeats, and about that task's dependants."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS, INDEX_MASK, head_key, last_key
from slotwise.db.bulk import integers
from slotwise.db.database import Database
from slotwise.db.statements import Query
from slotwise.tasks.store.tasks import TaskStore

MAX_DEPENDANTS = 10_000


class _Retry(NamedTuple):
    id: int
    retry_of: int


class _Pairing(NamedTuple):
    on_key: int
    met: bool | None


_DEPENDANTS = """
    SELECT DISTINCT task_key
    FROM unnest(%(firsts)s::bigint[], %(lasts)s::bigint[]) AS span(first, last), LATERAL (
        SELECT task_key, met FROM dependency WHERE on_key BETWEEN first AND last OFFSET 0) AS e"""
_SKIPPED_DEPENDANTS = Query(
    int,
    f"""{_DEPENDANTS}
    WHERE NOT met AND (SELECT state FROM task_result WHERE key = task_key) = 'SKIPPED'
        AND (SELECT id FROM task WHERE retry_of IN (task_key, task_key & ~{INDEX_MASK}::bigint)
            LIMIT 1) IS NULL""",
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
_RETRIES = Query(_Retry, "SELECT id, retry_of FROM task WHERE retry_of = ANY(%(keys)s::bigint[])")
_PAIRINGS = Query(
    _Pairing,
    f"""SELECT on_key, met FROM dependency
    WHERE task_key BETWEEN %(key)s::bigint AND %(last)s::bigint AND task_key & {INDEX_MASK} > 0""",
)
_RETRIED = Query(
    int, "SELECT retry_of FROM task WHERE id = %(id)s::bigint AND retry_of IS NOT NULL"
)


async def skipped_dependants(store: TaskStore, key: int) -> list[int]:
    """The tasks that were skipped because of this one, however far down, and not yet retried.

    That includes those skipped because of a task that it is the retry of. An array stands for its
    elements if they are all that kept it from succeeding.
    """
    database = store.database
    found: set[int] = set()
    newest = {key}
    while retried := await database.fetch(_RETRIED, id=key >> INDEX_BITS):
        key = retried[0] | key & INDEX_MASK
        newest.add(key)
    while newest and len(found) < MAX_DEPENDANTS:
        newest = await _dependants(database, _SKIPPED_DEPENDANTS, newest) - found
        found |= newest
        arrays = {head_key(one) for one in newest} - found
        for array in await store.ended_among(arrays) if arrays else ():
            if found.issuperset(await failed_elements(database, array)):
                newest.add(array)
        found |= newest
    whole = (one for one in found if one == head_key(one) or head_key(one) not in found)
    return sorted(whole)[: MAX_DEPENDANTS - 1]


async def dependent_retries(database: Database, key: int) -> list[int]:
    """The retries that wait, or waited, for this task, however far down."""
    found: set[int] = set()
    newest = {key}
    while newest and len(found) < MAX_DEPENDANTS:
        newest = set(map(head_key, await _dependants(database, _DEPENDENT_RETRIES, newest))) - found
        found |= newest
    return sorted(found)[: MAX_DEPENDANTS - 1]


async def _dependants(database: Database, query: Query[int], keys: Collection[int]) -> set[int]:
    return set(
        await database.fetch(query, firsts=integers(keys), lasts=integers(map(_last_in, keys)))
    )


def _last_in(key: int) -> int:
    return key if key & INDEX_MASK else last_key(key)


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


async def pairings(database: Database, key: int) -> dict[int, bool | None]:
    """The elements that this one, or this array's, were paired with, and whether each was met."""
    return dict(await database.fetch(_PAIRINGS, key=key, last=_last_in(key)))


async def retries_of(database: Database, keys: Collection[int]) -> dict[int, list[int]]:
    """For each task the ids of its retries, and for an element also those of its array's."""
    found = defaultdict(list)
    for retry in await database.fetch(_RETRIES, keys=integers({*keys, *map(head_key, keys)})):
        found[retry.retry_of].append(retry.id)
    return {key: [n for one in {key, head_key(key)} for n in found[one]] for key in keys}
