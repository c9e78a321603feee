"""Large tasks are listed, watched and cancelled without being read whole."""

import pytest

from slotwise.common import files
from slotwise.tasks.store.abridging import SMALL_BYTES
from tests.api.support import chunk, connected, requests, state, task
from tests.api.test_load import growing_by_less_than, linux_only

LONG = "x" * 30_000
LARGE = {
    "command": {"command": ["echo", LONG]},
    "words": {"command": ["echo", *[""] * 30_000]},
    "collect": {"collect": [f"{n}{'x' * 200}" for n in range(100)]},
    "tags": {"tags": [f"{n}{'x' * 400}" for n in range(64)]},
    "dimensions": {"slices": [{"dimensions": [f"os={LONG}"], "wait_for_capacity": True}]},
    "array": {"array": ",".join(str(n * n) for n in range(5000))},
}


@pytest.mark.parametrize("field", LARGE)
async def test_a_large_task_is_abridged_in_a_listing_and_whole_by_itself(service, field):
    sent = task(name="large", **LARGE[field])
    task_id = (await service.EnqueueTask(task=sent)).id

    (listed,) = (await service.ListTasks()).tasks
    whole = await service.get(task_id)
    cancelled = await service.CancelTask(id=task_id)
    await service.drain()
    *_, watched = [one async for reply in service.WatchTasks(ids=[task_id]) for one in reply.tasks]

    for one in listed, watched:
        assert one.abridged and one.ByteSize() < SMALL_BYTES
        assert (one.name, one.command[0], bool(one.array)) == (
            "large",
            sent.command[0],
            bool(sent.array),
        )
    assert cancelled.abridged and not whole.abridged
    assert listed.task_to_run == whole.task_to_run
    assert all(getattr(whole, name) == getattr(sent, name) for name in LARGE[field])


async def test_a_large_environment_changes_nothing_in_a_listing(service):
    await service.EnqueueTask(task=task(command=["echo", "y" * 5000], env={"BIG": LONG}))
    (listed,) = (await service.ListTasks()).tasks
    assert (listed.abridged, listed.command[1], dict(listed.env)) == (False, "y" * 5000, {})


async def test_the_bot_and_a_retry_get_the_whole_of_a_large_task(service):
    sent = task(command=["echo", LONG], env={"BIG": LONG})
    task_id = (await service.EnqueueTask(task=sent)).id
    claim = await service.claim(await service.reservation(task_id))
    assert await service.report(claim.ref, "FAILED")
    again = await service.get((await service.RetryTask(id=task_id)).tasks[0].id)
    for one in claim.task, again:
        assert (one.command, one.env, one.abridged) == (sent.command, sent.env, False)


async def test_the_unmade_elements_of_an_array_with_many_ranges_are_listed(service):
    task_id = await service.submit(hold=True, **LARGE["array"])
    assert await service.ids(1000, parent=task_id) == [f"{task_id}[{n * n}]" for n in range(5000)]


def megabyte_in(field):
    if field == "slices":
        return {"slices": [{"dimensions": [f"os={'x' * 64_000}"]}] * 8}
    text = "x" * 1_000_000
    return {"env": {"BIG": text}} if field == "env" else {"command": ["echo", text]}


@linux_only
def test_500_held_tasks_of_1_mb_are_listed_watched_and_cancelled_in_bounded_memory(make_farm):
    farm = make_farm(apis=2, backends=0, workers=0, bots=0)
    taker, fresh = farm.all("api")
    with connected(taker.address, farm.admin_token) as api:
        for field in ("command", "env", "slices", "command", "env") * 5:
            api.BatchEnqueueTasks(requests=requests(task(hold=True, **megabyte_in(field))) * 20)

    with connected(fresh.address, farm.admin_token) as api, growing_by_less_than(40, fresh):
        ids = [one.id for one in api.ListTasks(page_size=1000).tasks]
        assert api.BatchCancelTasks(filter={}).cancelled == len(ids) == 500
        ended = [state(one) for reply in api.WatchTasks(ids=ids) for one in reply.tasks]
    assert ended == ["CANCELLED"] * 500


async def test_output_over_the_limit_is_dropped_whatever_the_bot_sends(service, monkeypatch):
    monkeypatch.setattr(files, "MAX_OUTPUT_BYTES", 10)
    task_id = await service.submit()
    ref = await service.start(task_id)
    for _ in range(3):
        assert await service.append(ref, chunk(0, b"abcd"))
    assert await service.append(ref, chunk(1, b"efgh"))
    assert not (await service.get(task_id)).attempts[0].output_truncated

    assert await service.append(ref, chunk(2, b"ijkl"), chunk(3, b"more"))
    assert await service.report(ref, chunks=[chunk(4, b"and more")])

    ended = await service.get(task_id)
    assert (state(ended), ended.attempts[0].output_truncated) == ("SUCCEEDED", True)
    assert await service.output(task_id) == b"abcdefghij"
