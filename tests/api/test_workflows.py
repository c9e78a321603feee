"""Dependencies, hold and release, move, and retry."""

import pytest

from tests.api.support import refused, requests, state, task

CONDITIONS = ["SUCCESS", "ANY", "FAILURE"]


def after(*ids):
    return [{"id": one} for one in ids]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("SUCCEEDED", ["PENDING", "PENDING", "SKIPPED"]),
        ("TIMED_OUT", ["SKIPPED", "PENDING", "PENDING"]),
    ],
)
async def test_each_condition_decides_alike_before_and_after_the_end(service, outcome, expected):
    first = await service.submit()

    async def dependants():
        return [await service.submit(after=[{"id": first, "condition": one}]) for one in CONDITIONS]

    early = await dependants()
    assert await service.states(*early) == ["WAITING"] * 3
    await service.run(first, outcome)

    assert await service.states(*early, *await dependants()) == expected * 2


async def test_a_task_waits_for_all_its_dependencies_through_retries_and_evictions(service):
    one, two = await service.submit(), await service.submit(retries=1)
    dependant = await service.submit(after=after(one, two, two))

    for task_id, outcome in (one, "SUCCEEDED"), (two, "FAILED"), (two, "EVICTED"):
        await service.run(task_id, outcome)
        assert await service.states(dependant) == ["WAITING"]
    assert (await service.get(dependant)).pending_reason.message == f"waiting for {two}"
    await service.run(two)

    assert await service.states(dependant) == ["PENDING"]


async def test_one_failure_skips_the_whole_chain_without_waiting_for_the_rest(service):
    failing, slow = await service.submit(), await service.submit()
    array = await service.submit(after=after(slow, failing), array="1-600")
    last = await service.submit(after=after(array))

    await service.run(failing, "FAILED")

    assert await service.states(array, last) == ["SKIPPED"] * 2
    assert await service.counts(array) == {"SKIPPED": 600}
    assert (await service.get(last)).message == f"task {array}, which it depends on, ended SKIPPED"
    assert (await service.ExplainTask(id=last)).reason == "SKIPPED"


async def test_a_task_can_wait_for_an_array_or_for_an_element_that_is_not_yet_made(service):
    gate = await service.submit()
    array = await service.submit(array="1-600", after=after(gate))
    whole = await service.submit(after=after(array))
    part = await service.submit(after=after(f"{array}[600]"))

    await service.run(gate)
    await service.run(f"{array}[600]")

    assert await service.states(whole, part) == ["WAITING", "PENDING"]
    assert await service.counts(array) == {"PENDING": 599, "SUCCEEDED": 1}


async def test_more_dependants_than_a_page_are_all_told(service):
    first = await service.submit()
    await service.BatchEnqueueTasks(requests=requests(*[task(after=after(first))] * 2100))

    await service.CancelTask(id=first)
    await service.drain()

    assert await service.ids(states=["WAITING"]) == []


async def test_a_chain_ten_thousand_deep_is_skipped_a_page_at_a_time(service):
    links = [task(name=str(n), after=[{"name": str(n - 1)}]) for n in range(1, 9999)]
    links[5000].array = "1-2"
    tidy = task(after=[{"name": "9998", "condition": "ANY"}])
    chain = requests(task(name="0", hold=True), *links, tidy)
    ids = [one.id for one in (await service.BatchEnqueueTasks(requests=chain, atomic=True)).results]

    await service.CancelTask(id=ids[0])
    batches = 0
    while await service.pipeline.step():
        batches += 1
        assert batches < 100

    assert await service.ids(states=["WAITING", "PENDING"]) == [ids[-1]]
    last = await service.get(ids[-2])
    assert last.message == f"task {ids[-3]}, which it depends on, ended SKIPPED"


async def test_an_atomic_batch_may_name_its_own_tasks_but_not_in_a_cycle(service):
    def graph(**edges):
        tasks = [task(name=name, after=[{"name": n} for n in on]) for name, on in edges.items()]
        return service.BatchEnqueueTasks(requests=requests(*tasks), atomic=True)

    for edges in {"a": "a"}, {"a": "b", "b": "c", "c": "a", "d": ""}:
        with refused("INVALID_ARGUMENT", "requests", "cycle"):
            await graph(**edges)
    with refused("INVALID_ARGUMENT", "requests[1].task.after", "no task named 'z'"):
        await graph(a="", b="z")
    assert await service.ids() == []

    late, early = (one.id for one in (await graph(a="b", b="")).results)
    assert await service.states(late) == ["WAITING"]
    await service.run(early)
    assert await service.states(late) == ["PENDING"]


async def test_a_held_task_gives_up_its_reservation_until_it_is_released(service):
    task_id = await service.submit()
    old = await service.reservation(task_id)

    assert state(await service.HoldTask(id=task_id)) == "WAITING"
    await service.drain()

    assert service.cancelled_reservations() == [old.name] and (await service.claim(old)).code
    assert (await service.ExplainTask(id=task_id)).reason == "HELD"
    released = await service.ReleaseTask(id=task_id)
    assert await service.ReleaseTask(id=task_id) == released
    await service.run(task_id)


async def test_a_task_needs_both_its_release_and_its_dependencies(service):
    first = await service.submit()
    early, late = [await service.submit(after=after(first), hold=True) for _ in range(2)]

    assert state(await service.ReleaseTask(id=early)) == "WAITING"
    await service.run(first)

    assert await service.states(early, late) == ["PENDING", "WAITING"]
    assert state(await service.ReleaseTask(id=late)) == "PENDING"


async def test_holding_an_array_lets_running_elements_run_on_but_not_again(service):
    await service.submit(array="1-3", retries=1)
    running = await service.start("1[1]")

    assert dict((await service.HoldTask(id="1")).array_counts) == {"RUNNING": 1, "WAITING": 2}
    await service.report(running, "FAILED")

    assert await service.counts("1") == {"WAITING": 3}
    assert dict((await service.ReleaseTask(id="1")).array_counts) == {"PENDING": 3}


async def test_a_task_that_has_started_cannot_be_held_or_moved(service):
    task_id = await service.submit()
    ref = await service.start(task_id)
    for cause in "already running", "has ended":
        with refused("FAILED_PRECONDITION", saying=cause):
            await service.HoldTask(id=task_id)
        with refused("FAILED_PRECONDITION", saying=cause):
            await service.MoveTask(id=task_id, priority=200)
        await service.report(ref)
    assert "had already ended" in (await service.ReleaseTask(id=task_id)).notes[0]


async def test_a_move_keeps_the_time_of_queueing_and_the_rules_of_submitting(service):
    farm = "{namespaces: {default: {queues: {default: a, slow: a, short: b}}}, queues: %s}"
    await service.pipeline.database.run(
        "INSERT INTO pool (name, farm_text) VALUES ('default', %s)",
        farm % "{a: {}, b: {max_time_limit: 1h}}",
    )
    alice = await service.user("alice")
    task_id = (await alice.EnqueueTask(task=task())).id
    old = await service.reservation(task_id)

    with refused("PERMISSION_DENIED", "task.priority", "needs an admin"):
        await alice.MoveTask(id=task_id, priority=99)
    with refused("INVALID_ARGUMENT", "task.time_limit", "1h at most"):
        await alice.MoveTask(id=task_id, queue="short")
    with refused("INVALID_ARGUMENT", "task.queue"):
        await alice.MoveTask(id=task_id, queue="none")
    moved = await alice.MoveTask(id=task_id, queue="slow", priority=150)

    new = await service.reservation(task_id)
    assert (moved.queue, moved.priority) == ("a", 150)
    assert (new.demand.queue, new.priority) == ("slow", 150)
    assert new.demand.queue_time == old.demand.queue_time
    assert service.cancelled_reservations() == [old.name]


async def test_a_retry_is_a_new_task_of_the_same_user_linked_to_the_old(service):
    alice = await service.user("alice")
    old = (await alice.EnqueueTask(task=task(env={"A": "1"}, hold=True))).id
    with refused("FAILED_PRECONDITION", saying="has not ended"):
        await service.RetryTask(id=old)
    await service.CancelTask(id=old)

    (new,) = (await service.RetryTask(id=old, request_id="again")).tasks

    assert (await service.RetryTask(id=old, request_id="again")).tasks == [new]
    assert (new.retry_of, new.user, state(new)) == (old, "alice", "PENDING")
    assert (await service.get(new.id)).env == {"A": "1"}
    assert await service.state(old) == "CANCELLED"


async def test_a_retry_of_an_array_has_only_the_elements_that_did_not_succeed(service):
    await service.submit(array="1-4%2")
    for index, outcome in enumerate(["FAILED", "SUCCEEDED", "TIMED_OUT", "FAILED"], 1):
        await service.run(f"1[{index}]", outcome)

    assert (await service.RetryTask(id="1")).tasks[0].array == "1,3-4%2"
    (one,) = (await service.RetryTask(id="1[2]")).tasks
    assert (one.array, one.retry_of) == ("2", "1[2]")
    await service.run(f"{one.id}[2]")
    with refused("FAILED_PRECONDITION", saying="every element"):
        await service.RetryTask(id=one.id)


async def failed_chain(service):
    first = await service.submit()
    second = await service.submit(after=after(first))
    third = await service.submit(after=after(second))
    await service.run(first, "FAILED")
    await service.drain()
    return first, second, third


async def test_a_retry_with_dependants_rebuilds_the_skipped_chain(service):
    chain = await failed_chain(service)
    request = {"id": chain[0], "with_dependants": True, "request_id": "r" * 500}

    tasks = (await service.RetryTask(**request)).tasks

    assert tuple(one.retry_of for one in tasks) == chain
    assert [one.after[0].id for one in tasks[1:]] == [one.id for one in tasks[:2]]
    repeated = (await service.RetryTask(**request)).tasks
    assert [one.id for one in repeated] == [one.id for one in tasks]
    for one in tasks:
        await service.run(one.id)


async def test_a_skipped_task_can_be_retried_only_after_the_task_that_it_waited_for(service):
    first, second, third = await failed_chain(service)
    with refused("FAILED_PRECONDITION", saying=f"retry {first}, which it depends on, first"):
        await service.RetryTask(id=second)

    reply = await service.RetryTask(id=first)

    assert reply.skipped_dependants == [second, third]
    assert (await service.RetryTask(id=second)).tasks[0].after[0].id == reply.tasks[0].id
