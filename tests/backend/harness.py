"""A backend in the test's own event loop, and the clients that talk to it over gRPC."""

import asyncio
from datetime import timedelta

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotwise.backend.main import Backend
from slotwise.backend.settings import BackendSettings
from slotwise.common.channels import bearer, open_async_channel
from slotwise.remoteworkers import bots_pb2, bots_pb2_grpc, reservations_pb2, reservations_pb2_grpc
from slotwise.v1 import (
    batch_reservations_pb2,
    batch_reservations_pb2_grpc,
    pools_pb2,
    pools_pb2_grpc,
)
from tests.support.ports import free_port
from tests.support.sql import AdHocDatabase
from tests.support.waiting import eventually

PARENT = "pools/default"
RESULT = Any(type_url="test/result", value=b"done")

TOKENS = {
    "admin": ("admin", []),
    "worker": ("worker", []),
    "bot": ("bot", []),
    "other-bot": ("bot", []),
    "user": ("user", []),
    "viewer": ("viewer", []),
    "confined": ("user", ["chip-a"]),
}


def secret(token):
    return f"a-secret-for-the-tests-of-{token}"


def seconds(count):
    return timedelta(seconds=count)


def free_address():
    return f"127.0.0.1:{free_port()}"


def name_of(reservation_id):
    return f"{PARENT}/reservations/{reservation_id}"


def reservation(reservation_id, labels=None, **fields):
    return reservations_pb2.Reservation(
        name=name_of(reservation_id),
        constraints=[
            {"key": f"label:{key}", "allowed_values": values.split("|")}
            for key, values in (labels or {}).items()
        ],
        **{"payload": Any(type_url="test/payload", value=reservation_id.encode()), **fields},
    )


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def code_of(call):
    return (await refusal(call)).code().name


class Client:
    """Calls one backend, by default with the role that each service is meant for."""

    def __init__(self, address):
        self.address = address
        self.channel = open_async_channel(address)
        self.reservations = reservations_pb2_grpc.ReservationsStub(self.channel)
        self.batches = batch_reservations_pb2_grpc.BatchReservationsStub(self.channel)
        self.bots = bots_pb2_grpc.BotsStub(self.channel)
        self._pools = pools_pb2_grpc.PoolsStub(self.channel)
        self.fleet = []

    async def close(self):
        for bot in self.fleet:
            await bot.fall_silent()
        await self.channel.close()

    def call(self, method, request, token, timeout=60):
        return method(request, metadata=bearer(secret(token)), timeout=timeout, wait_for_ready=True)

    async def is_serving(self):
        request = health_pb2.HealthCheckRequest(service="slotwise.v1.Pools")
        try:
            reply = await health_pb2_grpc.HealthStub(self.channel).Check(
                request, timeout=60, wait_for_ready=True
            )
        except grpc.aio.AioRpcError:
            return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    async def create(self, reservation_id, labels=None, **fields):
        request = reservations_pb2.CreateReservationRequest(
            parent=PARENT, reservation=reservation(reservation_id, labels, **fields)
        )
        return await self.call(self.reservations.CreateReservation, request, "worker")

    async def create_many(self, reservations):
        request = batch_reservations_pb2.BatchCreateReservationsRequest(
            parent=PARENT, reservations=reservations
        )
        return (await self.call(self.batches.BatchCreateReservations, request, "worker")).results

    async def get(self, reservation_id, wait_seconds=0):
        request = reservations_pb2.GetReservationRequest(
            name=name_of(reservation_id), wait_seconds=wait_seconds
        )
        return await self.call(self.reservations.GetReservation, request, "worker")

    async def state(self, reservation_id):
        state = (await self.get(reservation_id)).state
        return reservations_pb2.ReservationState.Name(state).removeprefix("RESERVATION_")

    async def reason(self, reservation_id):
        return (await self.get(reservation_id)).pending_reason.reason

    async def ended(self, reservation_id):
        found = await self.get(reservation_id, wait_seconds=40)
        assert found.state >= reservations_pb2.RESERVATION_COMPLETED, found
        return found

    async def cancel(self, reservation_id, intent="ANY"):
        request = reservations_pb2.CancelReservationRequest(
            name=name_of(reservation_id), intent=intent
        )
        reply = await self.call(self.reservations.CancelReservation, request, "worker")
        return reservations_pb2.CancelResult.Name(reply.result)

    def pools(self, method, token="admin", **fields):
        request = getattr(pools_pb2, f"{method}Request")(**fields)
        return self.call(getattr(self._pools, method), request, token)

    async def apply(self, text):
        return await self.pools("ApplyFarm", text=text)

    async def recording(self, **fields):
        return b"".join([chunk.data async for chunk in self.pools("ExportRecording", **fields)])

    async def bot_states(self):
        bots = (await self.pools("ListBots")).bots
        return {bot.name: pools_pb2.Bot.State.Name(bot.state) for bot in bots}

    async def licences_used(self):
        return (await self.pools("GetPoolUsage")).shared[0].used

    async def join(self, name="b1", labels=None, *, poll=True, **capacities):
        bot = HandBot(self, name, labels or {}, capacities)
        self.fleet.append(bot)
        await bot.open()
        if poll:
            await bot.check_in()
        return bot


class HandBot:
    """A bot whose every update the test makes by hand."""

    def __init__(self, client, name, labels, capacities):
        self.client, self.name, self.token = client, name, "bot"
        self.message = bots_pb2.BotSession(bot_id=name, status=bots_pb2.OK)
        self.message.worker.capacities.update(capacities)
        device = self.message.worker.devices.add()
        for key, values in labels.items():
            for value in values.split("|"):
                device.properties.add(key=f"label:{key}", value=value)
        self.held = {}
        self._heartbeat = None

    async def open(self):
        request = bots_pb2.CreateBotSessionRequest(parent=PARENT, bot_session=self.message)
        reply = await self.client.call(self.client.bots.CreateBotSession, request, self.token)
        self.session, self.held = reply.name, {}
        return reply

    def update(self, *reports, timeout=60, hold=False):
        request = bots_pb2.UpdateBotSessionRequest(name=self.session, bot_session=self.message)
        request.bot_session.hold = hold
        request.bot_session.leases.extend([*self.held.values(), *reports])
        return self.client.call(self.client.bots.UpdateBotSession, request, self.token, timeout)

    async def check_in(self):
        """An update that returns at once, because it repeats a completion."""
        reply = await self.update(bots_pb2.Lease(id="long-gone", state=bots_pb2.COMPLETED))
        return {lease.id: lease for lease in reply.leases}

    async def wait_for(self, lease_id, state=bots_pb2.PENDING):
        async def look():
            leases = (await self.update()).leases
            return next((one for one in leases if (one.id, one.state) == (lease_id, state)), None)

        return await eventually(look)

    async def take(self, lease_id, **flags):
        lease = await self.wait_for(lease_id)
        await self.report(lease_id, **flags)
        return lease

    async def report(self, lease_id, **flags):
        self.held[lease_id] = bots_pb2.Lease(id=lease_id, state=bots_pb2.ACTIVE, **flags)
        return await self.check_in()

    async def revocation(self, lease_id):
        return (await self.wait_for(lease_id, bots_pb2.CANCELLED)).revocation

    async def complete(self, lease_id, **fields):
        self.held.pop(lease_id, None)
        fields = {"result": RESULT, **fields}
        return await self.update(bots_pb2.Lease(id=lease_id, state=bots_pb2.COMPLETED, **fields))

    def keep_alive(self):
        async def beat():
            while True:
                await self.check_in()
                await asyncio.sleep(0.05)

        self._heartbeat = asyncio.create_task(beat())

    async def fall_silent(self):
        if self._heartbeat:
            self._heartbeat.cancel()
            await asyncio.gather(self._heartbeat, return_exceptions=True)


class Running(Client):
    def __init__(self, database_url, **settings):
        super().__init__(free_address())
        # No term lapses on a busy machine unless a test means it to.
        defaults = {"poll_gap": 600, "leader_timeout": 60, "regroup_timeout": 0}
        self.settings = BackendSettings(
            database_url=database_url, listen=self.address, **(defaults | settings)
        )
        self.database = AdHocDatabase(database_url)

    async def start(self, *, leading=True):
        self._stop = asyncio.Event()
        self._own_database = AdHocDatabase(self.settings.database_url)
        self.backend = Backend(self.settings, self._own_database)
        self._task = asyncio.create_task(self.backend.run(self._stop))
        await asyncio.sleep(0)
        await (eventually(self.is_serving) if leading else self.is_serving())
        return self

    async def stop(self):
        self._stop.set()
        await self._task
        await self._own_database.close()

    async def restart(self):
        await self.stop()
        await self.start()

    async def close(self):
        await super().close()
        await self.stop()
        await self.database.close()

    async def skip(self, seconds):
        """Moves the leader's clocks forward, and returns once it has acted on what fell due."""
        leader = self.backend.current.leader
        leader.term.advance_to(leader.term.now_ms() + seconds * 1000)
        leader.term._lapsed_ms -= seconds * 1000
        await leader.change(lambda _: None)

    def look(self, question):
        """Reads the leader's memory."""
        return self.backend.current.leader.ask(question)

    async def count(self, table):
        return (await self.database.rows(f"SELECT count(*) FROM {table}"))[0][0]

    async def reconciled(self):
        rows = await self.database.rows("SELECT kind, reservation_id FROM push_queue ORDER BY id")
        assert {kind for kind, _ in rows} <= {"reconcile"}
        return [reservation_id for _, reservation_id in rows]
