"""Reading and writing a pipe, a terminal or a socket without blocking."""

import asyncio
import os
from collections.abc import Callable

from slotwise.common.relays import CHUNK_BYTES


class Descriptor:
    """A descriptor that is either read or written, by one task. It holds no data of its own."""

    def __init__(self, number: int) -> None:
        self.number = number
        os.set_blocking(number, False)
        os.set_inheritable(number, False)
        self._ready = asyncio.Event()
        self._bytes_left: float | None = None
        self.is_closed = False

    async def read(self) -> bytes:
        """Returns some bytes, or none at the end."""
        while self._bytes_left is None or self._bytes_left > 0:
            try:
                data = os.read(self.number, CHUNK_BYTES)
            except BlockingIOError:
                if self._bytes_left is not None:
                    break
                await self.readable()
            except OSError:
                # This is how a terminal with no process ends, and a connection that was reset.
                break
            else:
                if self._bytes_left is not None:
                    self._bytes_left -= len(data)
                return data
        return b""

    def stop_waiting(self, max_bytes: float) -> None:
        """Makes reading end with what is there, although a process may still hold the other end."""
        self._bytes_left = max_bytes
        self._ready.set()

    async def write(self, data: bytes | bytearray) -> None:
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.number, rest) :]
            except BlockingIOError:
                await self._wait(loop.add_writer, loop.remove_writer)

    async def readable(self) -> None:
        loop = asyncio.get_running_loop()
        await self._wait(loop.add_reader, loop.remove_reader)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            os.close(self.number)

    async def _wait(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        self._ready.clear()
        watch(self.number, self._ready.set)
        try:
            await self._ready.wait()
        finally:
            unwatch(self.number)
