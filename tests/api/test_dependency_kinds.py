"""Alternatives, waiting for a start, paired arrays and singletons; and listing recent tasks."""

import asyncio

from tests.api.support import refused, requests, task


def one_of(*ids, group=1):
    return [{"id": one, "group": group} for one in ids]


async def test_one_alternative_is_enough_and_only_the_last_failure_skips(service):
    bad, worse, good, slow = [await service.submit() for _ in range(4)]
    either = await service.submit(after=one_of(bad, good, slow))
    neither = await service.submit(after=[*one_of(bad, worse), *one_of(good, slow, group=2)])
    await service.run(bad, "FAILED")
    assert await service.states(either, neither) == ["WAITING", "WAITING"]
    await service.run(good)
    assert await service.states(either, neither) == ["PENDING", "WAITING"]
    await service.run(worse, "FAILED")
    assert await service.states(neither) == ["SKIPPED"]

    await service.run(either, "FAILED")
    (retry,) = (await service.RetryTask(id=either)).tasks
    assert await service.states(retry.id) == ["PENDING"]


async def test_a_task_can_wait_for_the_start_of_a_task_or_of_every_element(service):
    plain, array, dropped = [await service.submit(array=one) for one in ("", "1-2", "")]

    async def dependants():
        after = [{"id": one, "condition": "STARTED"} for one in (plain, array, dropped)]
        return [await service.submit(after=[one]) for one in after]

    early = await dependants()
    await service.start(plain)
    await service.start(f"{array}[1]")
    assert await service.states(*early) == ["PENDING", "WAITING", "WAITING"]
    await service.start(f"{array}[2]")
    await service.CancelTask(id=dropped)
    assert await service.states(*early, *await dependants()) == ["PENDING"] * 6


async def test_each_element_of_a_paired_array_waits_for_its_own_and_for_the_arrays(service):
    first, gate = await service.submit(array="1-4"), await service.submit()
    second = await service.submit(array="1-3", after=[{"id": gate}, {"id": first, "paired": True}])
    elements = [f"{second}[{index}]" for index in (1, 2, 3)]
    await service.run(f"{first}[1]")
    await service.run(f"{first}[2]", "FAILED")
    assert await service.states(*elements) == ["WAITING", "SKIPPED", "WAITING"]
    await service.run(gate)
    assert await service.states(*elements) == ["PENDING", "SKIPPED", "WAITING"]
    assert (await service.get(elements[2])).pending_reason.message == f"waiting for {first}[3]"
    await service.run(f"{first}[3]")
    assert await service.states(elements[2]) == ["PENDING"]

    for array, other, cause in ("4-5", first, "no element 5"), ("1", gate, "not an array"):
        with refused("INVALID_ARGUMENT", "task.after", cause):
            await service.EnqueueTask(task=task(array=array, after=[{"id": other, "paired": True}]))


async def test_singletons_run_one_at_a_time_however_they_are_submitted(service):
    bob = await service.user("bob")
    await bob.EnqueueTask(task=task(name="nightly"))
    single = task(name="nightly", singleton=True)
    batch = service.BatchEnqueueTasks(requests=requests(single, single))
    reply, *alone = await asyncio.gather(batch, *(service.EnqueueTask(task=single) for _ in "ab"))
    ids = [one.id for one in (*reply.results, *alone)]
    while ids:
        states = await service.states(*ids)
        assert sorted(states) == ["PENDING", *["WAITING"] * (len(ids) - 1)]
        await service.run(ids.pop(states.index("PENDING")), "FAILED")


async def test_a_listing_can_leave_out_what_ended_before_a_time(service):
    old, recent, waiting = [await service.submit(name="a") for _ in range(3)]
    await service.run(old)
    await service.run(recent)
    ended = await service.get(recent)
    for more in {}, {"user": ended.user, "name": "a"}, {"queue": "default"}:
        assert await service.ids(1, ended_after=ended.end_time, **more) == [waiting, recent]
