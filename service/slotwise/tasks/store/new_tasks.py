"""Inserting submitted tasks."""

from collections.abc import Iterable, Sequence

import psycopg

from slotwise.db.bulk import insert_sql
from slotwise.db.schema import files, tasks
from slotwise.db.statements import Statement
from slotwise.tasks.store.change import Change

_INSERT_TASKS = Statement(insert_sql(tasks.task))
_INSERT_INPUTS = Statement(insert_sql(files.task_file))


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
