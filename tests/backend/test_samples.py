from slotwise.backend.store.samples import LoadSample, add_sample


async def test_a_new_sample_deletes_those_over_a_week_old(database):
    await database.run("INSERT INTO pool (name) VALUES ('p')")
    for days in (6, 8):
        await add_sample(database, "p", LoadSample(days, 0, 0, 0.0))
        await database.run(
            "UPDATE pool_sample SET sampled_at = now() - slots * interval '1 day' WHERE slots = %s",
            days,
        )
    await add_sample(database, "p", LoadSample(4, 3, 2, 1.5))
    assert await database.rows(
        "SELECT slots, slots_used, pending, oldest_wait_seconds FROM pool_sample ORDER BY 1 DESC"
    ) == [(6, 0, 0, 0.0), (4, 3, 2, 1.5)]
