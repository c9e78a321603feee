"""Inserting submitted tasks, and finding the input files that they may name."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psycopg

from slotwise.db.bulk import insert_sql
from slotwise.db.database import Database
from slotwise.db.schema import files, tasks
from slotwise.db.statements import Query, Statement
from slotwise.tasks.store.change import Change
from slotwise.v1.task_pb2 import Task


class UploadedFile(NamedTuple):
    sha256: str
    size_bytes: int


_INSERT_TASKS = Statement(insert_sql(tasks.task))
_INSERT_INPUTS = Statement(insert_sql(files.task_file))
_UPLOADS = Query(
    UploadedFile,
    """SELECT sha256, (SELECT size_bytes FROM file WHERE file.sha256 = owned.sha256) AS size_bytes
    FROM file_owner AS owned WHERE sha256 = ANY(%(hashes)s::text[]) AND user_name = %(user)s""",
)


async def uploaded_inputs(database: Database, task: Task) -> set[UploadedFile]:
    """Those of the task's inputs that its user has uploaded."""
    hashes = [file.sha256 for file in task.inputs]
    return set(await database.fetch(_UPLOADS, hashes=hashes, user=task.user))


def insert_tasks(
    change: Change, rows: Sequence[dict[str, object]], inputs: Iterable[tuple[int, str]]
) -> None:
    """Adds rows of the `task` table, and each pair of a task's id and an input's SHA-256."""
    change.writes.add_rows(_INSERT_TASKS, rows)
    change.writes.add_rows(_INSERT_INPUTS, [{"task_id": n, "sha256": s} for n, s in inputs])


def is_race_for_request_key(error: Exception) -> bool:
    """Whether an insert failed only because another call stored one of its request keys."""
    if isinstance(error, psycopg.errors.UniqueViolation):
        return error.diag.constraint_name == "task_request_key_idx"
    # Another process was storing the same request keys in another order.
    return isinstance(error, psycopg.errors.DeadlockDetected)
