"""The sweeper's queries."""

from typing import NamedTuple

from slotwise.db.statements import Query
from slotwise.pushqueue.store.bundles import has_item_sql


class OverdueSlice(NamedTuple):
    key: int
    pool: str
    slice_index: int
    to_run_id: int


class VisitedTask(NamedTuple):
    key: int
    pool: str
    reservation_id: str
    stopping: bool
    forced: bool
    has_item: bool


OVERDUE = Query(
    OverdueSlice,
    """
    SELECT key, pool, slice_index, to_run_id FROM task_to_run
    WHERE expires_at < now() - make_interval(secs => %(grace)s) AND state = 'PENDING'
    ORDER BY expires_at LIMIT %(most)s""",
)

# An enqueue item is deleted only once its reservation exists. So if this snapshot shows no item, a
# reservation that the backend does not know afterwards is lost, and not merely on its way.
UNFINISHED = Query(
    VisitedTask,
    f"""
    SELECT key, pool, reservation_id, state = 'RUNNING' AND cancel_requested AS stopping,
        cancel_forced AS forced, {has_item_sql("key", "task_to_run.reservation_id")} AS has_item
    FROM task_to_run WHERE key > %(after)s::bigint ORDER BY key LIMIT %(most)s""",
)
