"""A large task that the first schema holds gets its shorter forms."""

from pathlib import Path

import psycopg

from slotwise.common.ids import task_key
from slotwise.db.migrate import migrate
from slotwise.tasks.queries.views import in_detail, read_views
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Task
from tests.support.databases import scratch_database
from tests.support.sql import AdHocDatabase


async def test_a_large_task_is_abridged_by_the_migration_and_stays_whole(postgres_url):
    with scratch_database(postgres_url) as (_, url):
        with psycopg.connect(url) as connection:
            connection.execute(Path(__file__).with_name("schema-0001.sql").read_bytes())
            number, stored = connection.execute("SELECT id, spec FROM public.task").fetchone()
            task = Task.FromString(stored)
            task.command.append("x" * 100_000)
            task.slices[0].dimensions.append("os=" + "y" * 50_000)
            connection.execute(
                "UPDATE public.task SET spec = %s WHERE id = %s", (task.SerializeToString(), number)
            )
        migrate(url)

        store, key = TaskStore(AdHocDatabase(url)), task_key(number)
        listed = (await read_views(store, [key]))[key]
        whole = await in_detail(store, listed, Detail.WHOLE)
        await store.database.close()

    assert listed.spec.task.abridged and listed.spec.size_bytes < 5000
    assert listed.spec.shard(0) == whole.spec.shard(0)
    assert whole.spec.task == task
