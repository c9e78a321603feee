"""Maintenance windows, bots that are set aside and start estimates, as the backend keeps them."""

from datetime import UTC, datetime

from slotwise.backend.rpc import future
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.v1.scheduling_pb2 import Eviction
from tests.backend.harness import code_of, seconds
from tests.support.waiting import eventually


async def test_a_window_outlasts_a_restart_is_named_by_why_and_is_replayed(backend, monkeypatch):
    bot = await backend.join("gpu1", slots=2)
    await backend.join("gpu2", poll=False)
    await backend.join("cpu1", poll=False)
    start = datetime.now(UTC).replace(microsecond=0) + seconds(3600)
    window = {"start_time": start, "duration": seconds(600), "reason": "new fans"}
    for bots, fields, code in [
        (["gpu*", "tpu*"], {"window": window}, "NOT_FOUND"),
        (["gpu1"], {"window": window, "deadline": seconds(600)}, "INVALID_ARGUMENT"),
        (["gpu1"], {"window": window | {"start_time": start - seconds(9000)}}, "INVALID_ARGUMENT"),
    ]:
        assert await code_of(backend.pools("BatchDrainBots", bots=bots, **fields)) == code
    assert not any(one.windows for one in (await backend.pools("ListBots")).bots)

    reply = await backend.pools("BatchDrainBots", bots=["gpu*"], window=window)
    assert [one.name for one in reply.bots] == ["gpu1", "gpu2"]
    await backend.restart()
    await bot.check_in()
    await backend.create("long", demand={"time_limit": seconds(7200)})
    await backend.create("short", demand={"time_limit": seconds(60)})

    assert list(await bot.check_in()) == ["short"]
    # The time that an estimate may take is not under test.
    monkeypatch.setattr(future, "_IN_PROCESS_SECONDS", 600)
    monkeypatch.setattr(future.estimating, "MAX_SECONDS", 600)
    for size in (100, 0):
        monkeypatch.setattr(future, "_IN_PROCESS_SIZE", size)
        why = await backend.pools("ExplainWait", task_id="1", reservation_id="long")
        assert why.reason == "MAINTENANCE" and "gpu1 (new fans)" in why.message
        assert why.estimated_start_time.ToDatetime(UTC) == start + seconds(600)
    await backend.pools("BatchUndrainBots", bots=["*"])
    assert "long" in await bot.check_in()
    replay = Replay(Recording(await backend.recording()))
    started = [start.job.id for result in iter(replay.step, None) for start in result.starts]
    assert started == ["short", "long"] and not replay.difference


async def test_a_window_evicts_at_its_deadline_and_ends_by_itself(backend):
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")

    reply = await backend.pools("BatchDrainBots", bots=["b1"], window={}, deadline=seconds(0))

    assert (reply.overrunning, await backend.bot_states()) == (1, {"b1": "DRAINING"})
    assert (await bot.revocation("r")).eviction.cause == Eviction.DRAINED
    await bot.complete("r")
    await backend.pools("UndrainBot", bot="b1")
    await backend.pools("BatchDrainBots", bots=["b1"], window={"duration": seconds(0.3)})
    await backend.create("next")
    await bot.take("next")

    async def has_no_window():
        return not (await backend.pools("ListBots")).bots[0].windows

    await eventually(has_no_window)


async def test_a_bot_that_is_set_aside_for_one_user_still_serves_the_others(backend):
    bad, good = await backend.join("bad"), await backend.join("good")
    for task in "123":
        demand = {"user": "ann", "task_id": task}
        await backend.create(f"{task}a", demand=demand, requested_bot_id="bad")
        await bad.complete(f"{task}a", succeeded=False)
        await backend.create(f"{task}b", demand=demand | {"avoid_bots": ["bad"]})
        await good.complete(f"{task}b", succeeded=True)

    for name, user in [("first", "ann"), ("second", "ann"), ("other", "bo")]:
        await backend.create(name, demand={"user": user})

    assert (list(await good.check_in()), list(await bad.check_in())) == (["first"], ["other"])
    (line,) = (await backend.pools("GetPoolUsage")).set_aside
    assert (line.bot, line.user) == ("bad", "ann") and "elsewhere (1, 2, 3)" in line.evidence
    assert not (await backend.pools("GetPoolUsage", token="confined")).set_aside
    await bad.complete("other", succeeded=True)
    await backend.pools("UndrainBot", bot="bad")
    assert "second" in await bad.check_in()
