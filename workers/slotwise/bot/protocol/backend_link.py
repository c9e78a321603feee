"""The connection to a pool's backend, which follows the leader when that changes."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from slotwise.bot.retries import RETRIED_CODES
from slotwise.bot.settings import BotSettings
from slotwise.common.call_streams import streamed
from slotwise.common.channels import bearer, open_async_channel
from slotwise.remoteworkers.bots_pb2_grpc import BotsStub
from slotwise.v1.admin_pb2 import FindBackendRequest
from slotwise.v1.admin_pb2_grpc import AdminStub

_FIND_TIMEOUT_SECONDS = 5
_CONNECT_SECONDS = 1


class BackendLink:
    def __init__(self, api: grpc.aio.Channel, settings: BotSettings) -> None:
        self._admin = AdminStub(api)
        self._settings = settings
        self._address: str | None = None
        self._channel: grpc.aio.Channel | None = None
        self._connected = False
        self.stub: Any = None
        self.is_guess = bool(settings.backend)
        """The address came from the settings, and the API has not been asked yet."""
        if settings.backend:
            self._open(settings.backend)

    async def connect(self) -> bool:
        """Connects, and returns whether that worked. A call to a frozen leader would hang."""
        if self._connected:
            return True
        if not self.is_guess:
            await self._follow_leader()
        assert self._channel
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self._channel.channel_ready()
            self._connected = True
        return self._connected

    def doubt(self) -> None:
        """Notes that a call failed, so that the next `connect` asks the API who leads."""
        self._connected = self.is_guess = False

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    async def _follow_leader(self) -> None:
        try:
            backend = await self._admin.FindBackend(
                FindBackendRequest(pool=self._settings.pool),
                metadata=bearer(self._settings.token),
                timeout=_FIND_TIMEOUT_SECONDS,
            )
        except grpc.aio.AioRpcError as error:
            # With the API down, the last address is the best there is.
            if self._channel and error.code() in RETRIED_CODES:
                return
            raise
        if backend.address != self._address:
            await self.close()
            self._open(backend.address)

    def _open(self, address: str) -> None:
        self._address = address
        self._channel = open_async_channel(address, self._settings.tls_ca)
        self.stub = BotsStub(streamed(self._channel))
