"""The counts of bots from which `status` tells that nothing can run."""

from slotwise.remoteworkers import bots_pb2


async def test_an_unhealthy_bot_is_online_but_not_in_service(backend):
    bot = await backend.join()
    await bot.check_in()
    assert (await backend.pools("GetPoolUsage")).bots_in_service == 1
    bot.message.status = bots_pb2.UNHEALTHY
    await bot.update()
    usage = await backend.pools("GetPoolUsage")
    assert (usage.bots_online, usage.bots_in_service) == (1, 0)
    assert usage.bots_out_of_service == {"unhealthy": 1}
