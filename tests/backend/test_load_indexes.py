"""The load that bots report costs nothing until a waiting reservation asks about it."""

from tests.support.waiting import eventually


async def test_load_is_neither_stored_nor_scheduled_on_until_a_request_names_it(backend):
    bot = await backend.join()

    async def traces():
        seen_by_scheduler = await backend.look(lambda state: state.bots["b1"].in_core.labels)
        return seen_by_scheduler, await backend.database.rows("SELECT xmin::text FROM bot")

    before = await traces()
    for share in 0.1, 0.5, 0.95:
        bot.message.load["ut"] = share
        await bot.check_in()
    assert await traces() == before

    await backend.create("calm", demand={"request": "select[ut<0.9]"})
    await backend.create("busy", demand={"request": "select[ut>0.9]"})
    await bot.take("busy")
    assert "calm" not in await bot.check_in()
    await bot.complete("busy")

    bot.message.load["ut"] = 0.2
    await bot.check_in()
    await backend.look(lambda state: setattr(state.bots, "load_due_ms", 0))

    async def is_offered():
        return "calm" in await bot.check_in()

    await eventually(is_offered)
    assert (await traces())[1] == before[1]
