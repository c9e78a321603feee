"""Finding the backend that leads a pool."""

from pathlib import Path

import grpc

from slotwise.common.channels import open_async_channel
from slotwise.db.database import Database
from slotwise.db.notifications import Channel, Listener
from slotwise.server import store
from slotwise.server.errors import unavailable


class Leaders:
    """Channels to the pools' leaders. After a failed call, `forget` the pool and ask again."""

    def __init__(self, database: Database, listener: Listener, tls_ca: Path | None) -> None:
        self._database = database
        self._tls_ca = tls_ca
        self._addresses: dict[str, str] = {}
        self._channels: dict[str, tuple[str, grpc.aio.Channel]] = {}
        listener.subscribe(Channel.POOLS, self._addresses.clear)

    async def channel(self, pool: str) -> grpc.aio.Channel:
        address = self._addresses.get(pool) or await self._find(pool)
        old = self._channels.get(pool)
        if old and old[0] == address:
            return old[1]
        channel = open_async_channel(address, self._tls_ca)
        self._channels[pool] = (address, channel)
        if old:
            await old[1].close()
        return channel

    def forget(self, pool: str) -> None:
        self._addresses.pop(pool, None)

    async def close(self) -> None:
        for _, channel in self._channels.values():
            await channel.close()

    async def _find(self, pool: str) -> str:
        found = await self._database.fetch(store.LEADER_ADDRESS, pool=pool)
        if not found:
            raise unavailable(f"no backend leads the pool {pool} just now")
        (address,) = found
        self._addresses[pool] = address
        return address
