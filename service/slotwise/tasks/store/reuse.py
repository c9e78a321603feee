"""The `reuse` table, by which a task finds an identical one that has succeeded."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS
from slotwise.db.bulk import insert_sql
from slotwise.db.schema.tasks import reuse
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.change import Change


class Success(NamedTuple):
    digest: str
    key: int
    detail: bytes
    """Its last attempt, serialised."""


# The lock makes a deletion of the task wait until its files have been shared.
_SUCCESSES = Query(
    Success,
    f"""SELECT wanted AS digest, found.key,
        (SELECT detail FROM ended_attempt WHERE key = found.key ORDER BY number DESC LIMIT 1)
            AS detail
    FROM unnest(%(digests)s::text[]) AS wanted, LATERAL (
        SELECT key FROM reuse
        WHERE digest = wanted AND source_key IS NULL
            AND (SELECT state FROM task_result WHERE key = reuse.key) = 'SUCCEEDED'
            AND (SELECT true FROM task WHERE id = key >> {INDEX_BITS} FOR KEY SHARE)
        ORDER BY key DESC LIMIT 1) AS found""",
)
_INSERT = Statement(insert_sql(reuse))


async def find_successes(change: Change, digests: Iterable[str]) -> dict[str, Success]:
    """For each digest, the latest task that ran and succeeded, if there is one."""
    found = await change.connection.fetch(_SUCCESSES, digests=list(set(digests)))
    return {one.digest: one for one in found}


def note(change: Change, digests: Mapping[int, str], sources: Mapping[int, int]) -> None:
    """Stores each task's digest, and the task whose result it took if it took one."""
    rows: list[dict[str, object]] = [
        {"key": key, "digest": digest, "source_key": sources.get(key)}
        for key, digest in digests.items()
    ]
    change.writes.add_rows(_INSERT, rows)
