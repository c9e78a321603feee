"""Looking at the push queue, and at how much a statement reads."""

from slotwise.db.bulk import Writes
from slotwise.pushqueue.items import push
from slotwise.pushqueue.store.bundles import items_sql
from tests.support import sql


async def push_items(database, items):
    writes = Writes()
    push(writes, items)
    await writes.run(database)


async def queued(database):
    """The kind and reservation of each item, oldest first."""
    return await database.rows(
        f"SELECT kind, item.reservation_id FROM push_queue, LATERAL {items_sql('push_queue')} item "
        "ORDER BY id, position"
    )


async def rows_read(database, statement, *parameters):
    """How many rows and index entries the statement goes through, under its prepared plan.

    Its changes are rolled back.
    """
    counters = """
        SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
        WHERE relnamespace = 'public'::regnamespace
    """
    async with database.transaction() as session:
        ((before,),) = await sql.rows(session, counters)
        await sql.run(session, "SAVEPOINT measured")
        await sql.run(session, statement, *parameters)
        await sql.run(session, "ROLLBACK TO measured")
        ((after,),) = await sql.rows(session, counters)
    return after - before
