"""The bot's call for one relay."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import grpc

from slotwise.common.relays import CHUNK_BYTES, INPUT_WINDOW_BYTES
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame, WindowSize

JoinCall: TypeAlias = "grpc.aio.StreamStreamCall[BotFrame, ClientFrame]"


class HungUpError(Exception):
    """The client has gone, or the way to it broke."""


class Link:
    """The link always reads its call, so that a hang-up is seen even while no input is taken."""

    def __init__(self, call: JoinCall) -> None:
        self._call = call
        self._sending = asyncio.Lock()
        self._input = bytearray()
        self._has_input_ended = False
        self._arrived = asyncio.Event()
        self.on_resize: Callable[[WindowSize], object] = lambda _: None

    async def send(self, frame: BotFrame) -> None:
        """Waits while the client is behind with its reading."""
        async with self._sending:
            try:
                await self._call.write(frame)
            except (grpc.RpcError, asyncio.InvalidStateError):
                raise HungUpError from None

    async def listen(self) -> None:
        """Takes the client's frames until the call is over, or it sends more than it may."""
        with suppress(grpc.RpcError):
            while isinstance(frame := await self._call.read(), ClientFrame):
                if frame.hang_up:
                    return
                if frame.HasField("resize"):
                    self.on_resize(frame.resize)
                elif not self._has_input_ended:
                    self._input += frame.input
                    self._has_input_ended = frame.end_of_input
                    self._arrived.set()
                if len(self._input) > INPUT_WINDOW_BYTES:
                    return

    def break_off(self) -> None:
        self._call.cancel()

    async def deliver_input(self, write: Callable[[bytearray], Awaitable[None]]) -> None:
        """Returns at the end of the input. What nobody reads any more is dropped."""
        uncounted_bytes = 0
        while self._input or not self._has_input_ended:
            self._arrived.clear()
            if not (data := self._input[:CHUNK_BYTES]):
                await self._arrived.wait()
                continue
            del self._input[:CHUNK_BYTES]
            with suppress(OSError):
                await write(data)
            uncounted_bytes += len(data)
            if uncounted_bytes >= CHUNK_BYTES:
                # gRPC cancels the whole call if a write is cancelled.
                await asyncio.shield(self._count(uncounted_bytes))
                uncounted_bytes = 0

    async def _count(self, size_bytes: int) -> None:
        with suppress(HungUpError):
            await self.send(BotFrame(input_taken=size_bytes))
