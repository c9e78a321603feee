import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from slotwise.client import (
    AsyncClient,
    BatchError,
    Client,
    InputError,
    SlotwiseError,
    Task,
    TaskSpec,
    succeeded,
    task_filter,
)
from tests.support.farm import run_cli


@pytest.fixture
def client(farm):
    client = farm.client(farm.token("user", "pat"))
    yield client
    client.cancel_matching(task_filter(user="pat"))


@pytest.mark.parametrize(
    "method",
    [
        "get",
        "wait",
        "wait_all",
        "read_output",
        "cancel",
        "hold",
        "release",
        "move",
        "retry",
        "fetch",
    ],
)
def test_a_number_for_an_id_is_named(client, method):
    with pytest.raises(InputError, match="task_id takes text, not 1; pass it to str"):
        getattr(client, method)(1)


def test_the_blocking_client_has_every_method_of_the_asynchronous_one():
    assert {name for name in vars(AsyncClient) if not name.startswith("_")} <= set(vars(Client))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (TaskSpec(["sleep", 0]), "command takes text, not 0"),
        (TaskSpec([Path("go")]), "command takes text, not PosixPath"),
        (TaskSpec(["true"], env={"SEED": 1}), "env takes text, not 1"),
        (TaskSpec(["true"], after=12), "after takes text, not 12"),
    ],
)
def test_a_value_that_is_not_text_is_named(client, spec, cause):
    with pytest.raises(InputError, match=cause):
        client.submit(spec)


def test_map_gives_ids_and_results_in_the_order_of_its_items(client):
    ids = client.map(["expr", "{}", "*", "2"], range(1, 21))
    assert [task.id for task in client.wait_all(ids)] == ids
    assert [int(client.read_output(one)[0]) for one in ids] == list(range(2, 41, 2))


def test_tasks_are_yielded_as_they_end_across_several_watches(client, monkeypatch):
    monkeypatch.setattr("slotwise.client.following.MAX_WATCHED_IDS", 2)
    ids = client.submit_many([TaskSpec(["true"], hold=True)] * 5)
    ended = client.as_completed([*ids, ids[0]])
    for task_id in reversed(ids):
        client.release(task_id)
        assert next(ended).id == task_id
    assert next(ended, None) is None


def test_a_refused_task_does_not_take_its_batch_with_it(client):
    with pytest.raises(BatchError, match=r"1 of 3 .* tasks\[1\]") as raised:
        client.submit_many([["true"], TaskSpec(["true"], queue="nowhere"), ["true"]])
    first, refusal, last = raised.value.results
    assert refusal.field == "task.queue"
    assert all(map(succeeded, client.wait_all([first, last])))


def test_a_graph_may_name_tasks_further_down(client):
    last, first = client.submit_graph(
        [TaskSpec(["true"], after="first"), TaskSpec(["true"], name="first", hold=True)]
    )
    assert [dependency.id for dependency in client.get(last).after] == [first]


def test_a_timeout_leaves_the_task_and_the_client_as_they_were(client):
    held = client.submit(TaskSpec(["true"], hold=True))
    for wait in (client.wait, client.wait_all):
        with pytest.raises(TimeoutError):
            wait(held, timeout=0.05)
    assert client.cancel(held).state == Task.CANCELLED


def test_errors_carry_their_code(client):
    with pytest.raises(SlotwiseError) as raised:
        client.wait_all(["99999999"])
    assert raised.value.code == grpc.StatusCode.NOT_FOUND
    with pytest.raises(InputError, match="as a list"):
        client.submit("echo hi")


def test_an_argument_may_be_a_generator_that_uses_the_client(client):
    assert all(map(succeeded, client.wait_all(client.submit(["true"]) for _ in range(2))))


def test_threads_can_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        ids = list(threads.map(lambda n: client.submit(["echo", str(n)]), range(24)))
    assert [task.command[1] for task in client.wait_all(ids)] == [str(n) for n in range(24)]


def test_closing_the_client_ends_a_wait_in_another_thread(farm, client):
    held = client.submit(TaskSpec(["true"], hold=True))
    with ThreadPoolExecutor(1) as thread:
        with Client(farm.server, farm.admin_token) as other:
            waiting = thread.submit(other.wait, held)
            other.get(held)
        assert waiting.exception(timeout=60)


def test_a_client_that_is_never_closed_leaves_no_thread_and_no_complaint(farm, client):
    client.submit(TaskSpec(["true"], array="1-200", hold=True, name="many"))
    program = """if True:
        import threading
        from slotwise.client import Client, task_filter
        array = next(Client().list_tasks(task_filter(name="many")))
        assert "slotwise-client" not in [thread.name for thread in threading.enumerate()]
        half_read = Client().list_tasks(task_filter(array=array.id))
        next(half_read)
    """
    assert run_cli("-c", program, program=[sys.executable], env=farm.env()).stderr == ""


async def test_output_arrives_while_the_command_still_runs(farm):
    async with AsyncClient(farm.server, farm.admin_token) as client:
        task_id = await client.submit(["sh", "-c", "echo ready; exec sleep 100"])
        async for piece in client.stream_output(task_id):
            assert piece == ("stdout", b"ready\n", 1, 0)
            await client.cancel(task_id)
        assert (await client.wait(task_id)).state == Task.CANCELLED


async def test_a_refusal_reaches_only_its_own_caller(farm):
    async with AsyncClient(farm.server, farm.admin_token) as client:
        good, bad = await asyncio.gather(
            client.submit(["true"]), client.submit([""]), return_exceptions=True
        )
        assert bad.code == grpc.StatusCode.INVALID_ARGUMENT
        assert succeeded(await client.wait(good))
