"""Call streams: a carried call gets what a plain one does, whatever becomes of the stream."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest
from grpc import StatusCode

from slotwise.client import AsyncClient, SlotwiseError, Task
from slotwise.common.call_streams import streamed
from slotwise.common.channels import MAX_CARRIED_CALLS, bearer, open_async_channel
from slotwise.common.ids import instance_name, reservation_name
from slotwise.db.notifications import Listener
from slotwise.dispatch.backend_client import BackendClient
from slotwise.remoteworkers import reservations_pb2 as pb
from slotwise.remoteworkers.reservations_pb2_grpc import ReservationsStub
from slotwise.server.call_streams import ServedStream
from slotwise.server.errors import invalid, overloaded
from slotwise.server.rpc import RpcServer, allow, as_refusal
from slotwise.server.settings import ListenSettings
from slotwise.server.tokens import Authenticator, Role, create_token, revoke_token
from slotwise.v1.admin_pb2 import Token
from slotwise.v1.batch_reservations_pb2 import BatchGetReservationsRequest
from slotwise.v1.call_streams_pb2 import CarriedCall, CarriedCalls, CarriedReplies
from slotwise.v1.call_streams_pb2_grpc import CallStreamsStub
from slotwise.v1.tasks_pb2 import EnqueueTaskRequest, WaitTaskRequest
from slotwise.v1.tasks_pb2_grpc import TasksStub
from tests.support.waiting import eventually

GET = f"/{pb.DESCRIPTOR.package}.Reservations/GetReservation"


class Scripted:
    """A service whose answer is chosen by the name in the request."""

    def __init__(self):
        self.names, self.held, self.release = [], [], asyncio.Event()

    @allow(Role.USER)
    async def get_reservation(self, request, call):
        self.names.append(request.name)
        failures = {"bad": invalid("name", "no"), "busy": overloaded("later"), "bug": KeyError()}
        if request.name in failures:
            raise failures[request.name]
        if request.name == "cut off":
            (awaited := asyncio.Future()).cancel()
            await awaited
        if request.name == "hold":
            self.held.append(call)
            try:
                await self.release.wait()
            finally:
                self.held.remove(call)
        return pb.Reservation(name=large_text() if request.name == "large" else request.name)

    @allow(Role.WORKER)
    async def cancel_reservation(self, request, call):
        raise NotImplementedError

    create_reservation = cancel_reservation


def large_text():
    return "".join(f"{number:01000}" for number in range(3000))


class Spy:
    """A channel that counts the calls made by themselves, and the streams opened."""

    def __init__(self, channel):
        self.channel, self.plain_calls, self.streams = channel, 0, 0

    def __getattr__(self, name):
        return getattr(self.channel, name)

    def unary_unary(self, *arguments, **options):
        send = self.channel.unary_unary(*arguments, **options)

        def counted(request, **options):
            self.plain_calls += 1
            return send(request, **options)

        return counted

    def stream_stream(self, *arguments, **options):
        self.streams += 1
        return self.channel.stream_stream(*arguments, **options)

    async def until_carried(self, call):
        async def is_carried():
            before = self.plain_calls
            await call()
            return self.plain_calls == before

        await eventually(is_carried)
        self.plain_calls = 0


class Link:
    async def open(self, database, stack):
        self.service = Scripted()
        self.authenticator = Authenticator(database, Listener(database.url))
        settings = ListenSettings(database_url=database.url, listen="127.0.0.1:0")
        self.server = RpcServer(settings, self.authenticator, database.storage)
        self.server.add(pb.DESCRIPTOR.services_by_name["Reservations"], self.service)
        address = f"127.0.0.1:{await self.server.start()}"
        stack.push_async_callback(self.server.stop)
        self.token = await create_token(database, Token(name="ann", role="user"))
        self.metadata = bearer(self.token.secret)
        self.channel = await stack.enter_async_context(open_async_channel(address))
        self.spy = Spy(self.channel)
        self.stub = ReservationsStub(streamed(self.spy))
        await self.spy.until_carried(lambda: self.get("first"))

    async def get(self, name, timeout=None):
        request = pb.GetReservationRequest(name=name)
        reply = await self.stub.GetReservation(request, metadata=self.metadata, timeout=timeout)
        return reply.name

    async def hold(self, count=1, timeout=None):
        calls = [asyncio.create_task(self.get("hold", timeout)) for _ in range(count)]
        await self.until_held(count)
        return calls

    async def until_held(self, count):
        await eventually(lambda: len(self.service.held) == count)

    async def raw_stream(self):
        stream = CallStreamsStub(self.channel).CarryCalls(metadata=self.metadata)
        await stream.read()
        return stream


@pytest.fixture
async def link(database, monkeypatch):
    # However slow the machine, no stream ends unless a test ends it.
    for end in ("server", "common"):
        monkeypatch.setattr(f"slotwise.{end}.call_streams.CALL_STREAM_SECONDS", 3600)
    async with AsyncExitStack() as stack:
        await (link := Link()).open(database, stack)
        yield link


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details(), list(caught.value.trailing_metadata())


def carried(call_id, name, **fields):
    request = pb.GetReservationRequest(name=name).SerializeToString()
    return CarriedCall(**{"id": call_id, "method": GET, "request": request, **fields})


async def test_a_carried_call_is_refused_exactly_as_a_plain_one(link, database):
    async def refusals(stub):
        calls = [
            (stub.GetReservation, pb.GetReservationRequest(name=name))
            for name in ("bad", "busy", "bug", "cut off")
        ] + [(stub.CancelReservation, pb.CancelReservationRequest())]
        return [await failure(send(request, metadata=link.metadata)) for send, request in calls]

    plain = ReservationsStub(link.channel)
    assert await refusals(link.stub) == (expected := await refusals(plain))
    assert len({code for code, _, _ in expected}) == 5

    await revoke_token(database, link.token.id)
    link.authenticator.distrust()
    assert await refusals(link.stub) == (expected := await refusals(plain))
    assert {code for code, _, _ in expected} == {StatusCode.UNAUTHENTICATED}
    assert link.spy.plain_calls == 0


async def test_light_replies_pass_slow_and_large_ones(link):
    (held,) = await link.hold()
    large = asyncio.create_task(link.get("large"))
    names = [str(number) for number in range(200)]
    assert await asyncio.gather(*map(link.get, names)) == names
    assert await large == large_text()
    link.service.release.set()
    assert await held == "hold"
    assert link.spy.plain_calls == 0
    assert await link.get(large_text()) == large_text()
    assert link.spy.plain_calls == 1

    stream = await link.raw_stream()
    await stream.write(CarriedCalls(calls=[carried(1, "large"), carried(2, "light")]))
    first = await stream.read()
    assert {reply.id: reply.continues for reply in first.replies} == {1: True, 2: False}


async def test_a_handler_sees_the_deadline_a_cancel_and_a_hang_up(link):
    (held,) = await link.hold(timeout=500)
    assert 400 < link.service.held[0].seconds_left <= 500
    held.cancel()
    await link.until_held(0)

    assert await failure(link.get("hold", timeout=0.01)) == (
        StatusCode.DEADLINE_EXCEEDED,
        "Deadline Exceeded",
        [],
    )
    await link.get("after it")
    await link.until_held(0)

    (held,) = await link.hold()
    await link.channel.close()
    with pytest.raises(asyncio.CancelledError):
        await held
    await link.until_held(0)
    assert link.spy.plain_calls == 0


async def test_carried_calls_count_as_open_and_their_stream_does_not(link, monkeypatch):
    monkeypatch.setattr("slotwise.server.rpc.MAX_OPEN_CALLS", 30)
    calls = await link.hold(30)
    assert (await failure(link.get("one more")))[0] is StatusCode.RESOURCE_EXHAUSTED
    link.service.release.set()
    await asyncio.gather(*calls)
    assert link.spy.plain_calls == 0


async def test_calls_past_a_streams_limit_go_by_themselves(link):
    calls = await link.hold(MAX_CARRIED_CALLS + 2)
    link.service.release.set()
    assert set(await asyncio.gather(*calls)) == {"hold"}
    assert link.spy.plain_calls == 2


async def test_the_server_holds_any_caller_to_the_streams_rules(link, monkeypatch):
    monkeypatch.setattr("slotwise.server.call_streams.MAX_CARRIED_CALLS", 2)
    stream = await link.raw_stream()

    async def code(call):
        await stream.write(CarriedCalls(calls=[call]))
        (reply,) = (await stream.read()).replies
        return next(one.name for one in StatusCode if one.value[0] == reply.code)

    assert await code(carried(1, "", method="/no/such")) == "UNIMPLEMENTED"
    assert await code(carried(2, "", request=b"\xff")) == "INVALID_ARGUMENT"
    assert await code(carried(3, "x" * 2**16)) == "INVALID_ARGUMENT"
    assert await code(carried(4, "hold", timeout_ms=1)) == "DEADLINE_EXCEEDED"
    await stream.write(CarriedCalls(calls=[carried(5, "hold"), carried(6, "hold")]))
    assert await code(carried(7, "third")) == "RESOURCE_EXHAUSTED"
    await stream.write(CarriedCalls(calls=[carried(6, "again")]))
    assert (await failure(stream.read()))[0] is StatusCode.INVALID_ARGUMENT
    await link.until_held(0)

    stream = await link.raw_stream()
    await stream.write(CarriedCalls(calls=[carried(number, "") for number in (1, 2, 3)]))
    assert "at most 2" in (await failure(stream.read()))[1]


async def test_each_call_runs_once_while_streams_end_and_others_open(link, monkeypatch):
    monkeypatch.setattr("slotwise.server.call_streams.CALL_STREAM_SECONDS", 0.01)
    link.stub = ReservationsStub(streamed(link.spy))
    link.service.names.clear()
    sent = []

    async def caller():
        while link.spy.streams < 20 or link.spy.plain_calls >= len(sent):
            sent.append(name := str(len(sent)))
            assert await link.get(name) == name

    await asyncio.gather(*(caller() for _ in range(4)))
    assert sorted(link.service.names) == sorted(sent)


async def test_a_stopping_server_answers_its_calls_and_waits_for_no_idle_stream(link, monkeypatch):
    monkeypatch.setattr("slotwise.server.rpc._SHUTDOWN_GRACE_SECONDS", 3600)
    idle = await link.raw_stream()
    (held,) = await link.hold()
    stopping = asyncio.create_task(link.server.stop())
    assert (await idle.read()).closing
    link.service.release.set()
    assert await held == "hold"
    await stopping
    assert await idle.code() is StatusCode.OK


@asynccontextmanager
async def echo_server(carry=None):
    """Another maker's server, whose call stream is `carry`. Gives a spy and a way to call."""

    async def echo(request, context):
        return request

    server = grpc.aio.server()
    service, method = GET[1:].split("/")
    handlers = {method: grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    if carry:
        handlers = {"CarryCalls": grpc.stream_stream_rpc_method_handler(carry)}
        streams = grpc.method_handlers_generic_handler("slotwise.v1.CallStreams", handlers)
        server.add_generic_rpc_handlers([streams])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with open_async_channel(f"127.0.0.1:{port}") as channel:
        send = streamed(spy := Spy(channel)).unary_unary(GET, bytes, bytes)
        yield spy, lambda: send(b"x", metadata=bearer("any"))
    await server.stop(None)


async def test_a_server_without_streams_gets_plain_calls_and_is_not_asked_at_each():
    async with echo_server() as (spy, send):
        assert [await send() for _ in range(30)] == [b"x"] * 30
    assert 1 <= spy.streams < 5


@pytest.mark.parametrize("code", [StatusCode.CANCELLED, StatusCode.INTERNAL, StatusCode.OK])
async def test_an_idle_stream_that_is_cut_fails_no_call_and_is_replaced(code):
    cut = asyncio.Event()

    async def carry(messages, context):
        await context.write(CarriedReplies().SerializeToString())
        call = CarriedCalls.FromString(await context.read()).calls[0]
        await context.write(CarriedReplies(replies=[{"id": call.id}]).SerializeToString())
        await cut.wait()
        context.set_code(code)

    async with echo_server(carry) as (spy, send):
        for _ in range(2):
            cut.clear()
            await spy.until_carried(send)
            cut.set()
            await eventually(lambda: not running_streams())
        assert await send() == b"x"


def running_streams():
    return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "_Stream._run"]


async def test_a_caller_that_reads_no_replies_gets_no_more_calls_started(monkeypatch):
    monkeypatch.setattr("slotwise.server.call_streams.MAX_CARRIED_CALLS", 10)
    started, is_reading = [], asyncio.Event()

    async def answer(method, request, seconds):
        started.append(request)
        return pb.Reservation()

    async def messages():
        for number in range(1, 101):
            yield CarriedCalls(calls=[carried(number, "")])
            await asyncio.sleep(0)

    stream = ServedStream(answer, as_refusal)
    serving = asyncio.create_task(stream.serve(messages(), lambda _: is_reading.wait()))
    for _ in range(300):
        await asyncio.sleep(0)
    assert len(started) == 11
    is_reading.set()
    await serving
    assert len(started) == 100


async def test_submits_and_a_workers_batches_soon_go_on_streams(make_farm, monkeypatch):
    farm, spies = make_farm(workers=0, bots=0), []

    def spied(*arguments):
        spies.append(Spy(open_async_channel(*arguments)))
        return spies[0]

    monkeypatch.setattr("slotwise.client.calls.open_async_channel", spied)
    async with AsyncClient(farm.server, farm.admin_token) as client:
        await client.enqueue(["true"])
        assert (spies[0].plain_calls, spies[0].streams) == (1, 0)
        await spies[0].until_carried(lambda: client.enqueue(["true"]))
        await spies[0].until_carried(lambda: client.submit(["true"]))
        with pytest.raises(SlotwiseError) as caught:
            await client.enqueue(Task(command=["true"], queue="nowhere"))
    assert caught.value.field == "task.queue"

    names = [reservation_name("default", "unknown")]
    request = BatchGetReservationsRequest(parent=instance_name("default"), names=names)
    async with open_async_channel(farm.leader().address) as channel:
        backend = BackendClient(spy := Spy(channel), farm.admin_token)
        await spy.until_carried(lambda: backend.get(request))
        assert [reply.code for reply in await backend.get(request)] == [StatusCode.NOT_FOUND]


async def test_no_call_hangs_on_a_server_that_is_frozen_or_killed(make_farm):
    farm = make_farm(backends=0, workers=0, bots=0)
    (api,), metadata = farm.all("api"), bearer(farm.admin_token)
    async with open_async_channel(api.address) as channel:
        stub = TasksStub(streamed(spy := Spy(channel)))

        def enqueue():
            request = EnqueueTaskRequest(task={"command": ["true"], "hold": True})
            return stub.EnqueueTask(request, metadata=metadata)

        for breaks in (api.freeze, api.kill):
            await channel.channel_ready()
            await spy.until_carried(enqueue)
            request = WaitTaskRequest(id=(await enqueue()).id)
            waiting = asyncio.create_task(stub.WaitTask(request, metadata=metadata))
            await enqueue()
            assert spy.plain_calls == 0
            breaks()
            assert (await failure(waiting))[0] is StatusCode.UNAVAILABLE
            if api.alive:
                api.thaw()
