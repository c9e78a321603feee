"""The real API and worker in this process, around a backend whose answers a test can script."""

import asyncio
import secrets
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from slotwise.api.main import listening
from slotwise.api.services import Services
from slotwise.api.settings import ApiSettings
from slotwise.common.channels import bearer, open_async_channel
from slotwise.common.task_versions import TASK_VERSION
from slotwise.dispatch.main import Worker, serve
from slotwise.dispatch.settings import WorkerSettings
from slotwise.pushqueue.items import reconcile_item
from slotwise.pushqueue.outcomes import Outcome
from slotwise.pushqueue.store.leases import Settlement, exchange
from slotwise.remoteworkers import reservations_pb2, reservations_pb2_grpc
from slotwise.remoteworkers.reservations_pb2 import RESERVATION_COMPLETED, Reservation
from slotwise.server.tokens import create_token
from slotwise.v1 import admin_pb2, attempts_pb2, batch_reservations_pb2_grpc, tasks_pb2
from slotwise.v1.admin_pb2_grpc import AdminStub
from slotwise.v1.attempts_pb2_grpc import AttemptsStub
from slotwise.v1.batch_reservations_pb2 import BatchReservationsResponse
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.pools_pb2_grpc import PoolsStub
from slotwise.v1.task_pb2 import Attempt, Task
from slotwise.v1.tasks_pb2_grpc import TasksServicer, TasksStub, add_TasksServicer_to_server
from tests.support.queueing import push_items


def status(code, message=""):
    return Status(code=code.value[0], message=message)


def payload_of(reservation):
    payload = TaskPayload()
    assert reservation.payload.Unpack(payload)
    return payload


class ScriptedBackend:
    """Keeps reservations and never places them. `force(verb, name)` may give a code to answer."""

    def __init__(self):
        self.reservations = {}
        self.calls = []
        self.force = lambda verb, name: None
        self.fail_calls_with = None
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.calls_begun = self.unavailable_calls = 0
        self.intents = []

    @asynccontextmanager
    async def serving(self, batches=True, unary=True, max_message_bytes=4 * 2**20):
        server = grpc.aio.server(
            options=[
                (f"grpc.max_{way}_message_length", max_message_bytes) for way in ("send", "receive")
            ]
        )
        if unary:
            reservations_pb2_grpc.add_ReservationsServicer_to_server(self, server)
        if batches:
            batch_reservations_pb2_grpc.add_BatchReservationsServicer_to_server(self, server)
        async with started(server) as self.address:
            yield self

    def of(self, task_id):
        """The task's reservations, oldest first."""
        return [one for one in self.reservations.values() if one.demand.task_id == task_id]

    def _answer(self, verb, name, reservation=None):
        self.calls.append((verb, name))
        if code := self.force(verb, name):
            return code
        if verb == "create":
            if name in self.reservations:
                return StatusCode.ALREADY_EXISTS
            self.reservations[name] = Reservation(state=reservations_pb2.RESERVATION_PENDING)
            self.reservations[name].MergeFrom(reservation)
        return StatusCode.OK if name in self.reservations else StatusCode.NOT_FOUND

    async def _begin(self, context):
        self.calls_begun += 1
        if self.calls_begun <= self.unavailable_calls:
            await context.abort(StatusCode.UNAVAILABLE, "not yet")
        await self.thawed.wait()
        if self.fail_calls_with:
            await context.abort(self.fail_calls_with, "the whole call failed")

    async def _batch(self, context, verb, subjects):
        await self._begin(context)
        response = BatchReservationsResponse()
        for name, *rest in subjects:
            result = response.results.add()
            if (code := self._answer(verb, name, *rest)) is not StatusCode.OK:
                result.status.CopyFrom(status(code, "as scripted"))
            elif verb == "get":
                result.reservation.CopyFrom(self.reservations[name])
        return response

    async def _unary(self, context, verb, name, *rest):
        await self._begin(context)
        if (code := self._answer(verb, name, *rest)) is not StatusCode.OK:
            await context.abort(code, "as scripted")
        return self.reservations[name]

    async def BatchCreateReservations(self, request, context):
        return await self._batch(context, "create", [(r.name, r) for r in request.reservations])

    async def BatchGetReservations(self, request, context):
        return await self._batch(context, "get", zip(request.names))

    async def BatchCancelReservations(self, request, context):
        return await self._batch(context, "cancel", zip(request.names))

    async def BatchRetimeReservations(self, request, context):
        return await self._batch(context, "retime", [(one.name,) for one in request.retimings])

    async def CreateReservation(self, request, context):
        assert request.reservation.name.startswith(f"{request.parent}/reservations/")
        return await self._unary(context, "create", request.reservation.name, request.reservation)

    async def GetReservation(self, request, context):
        return await self._unary(context, "get", request.name)

    async def CancelReservation(self, request, context):
        self.intents.append(request.intent)
        await self._unary(context, "cancel", request.name)
        return reservations_pb2.CancelReservationResponse()


class ExpiryRelay(TasksServicer):
    """Stands between the worker and the API, to note each ExpireSlice or make it fail."""

    def __init__(self, tasks):
        self._tasks = tasks
        self.requests = []
        self.fail_calls_with = None
        self.fail_items_with = None

    async def BatchExpireSlices(self, request, context):
        if self.fail_calls_with:
            await context.abort(self.fail_calls_with, "as scripted")
        if self.fail_items_with:
            failures = [status(self.fail_items_with)] * len(request.requests)
            return tasks_pb2.BatchExpireSlicesResponse(statuses=failures)
        self.requests += request.requests
        token = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
        return await self._tasks.BatchExpireSlices(request, metadata=token)


@asynccontextmanager
async def started(server):
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


class Pipeline:
    """Nothing moves by itself: call `step` or `drain`, or enter `working`."""

    def __init__(self, database, channel, admin_secret):
        self.database, self.channel, self.admin_secret = database, channel, admin_secret
        self.tasks, self.attempts = TasksStub(channel), AttemptsStub(channel)
        self.admin, self.pools = AdminStub(channel), PoolsStub(channel)
        self.metadata = bearer(admin_secret)
        self.relay = ExpiryRelay(self.tasks)
        self.backend = self.settings = self.worker = None

    async def submit(self, **fields):
        request = tasks_pb2.EnqueueTaskRequest(task=Task(command=["true"], **fields))
        return (await self.tasks.EnqueueTask(request, metadata=self.metadata)).id

    async def call(self, method, task_id):
        """`method` is one of the Tasks calls that take just an id, such as `CancelTask`."""
        request = getattr(tasks_pb2, f"{method}Request")(id=task_id)
        return await getattr(self.tasks, method)(request, metadata=self.metadata)

    async def get(self, task_id):
        return await self.call("GetTask", task_id)

    async def state(self, task_id):
        return Task.State.Name((await self.get(task_id)).state)

    async def place(self, **fields):
        """Submits a task, and returns its id and its reservation at the backend."""
        task_id = await self.submit(**fields)
        await self.drain()
        return task_id, self.backend.of(task_id)[-1]

    async def claim(self, reservation, token=None, placement=None):
        """Returns what names the attempt, or None if the claim is refused."""
        payload, token = payload_of(reservation), token or secrets.token_hex(16)
        request = attempts_pb2.ClaimTasksRequest(bot_id="bot", task_version=TASK_VERSION)
        request.claims.add(payload=payload, attempt_token=token, placement=placement)
        (result,) = (await self.attempts.ClaimTasks(request, metadata=self.metadata)).results
        if result.status.code:
            return None
        return attempts_pb2.AttemptRef(task_id=payload.task_id, attempt_token=token)

    async def report(self, attempt, state=Attempt.SUCCEEDED, chunks=()):
        """Whether the result was accepted."""
        request = attempts_pb2.ReportResultsRequest()
        request.reports.add(attempt=attempt, result=Attempt(state=state), chunks=chunks)
        response = await self.attempts.ReportResults(request, metadata=self.metadata)
        return not response.statuses[0].code

    def end(self, reservation, code=StatusCode.OK, message="", **fields):
        """Ends it at the backend, which tells nobody."""
        fields.setdefault("state", RESERVATION_COMPLETED)
        reservation.MergeFrom(Reservation(status=status(code, message), **fields))

    async def announce(self, reservation):
        _, pool, _, reservation_id = reservation.name.split("/")
        await push_items(self.database, [reconcile_item(pool, reservation_id)])

    async def step(self, closed_lanes=()):
        """Handles what is queued now, and gives the outcomes. What must be tried again stays."""
        items = await exchange(
            self.database, Settlement(), batch_size=500, closed_lanes=closed_lanes
        )
        outcomes, settlement = [], Settlement()
        for lane in dict.fromkeys(item.lane for item in items):
            batch = [item for item in items if item.lane == lane]
            for item, verdict in zip(batch, await self.worker.handle(batch), strict=True):
                outcomes.append(verdict.outcome)
                if verdict.outcome not in (Outcome.TRANSIENT, Outcome.UNTRIED):
                    settlement.delete(item)
        await exchange(self.database, settlement, batch_size=0)
        return outcomes

    async def drain(self, closed_lanes=()):
        while outcomes := await self.step(closed_lanes):
            assert Outcome.TRANSIENT not in outcomes

    async def sweep(self):
        """One whole pass."""
        position = (await self.worker.sweeper.visit_page(0)).position
        while position:
            position = (await self.worker.sweeper.visit_page(position)).position

    @asynccontextmanager
    async def working(self, **settings):
        """Runs the whole worker role."""
        stop = asyncio.Event()
        role = asyncio.create_task(serve(self.settings.model_copy(update=settings), stop))
        try:
            yield
        finally:
            stop.set()
            await role


@asynccontextmanager
async def open_pipeline(database, backend=None):
    """With no `backend`, the worker looks for the pools' leaders."""
    async with AsyncExitStack() as stack:
        admin, worker = [
            (await create_token(database, admin_pb2.Token(name=role, role=role))).secret
            for role in ("admin", "worker")
        ]
        api = ApiSettings(database_url=database.url, listen="127.0.0.1:0")
        port = await stack.enter_async_context(listening(api, Services(api, database)))
        channel = await stack.enter_async_context(open_async_channel(f"127.0.0.1:{port}"))
        pipeline = Pipeline(database, channel, admin)
        relay_server = grpc.aio.server()
        add_TasksServicer_to_server(pipeline.relay, relay_server)
        pipeline.backend = backend
        pipeline.settings = WorkerSettings(
            database_url=database.url,
            server=await stack.enter_async_context(started(relay_server)),
            token=worker,
            backend=backend and backend.address,
        )
        pipeline.worker = Worker(pipeline.settings, database)
        stack.push_async_callback(pipeline.worker.close)
        yield pipeline
