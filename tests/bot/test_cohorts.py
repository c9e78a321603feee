import asyncio

from slotwise.bot.protocol import cohorts
from slotwise.bot.protocol.cohorts import Cohorts


async def test_a_result_waits_for_those_that_started_with_it(monkeypatch):
    monkeypatch.setattr(cohorts, "WINDOW_SECONDS", 600)
    all_cohorts = Cohorts()
    first, second = all_cohorts.join(), all_cohorts.join()
    early = asyncio.create_task(first.finish())
    await asyncio.sleep(0)
    assert not early.done()
    await asyncio.wait_for(asyncio.gather(second.finish(), early), 30)
    assert all_cohorts.join() is not first


async def test_a_long_command_holds_no_result_past_the_window():
    all_cohorts = Cohorts()
    short, long = all_cohorts.join(), all_cohorts.join()
    await asyncio.wait_for(short.finish(), 30)
    await asyncio.sleep(cohorts.WINDOW_SECONDS)
    assert all_cohorts.join() is not long
