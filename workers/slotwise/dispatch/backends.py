"""Which backend serves a pool."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from slotwise.common.channels import open_async_channel
from slotwise.common.ids import instance_name, reservation_name
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.dispatch.backend_client import BackendClient
from slotwise.dispatch.calls import CallError, Reply, retry_briefly
from slotwise.dispatch.settings import WorkerSettings
from slotwise.server.errors import RefusedError
from slotwise.server.leaders import Leaders
from slotwise.v1 import batch_reservations_pb2 as batch

_BackendCall = Callable[[BackendClient], Awaitable[list[Reply]]]


class Backends:
    """Calls a pool's leader, or the backend named in the settings for as long as that answers."""

    def __init__(self, database: Database, listener: Listener, settings: WorkerSettings) -> None:
        self._token = settings.token
        self._leaders = Leaders(database, listener, settings.tls_ca)
        self._named: BackendClient | None = None
        if settings.backend:
            channel = open_async_channel(settings.backend, settings.tls_ca)
            self._named = BackendClient(channel, settings.token)
        self._followed: dict[str, BackendClient] = {}
        self._pools_changed = asyncio.Event()
        listener.subscribe(Channel.POOLS, self._pools_changed.set)

    async def create(self, pool: str, request: batch.BatchCreateReservationsRequest) -> list[Reply]:
        return await self._call(pool, lambda backend: backend.create(request))

    async def get(self, pool: str, reservation_ids: Sequence[str]) -> list[Reply]:
        names = [reservation_name(pool, one) for one in reservation_ids]
        request = batch.BatchGetReservationsRequest(parent=instance_name(pool), names=names)
        return await self._call(pool, lambda backend: backend.get(request))

    async def cancel(
        self, pool: str, reservation_ids: Sequence[str], *, force: bool = False
    ) -> list[Reply]:
        names = [reservation_name(pool, one) for one in reservation_ids]
        request = batch.BatchCancelReservationsRequest(
            parent=instance_name(pool), names=names, force=force
        )
        return await self._call(pool, lambda backend: backend.cancel(request))

    async def retime(self, pool: str, retimings: Sequence[batch.Retiming]) -> list[Reply]:
        request = batch.BatchRetimeReservationsRequest(
            parent=instance_name(pool), retimings=retimings
        )
        return await self._call(pool, lambda backend: backend.retime(request))

    async def follow_leaders(self) -> None:
        """Moves to a new leader at once, which also ends the calls stuck on a frozen one."""
        while True:
            await self._pools_changed.wait()
            self._pools_changed.clear()
            for pool in list(self._followed):
                with contextlib.suppress(CallError, *OUTAGE_ERRORS):
                    await self._leader(pool)

    async def close(self) -> None:
        await self._leaders.close()
        if self._named:
            await self._named.channel.close()

    async def _call(self, pool: str, call: _BackendCall) -> list[Reply]:
        return await retry_briefly(partial(self._call_once, pool, call))

    async def _call_once(self, pool: str, call: _BackendCall) -> list[Reply]:
        if self._named and pool not in self._followed:
            try:
                return await call(self._named)
            except CallError as error:
                try:
                    await self._leader(pool)
                except CallError:
                    raise error from None
        try:
            return await call(await self._leader(pool))
        except CallError:
            self._leaders.forget(pool)
            self._followed.pop(pool, None)
            raise

    async def _leader(self, pool: str) -> BackendClient:
        try:
            channel = await self._leaders.channel(pool)
        except RefusedError as error:
            raise CallError(error.code, error.message) from None
        if pool not in self._followed or self._followed[pool].channel is not channel:
            self._followed[pool] = BackendClient(channel, self._token)
        return self._followed[pool]
