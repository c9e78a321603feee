"""A change to an array reaches all its elements or none, however the call ends."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.transitions import control
from slotwise.v1.tasks_pb2 import BatchCancelTasksRequest, ReleaseTaskRequest
from tests.api.support import requests, task
from tests.support import sql
from tests.support.waiting import eventually

ELEMENTS = "SELECT DISTINCT state, held, priority FROM task_to_run WHERE array_counts IS NULL"


@pytest.fixture
def cut_off(monkeypatch):
    """Each call gets no further than its first commit."""
    monkeypatch.setattr(control, "_PAGES_ALIGNED_IN_THE_CALL", 0)
    monkeypatch.setattr(control, "_CANCELLED_IN_THE_CALL", 0)


async def test_a_release_that_runs_out_of_time_releases_every_element(service):
    await service.submit(array="1-10000", hold=True)
    await service.drain()
    database = service.pipeline.database

    # The lock on an element in the middle keeps the call from finishing.
    async with database.transaction() as session:
        await sql.run(session, "SELECT FROM task_to_run WHERE key = (1 << 25) + 2500 FOR UPDATE")
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            await service.pipeline.tasks.ReleaseTask(
                ReleaseTaskRequest(id="1"), metadata=service.metadata, timeout=0.1
            )
    await service.drain(closed_lanes=["default"])

    outcome = ((await service.get("1")).hold, await service.counts("1"))
    assert outcome in [(False, {"PENDING": 10_000}), (True, {"WAITING": 10_000})]


@pytest.mark.parametrize(
    ("held", "method", "fields", "expected"),
    [
        (True, "ReleaseTask", {}, [("PENDING", False, 100)]),
        (False, "HoldTask", {}, [("WAITING", True, 100)]),
        (False, "MoveTask", {"priority": 7}, [("PENDING", False, 7)]),
        (False, "CancelTask", {}, []),
    ],
)
async def test_workers_finish_what_the_first_commit_began(
    service, cut_off, held, method, fields, expected
):
    await service.submit(array="1-2600", hold=held)
    await service.drain()

    await getattr(service, method)(id="1", **fields)
    await service.drain(closed_lanes=["default"])

    assert await service.pipeline.database.rows(ELEMENTS) == expected


@pytest.mark.parametrize(("method", "fields"), [("HoldTask", {}), ("MoveTask", {"priority": 7})])
async def test_an_element_that_lags_behind_cannot_be_claimed(service, cut_off, method, fields):
    await service.submit(array="1-2")
    old = await service.reservation("1[2]")

    await getattr(service, method)(id="1", **fields)

    assert (await service.claim(old)).code


async def test_of_a_change_to_an_array_and_one_to_an_element_the_later_stands(service, cut_off):
    async def elements():
        await service.drain()
        tasks = [await service.get(f"1[{index}]") for index in (1, 2, 3)]
        return [(one.hold, one.priority) for one in tasks]

    await service.submit(array="1-3", hold=True)
    await service.MoveTask(id="1[1]", priority=7)
    await service.ReleaseTask(id="1")
    await service.HoldTask(id="1[2]")
    assert await elements() == [(False, 7), (True, 100), (False, 100)]

    await service.MoveTask(id="1", priority=100)
    assert await elements() == [(False, 100), (True, 100), (False, 100)]

    await service.ReleaseTask(id="1")
    assert await elements() == [(False, 100)] * 3


async def test_a_running_element_takes_its_arrays_move_when_it_is_queued_again(service):
    await service.submit(array="1-2", retries=1)
    running = await service.start("1[1]")

    await service.MoveTask(id="1", priority=7)
    assert (await service.get("1[1]")).priority == 100
    await service.report(running, "FAILED")

    assert (await service.reservation("1[1]")).priority == 7


async def test_a_cancel_of_many_tasks_goes_on_when_its_caller_has_gone(service):
    await service.BatchEnqueueTasks(requests=requests(*[task(hold=True)] * 2100))
    database = service.pipeline.database

    async def count(sql):
        return (await database.rows(f"SELECT count(*) FROM {sql}"))[0][0]

    async with database.transaction() as session:
        await sql.run(session, "SELECT FROM task_to_run WHERE key = 1 << 25 FOR UPDATE")
        call = service.pipeline.tasks.BatchCancelTasks(
            BatchCancelTasksRequest(filter={}), metadata=service.metadata
        )
        await eventually(lambda: count("task_result"))
        call.cancel()
        with suppress(asyncio.CancelledError):
            await call
        # The server has heard of it by the time that it answers a later call.
        await service.get("2")

    async def none_left():
        return not await count("task_to_run")

    await eventually(none_left)


@pytest.mark.parametrize("strays", [0, 1])
async def test_a_cancel_by_queue_reaches_unmade_elements_and_spares_those_elsewhere(
    service, strays
):
    await service.submit(array="1-2600", hold=True)
    await service.HoldTask(id="1[2]")
    if strays:
        await service.pipeline.database.run(
            "UPDATE task_to_run SET queue = 'other', changes = '{\"queue\": 0}' "
            "WHERE key = (1 << 25) + 3"
        )

    reply = await service.BatchCancelTasks(filter={"queue": "default"})

    assert reply.cancelled == (await service.counts("1"))["CANCELLED"] == 2600 - strays
    assert await service.ids(parent="1", states=["WAITING"]) == ["1[2]"] * strays
    await service.CancelTask(id="1")


async def test_a_retry_of_an_array_names_the_elements_whose_move_it_does_not_keep(service):
    await service.submit(array="1-2", hold=True)
    await service.MoveTask(id="1[2]", priority=7)
    await service.CancelTask(id="1")

    (whole,) = (await service.RetryTask(id="1")).tasks
    (alone,) = (await service.RetryTask(id="1[2]")).tasks

    assert "the priority 100, unlike 1[2];" in whole.notes[0]
    assert (alone.priority, alone.notes) == (7, [])


async def test_a_cancel_of_suspended_tasks_takes_only_those_elements(service):
    array = await service.submit(array="1-3")
    for index in 1, 2:
        await service.start(f"{array}[{index}]")
    await service.SuspendTask(id=f"{array}[1]")

    assert (await service.BatchCancelTasks(filter={"suspended": True})).cancelled == 1

    elements = [await service.get(f"{array}[{index}]") for index in (1, 2, 3)]
    assert [one.cancel_requested for one in elements] == [True, False, False]
    assert await service.counts(array) == {"RUNNING": 2, "PENDING": 1}


async def test_a_move_names_the_elements_that_are_already_past_the_time_limit(service):
    array = await service.submit(array="1-2")
    await service.start(f"{array}[1]")
    assert not (await service.MoveTask(id=array, time_limit={"seconds": 3600})).notes
    (note,) = (await service.MoveTask(id=array, time_limit={"nanos": 10**6})).notes
    assert note.endswith(f"already passed: {array}[1]")


async def test_a_listing_leaves_out_what_changed_state_after_it_was_found(service, monkeypatch):
    array, find = await service.submit(array="1-2"), TaskFinder.find

    async def find_and_start_one(*arguments):
        found = await find(*arguments)
        await service.start(f"{array}[1]")
        return found

    monkeypatch.setattr(TaskFinder, "find", find_and_start_one)
    assert await service.ids(parent=array, states=["PENDING"]) == [f"{array}[2]"]
