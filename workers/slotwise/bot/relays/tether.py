"""The bot's end of a tether: a socket to a keeper that lasts as long as one relay."""

import asyncio
import socket
from contextlib import suppress

from slotwise.bot.keeper import wire
from slotwise.bot.relays.descriptor import Descriptor

_MAX_DESCRIPTORS = 3
_HANG_UP_SECONDS = 5.0


class Tether:
    def __init__(self) -> None:
        self._socket, self.keepers_end = socket.socketpair()
        self._watched = Descriptor(self._socket.fileno())
        self._received = bytearray()
        self.descriptors: list[Descriptor] = []
        """What the keeper has handed over. They are closed with the tether."""

    async def receive(self) -> wire.Message | None:
        """Returns the keeper's next message, or None once it has let go."""
        while (message := wire.unframe(self._received)) is None:
            try:
                data, numbers, _, _ = socket.recv_fds(self._socket, 2**16, _MAX_DESCRIPTORS)
            except BlockingIOError:
                await self._watched.readable()
                continue
            self.descriptors += map(Descriptor, numbers)
            if not data:
                return None
            self._received += data
        return message

    async def close(self) -> None:
        """Hangs up. A process gets its SIGHUP first, or it might take its input to be complete."""
        self.keepers_end.close()
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(_HANG_UP_SECONDS):
                    while await self.receive() is not None:
                        pass
        finally:
            self._socket.close()
            for descriptor in self.descriptors:
                descriptor.close()
