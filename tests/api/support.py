"""Calling the API as any gRPC client would."""

import secrets
from contextlib import contextmanager
from typing import NamedTuple

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from slotwise.client.errors import from_rpc_error
from slotwise.common.channels import bearer, open_channel
from slotwise.common.task_versions import TASK_VERSION
from slotwise.v1 import admin_pb2, attempts_pb2, dashboard_pb2, files_pb2, pools_pb2, tasks_pb2
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.task_pb2 import Attempt, OutputChunk, Task
from tests.support.pipeline import payload_of

METHODS = {
    method.name: method
    for module in (admin_pb2, attempts_pb2, dashboard_pb2, files_pb2, pools_pb2, tasks_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


class Api:
    """`api.GetTask(id="1")`, on a blocking channel or an asynchronous one."""

    def __init__(self, channel, token):
        self.channel, self.metadata = channel, bearer(token)

    def __getattr__(self, name):
        method = METHODS[name]
        request, reply = map(GetMessageClass, (method.input_type, method.output_type))
        connect = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        send = connect(path_of(method), request.SerializeToString, reply.FromString)
        return lambda **fields: send(request(**fields), metadata=self.metadata)


@contextmanager
def connected(address, token):
    with open_channel(address) as channel:
        yield Api(channel, token)


def task(**fields):
    return Task(**{"command": ["true"], **fields})


def requests(*tasks):
    return [{"task": one} for one in tasks]


def state(of):
    return of.State.Name(of.state)


def chunk(sequence, data, stream=OutputChunk.STDOUT):
    return OutputChunk(sequence=sequence, data=data, stream=stream)


def placement(rank, *hosts):
    shares = [{"host": host, "resources": {"slots": 1}} for host in hosts]
    return {"rank": rank, "allocation": {"hosts": shares}}


class Refusal:
    error = None


@contextmanager
def refused(code, field=None, saying=""):
    refusal = Refusal()
    with pytest.raises(grpc.RpcError) as caught:
        yield refusal
    refusal.error = error = from_rpc_error(caught.value)
    assert (error.code.name, error.field) == (code, field), error.message
    assert saying in error.message


class Claim(NamedTuple):
    ref: AttemptRef
    code: int
    attempt: int
    task: Task | None
    """What the bot was told to run."""


class Service(Api):
    """An admin's calls to a `Pipeline`, with the steps of a worker and a bot between them."""

    def __init__(self, pipeline, token):
        super().__init__(pipeline.channel, token)
        self.pipeline = pipeline
        self.submit, self.get = pipeline.submit, pipeline.get
        self.drain, self.state = pipeline.drain, pipeline.state

    async def user(self, name):
        token = await self.CreateToken(token={"name": name, "role": "user"})
        return Api(self.channel, token.secret)

    async def states(self, *ids):
        """Once the worker has nothing left to do."""
        await self.drain()
        return [await self.state(one) for one in ids]

    async def reservation(self, task_id):
        await self.drain()
        return self.pipeline.backend.of(task_id)[-1]

    def cancelled_reservations(self):
        return [name for verb, name in self.pipeline.backend.calls if verb == "cancel"]

    async def claim(self, reservation, token=None, placement=None, bot="bot"):
        payload, token = payload_of(reservation), token or secrets.token_hex(16)
        claim = {"payload": payload, "attempt_token": token, "placement": placement}
        reply = await self.ClaimTasks(bot_id=bot, claims=[claim], task_version=TASK_VERSION)
        (result,) = reply.results
        ref = AttemptRef(task_id=payload.task_id, attempt_token=token)
        return Claim(ref, result.status.code, result.attempt, next(iter(reply.tasks), None))

    async def start(self, task_id, bot="bot"):
        claim = await self.claim(await self.reservation(task_id), bot=bot)
        assert claim.attempt
        return claim.ref

    async def append(self, ref, *chunks):
        """Whether the output was accepted."""
        reply = await self.AppendOutput(outputs=[{"attempt": ref, "chunks": chunks}])
        return not reply.statuses[0].code

    async def report(self, ref, outcome="SUCCEEDED", chunks=(), **fields):
        """Whether the result was accepted."""
        report = {"attempt": ref, "result": Attempt(state=outcome, **fields), "chunks": chunks}
        return not (await self.ReportResults(reports=[report])).statuses[0].code

    async def run(self, task_id, outcome="SUCCEEDED", bot="bot", **fields):
        assert await self.report(await self.start(task_id, bot), outcome, **fields)

    async def expire(self, reservation, reason="EXPIRED", details=""):
        """Whether that TaskToRun was still reapable."""
        payload = payload_of(reservation)
        reply = await self.ExpireSlice(
            task_id=payload.task_id,
            task_to_run_shard=payload.task_to_run_shard,
            task_to_run_id=payload.task_to_run_id,
            reason=reason,
            details=details,
        )
        return reply.expired

    async def ids(self, page_size=0, **wanted):
        """From every page."""
        ids, token = [], ""
        while True:
            page = await self.ListTasks(filter=wanted, page_size=page_size, page_token=token)
            ids += [one.id for one in page.tasks]
            if not (token := page.next_page_token):
                return ids

    async def counts(self, task_id):
        return dict((await self.get(task_id)).array_counts)

    async def output(self, task_id, **fields):
        replies = self.StreamOutput(id=task_id, **fields)
        return b"".join([piece.data async for reply in replies for piece in reply.chunks])
