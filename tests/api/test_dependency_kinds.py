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


async def failed_pipeline(service):
    """Three paired arrays and a last task. The first array's elements 2 and 3 have failed."""
    ids = [await service.submit(array="1-3")]
    for _ in range(2):
        ids.append(await service.submit(array="1-3", after=[{"id": ids[-1], "paired": True}]))
    last = await service.submit(after=[{"id": ids[-1]}])
    for array in ids:
        await service.run(f"{array}[1]")
    for index in 2, 3:
        await service.run(f"{ids[0]}[{index}]", "FAILED")
    assert await service.states(*ids, last) == ["FAILED", "SKIPPED", "SKIPPED", "SKIPPED"]
    return *ids, last


async def test_a_retry_takes_paired_arrays_and_what_follows_them_along(service):
    old = await failed_pipeline(service)
    asked = {"id": old[0], "with_dependants": True, "request_id": "again"}

    new = (await service.RetryTask(**asked)).tasks

    assert [(one.retry_of, one.array) for one in new] == [
        *((array, "2-3") for array in old[:3]),
        (old[3], ""),
    ]
    assert [one.after[0].id for one in new[1:]] == [one.id for one in new[:-1]]
    assert [one.id for one in (await service.RetryTask(**asked)).tasks] == [one.id for one in new]
    await service.run(f"{new[0].id}[2]")
    assert await service.states(f"{new[1].id}[2]", f"{new[1].id}[3]") == ["PENDING", "WAITING"]
    for array, index in (0, 3), (1, 2), (1, 3), (2, 2), (2, 3):
        await service.run(f"{new[array].id}[{index}]")
    assert await service.states(new[3].id) == ["PENDING"]


async def test_the_retry_of_an_element_takes_only_its_own_partners_along(service):
    old = await failed_pipeline(service)

    new = (await service.RetryTask(id=f"{old[0]}[3]", with_dependants=True)).tasks

    assert [one.retry_of for one in new] == [f"{array}[3]" for array in old[:3]]
    for one in new:
        assert await service.states(f"{one.id}[3]") == ["PENDING"]
        await service.run(f"{one.id}[3]")


async def test_a_paired_arrays_retry_waits_for_the_latest_retry_of_each_partner(service):
    first, second, *_ = await failed_pipeline(service)
    with refused("FAILED_PRECONDITION", saying=f"retry {first}[2], which it depends on, first"):
        await service.RetryTask(id=second)
    two, three = [(await service.RetryTask(id=f"{first}[{n}]")).tasks[0].id for n in (2, 3)]
    await service.run(f"{two}[2]")

    again = (await service.RetryTask(id=second)).tasks[0].id

    assert await service.states(f"{again}[2]", f"{again}[3]") == ["PENDING", "WAITING"]
    await service.run(f"{three}[3]")
    assert await service.states(f"{again}[3]") == ["PENDING"]


async def test_a_retry_needs_no_partner_that_was_met_and_is_deleted(service):
    first = await service.submit(array="1")
    second = await service.submit(array="1", after=[{"id": first, "paired": True}])
    await service.run(f"{first}[1]")
    await service.run(f"{second}[1]", "FAILED")
    await service.drain()
    await service.DeleteTask(id=first)
    (retry,) = (await service.RetryTask(id=second)).tasks
    assert await service.states(retry.id) == ["PENDING"]


async def test_an_array_counts_as_met_once_each_failed_element_has_succeeded_alone(service):
    array = await service.submit(array="1-2")
    last = await service.submit(after=[{"id": array}])
    for index in 1, 2:
        await service.run(f"{array}[{index}]", "FAILED")
    assert await service.states(last) == ["SKIPPED"]
    for index in 1, 2:
        with refused("FAILED_PRECONDITION", saying="would be skipped again"):
            await service.RetryTask(id=last)
        (retry,) = (await service.RetryTask(id=f"{array}[{index}]")).tasks
        await service.run(f"{retry.id}[{index}]")
    (retry,) = (await service.RetryTask(id=last)).tasks
    assert await service.states(retry.id) == ["PENDING"]


async def test_the_retry_of_a_retry_takes_along_what_the_first_failure_skipped(service):
    first = await service.submit()
    skipped = await service.submit(after=[{"id": first}])
    await service.run(first, "FAILED")
    assert await service.states(skipped) == ["SKIPPED"]
    (second,) = (await service.RetryTask(id=first)).tasks
    await service.run(second.id, "FAILED")
    third, dependant = (await service.RetryTask(id=second.id, with_dependants=True)).tasks
    assert (dependant.retry_of, dependant.after[0].id) == (skipped, third.id)


async def test_an_array_can_be_paired_by_name_within_a_batch(service):
    def batch(indexes):
        paired = task(array=indexes, after=[{"name": "first", "paired": True}])
        return requests(paired, task(name="first", array="1-600"))

    with refused("INVALID_ARGUMENT", "requests[0].task.after", "'first' has no element 601"):
        await service.BatchEnqueueTasks(requests=batch("1,601"), atomic=True)
    reply = await service.BatchEnqueueTasks(requests=batch("1,600"), atomic=True)
    second, first = (one.id for one in reply.results)
    await service.run(f"{first}[600]")
    assert await service.states(f"{second}[1]", f"{second}[600]") == ["WAITING", "PENDING"]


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
