from slotwise.dispatch.clock import clock_watch
from slotwise.server.chores import take_turn


async def test_items_are_made_due_when_the_clock_steps_back_and_only_then(pipeline):
    database = pipeline.database
    watch = clock_watch(database)
    await pipeline.submit()
    await database.run("UPDATE push_queue SET available_at = now() + interval '10 minutes'")
    await take_turn(database, watch)
    await database.run("UPDATE chore SET due_at = now()")
    await take_turn(database, watch)
    assert await pipeline.step() == []

    await database.run(
        "UPDATE chore SET position = position + 600, due_at = due_at + interval '10 minutes'"
    )
    await take_turn(database, watch)

    assert await pipeline.step() == ["ok"]
