"""A scripted server forces the failures that a real one gives too rarely."""

import asyncio
import time

import grpc
import pytest

from slotwise.client import AsyncClient, BatchError, SlotwiseError, Task
from slotwise.client.errors import from_rpc_error
from slotwise.client.submitting import MAX_BATCH_TASKS
from slotwise.common.channels import MAX_MESSAGE_BYTES
from slotwise.server.errors import invalid, overloaded, unavailable
from slotwise.v1.tasks_pb2 import BatchEnqueueTasksRequest, BatchEnqueueTasksResponse


class ScriptedTasks:
    """Each call takes the next of `script`: a refusal of it all, or refusals by position."""

    def __init__(self):
        self.script, self.calls = [], []

    async def enqueue(self, batch, context):
        self.calls.append(batch)
        step = self.script.pop(0) if self.script else {}
        if isinstance(step, Exception):
            details = (("grpc-status-details-bin", step.status().SerializeToString()),)
            await context.abort(step.code, str(step), details)
        reply = BatchEnqueueTasksResponse()
        for position, request in enumerate(batch.requests):
            if position in step:
                reply.results.add(status=step[position].status())
            else:
                reply.results.add(id=request.task.command[0])
        return reply

    def request_ids(self):
        return [[request.request_id for request in call.requests] for call in self.calls]


@pytest.fixture
async def tasks():
    tasks = ScriptedTasks()
    handler = grpc.unary_unary_rpc_method_handler(
        tasks.enqueue,
        BatchEnqueueTasksRequest.FromString,
        BatchEnqueueTasksResponse.SerializeToString,
    )
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)])
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("slotwise.v1.Tasks", {"BatchEnqueueTasks": handler})]
    )
    tasks.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield tasks
    await server.stop(None)


@pytest.fixture
async def client(tasks):
    async with AsyncClient(tasks.address, "token") as client:
        yield client


async def test_a_call_whose_reply_is_lost_is_repeated_with_the_same_request_id(tasks, client):
    tasks.script = [unavailable("gone"), unavailable("gone")]
    assert await client.submit(["7"]) == "7"
    first, second, third = tasks.request_ids()
    assert first == second == third != [""]


async def test_only_the_items_that_may_yet_succeed_are_sent_again(tasks, client):
    tasks.script = [{0: invalid("task", "bad"), 2: unavailable("busy")}]
    with pytest.raises(BatchError) as raised:
        await client.submit_many([["1"], ["2"], ["3"]], request_id="r")
    assert raised.value.results[1:] == ["2", "3"]
    assert tasks.request_ids() == [["r/0", "r/1", "r/2"], ["r/2"]]


async def test_an_overloaded_server_gets_the_rest_that_it_asks_for(tasks, client):
    tasks.script = [overloaded("busy")]
    started = time.monotonic()
    await client.submit(["1"])
    assert time.monotonic() - started >= 1


async def test_a_refusal_is_not_repeated(tasks, client):
    tasks.script = [invalid("requests", "bad")]
    with pytest.raises(SlotwiseError, match="bad"):
        await client.submit(["1"])
    assert len(tasks.calls) == 1


async def test_it_gives_up_in_the_end(tasks):
    tasks.script = [unavailable("gone")] * 100
    async with AsyncClient(tasks.address, "token", retry_seconds=0.1) as client:
        with pytest.raises(SlotwiseError) as raised:
            await client.submit(["1"])
    assert raised.value.code == grpc.StatusCode.UNAVAILABLE


async def test_concurrent_submits_share_a_call(tasks, client):
    names = [str(number) for number in range(100)]
    assert await asyncio.gather(*(client.submit([name]) for name in names)) == names
    assert len(tasks.calls) == 1


async def test_batches_keep_to_the_servers_limits(tasks, client):
    await client.submit_many([Task(command=["1"])] * (MAX_BATCH_TASKS + 1))
    first, second = (len(call.requests) for call in tasks.calls)
    assert first <= MAX_BATCH_TASKS < first + second
    assert len(await client.submit_many([["1", "x" * 2**21]] * 33)) == 33


def test_a_missed_deadline_is_not_called_an_outage():
    late = grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, None, None, "Deadline Exceeded")
    assert str(from_rpc_error(late, "farm:1")) == "farm:1 did not answer before the call's deadline"
