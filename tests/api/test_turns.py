"""One user's heavy work takes turns with other users'."""

import asyncio
import contextvars
import threading

import psycopg
import pytest

from slotwise.server import turns
from slotwise.server.errors import RefusedError
from slotwise.server.turns import TURNS_PER_USER, aside, in_slices, turn
from slotwise.tasks import rules
from slotwise.v1.task_pb2 import Slice
from tests.api.support import refused, requests, task
from tests.support.waiting import eventually


async def test_a_user_has_few_turns_and_takes_nobody_elses():
    entered, leave = [], asyncio.Event()

    async def work(user):
        async with turn(user), turn(user):
            entered.append(user)
            await leave.wait()

    calls = asyncio.gather(*map(work, ["hog"] * 10 + ["ada"]))
    await eventually(lambda: "ada" in entered)
    assert entered == ["hog"] * TURNS_PER_USER + ["ada"]
    async with turn("hog", heavy=False):
        leave.set()
    await calls
    assert len(entered) == 11


async def test_a_user_whose_waiting_calls_fill_their_room_is_told_to_come_back():
    async def enter(user):
        async with turn(user, size_bytes=1):
            return user

    def another_call(user):
        return asyncio.create_task(enter(user), context=contextvars.Context())

    async with turn("hog", size_bytes=turns.MAX_WAITING_BYTES):
        with pytest.raises(RefusedError, match="256 MiB of calls"):
            await another_call("hog")
        assert await another_call("ada") == "ada"
    assert await enter("hog") == "hog"


async def test_light_work_runs_between_any_two_slices(monkeypatch):
    monkeypatch.setattr(turns, "_SLICE_SECONDS", -1)
    steps = []

    async def heavy():
        async for _ in in_slices(range(5)):
            steps.append("heavy")

    calls = asyncio.gather(*(heavy() for _ in range(10)))
    while not calls.done():
        steps.append("light")
        await asyncio.sleep(0)
    assert steps.count("heavy") == 50
    assert "heavy heavy" not in " ".join(steps)


async def test_a_long_request_is_parsed_off_the_event_loop_and_only_once(service, monkeypatch):
    parse, threads = rules.parse_request, []

    def noting(text):
        threads.append(threading.current_thread())
        return parse(text)

    monkeypatch.setattr(rules, "parse_request", noting)
    request = f"select[{' || '.join(f'mem > {n}' for n in range(100))}]"
    for _ in range(2):
        await service.submit(slices=[Slice(request=request)])
    assert threads == [await aside("anyone", threading.current_thread)]
    assert threads != [threading.current_thread()]


async def test_others_submit_and_list_while_a_users_heavy_calls_are_stuck(service):
    hog, ada = await service.user("hog"), await service.user("ada")
    awaited = await service.submit(hold=True)
    batch = requests(task(after=[{"id": awaited}]), *[task()] * 999)
    url = service.pipeline.database.url

    async with await psycopg.AsyncConnection.connect(url) as blocker:
        await blocker.execute("SELECT FROM task_to_run FOR UPDATE")
        calls = [hog.BatchEnqueueTasks(requests=batch) for _ in range(8)]
        stuck = (
            "SELECT FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )

        async def is_stuck():
            return len(await service.pipeline.database.rows(stuck)) == TURNS_PER_USER

        await eventually(is_stuck)
        async with asyncio.timeout(30):
            own = await ada.EnqueueTask(task=task())
            assert [one.id for one in (await ada.ListTasks()).tasks] == [own.id, awaited]
        assert not any(call.done() for call in calls)

    for call in calls:
        assert all(result.id for result in (await call).results)


async def test_a_user_with_every_open_call_shuts_nobody_else_out(service, monkeypatch):
    monkeypatch.setattr("slotwise.server.rpc.MAX_OPEN_CALLS", 100)
    hog, ada = await service.user("hog"), await service.user("ada")
    awaited = await service.submit(hold=True)
    waits = [hog.WaitTask(id=awaited) for _ in range(101)]
    await eventually(lambda: any(wait.done() for wait in waits))

    assert (await ada.EnqueueTask(task=task())).id
    for wait in waits:
        wait.cancel()


async def test_an_atomic_batch_has_a_limit_on_its_dependencies(service, monkeypatch):
    monkeypatch.setattr("slotwise.tasks.submit.submitter.MAX_ATOMIC_DEPENDENCIES", 3)
    batch = requests(task(after=[{"id": await service.submit()}])) * 4
    with refused("INVALID_ARGUMENT", "requests", saying="4 dependencies"):
        await service.BatchEnqueueTasks(requests=batch, atomic=True)
    assert all(result.id for result in (await service.BatchEnqueueTasks(requests=batch)).results)
