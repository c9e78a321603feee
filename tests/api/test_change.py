"""A transition has only to alter a locked row, and the change stores it."""

from slotwise.common.ids import parse_task_id
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.v1.stored_pb2 import Claims


async def test_a_row_is_written_if_and_only_if_it_was_altered(service):
    store = TaskStore(service.pipeline.database)
    key = parse_task_id(await service.submit(hold=True))

    async def version():
        return await store.database.rows("SELECT xmin::text FROM task_to_run")

    async with change_tasks(store, [key]) as change:
        change.rows[key].avoid_bots, change.rows[key].claims = ["a"], Claims(size=1)
    async with change_tasks(store, [key]) as change:
        change.rows[key].avoid_bots.append("b")
    async with change_tasks(store, [key]) as change:
        change.rows[key].claims.size = 2
    written = await version()
    async with change_tasks(store, [key]) as change:
        row = change.rows[key]

    assert (row.avoid_bots, row.claims.size) == (["a", "b"], 2)
    assert await version() == written
