"""A relay that goes on after a break."""

import asyncio
import secrets
from contextlib import suppress

import grpc

from slotwise.client.calls import Calls
from slotwise.client.errors import SlotwiseError
from slotwise.client.relays.relay import BREAKS, AsyncRelay
from slotwise.common.backoff import doubling_delay
from slotwise.common.errors import InputError
from slotwise.common.relays import FRAMES_KEPT
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame, RelayTarget

_FRAMES_PER_COUNT = FRAMES_KEPT // 4
_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 2.0
_TRIES_TO_START = 20
_HANG_UP_SECONDS = 5.0


class ResumableRelay(AsyncRelay):
    """The relay makes a new call whenever one breaks, and the bot sends again what was lost."""

    def __init__(self, calls: Calls, target: RelayTarget) -> None:
        target.resumption.id = secrets.token_hex(16)
        super().__init__(calls, target)
        self._has_hung_up = False

    async def write(self, data: bytes) -> bool:
        raise InputError("a relay that is resumable takes no input")

    async def end_input(self) -> None:
        pass

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANG_UP_SECONDS):
                await self._hang_up()
                with suppress(SlotwiseError):
                    await self.wait()
        await super().close()

    async def _hang_up(self) -> None:
        """The bot answers by ending its call."""
        self._has_hung_up = True
        await self._send(ClientFrame(hang_up=True))

    async def _finish_call(self) -> None:
        await self._hang_up()
        await self._next_frame()

    async def _next_frame(self) -> BotFrame | None:
        failures = 0
        while True:
            try:
                frame = await super()._next_frame()
            except grpc.aio.AioRpcError as failure:
                if self._has_hung_up:
                    return None
                failures += 1
                if failure.code() not in BREAKS or (
                    not self._attempt and failures >= _TRIES_TO_START
                ):
                    raise
            else:
                if frame:
                    await self._count_frame()
                return frame
            await asyncio.sleep(doubling_delay(failures, _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS))
            self._call = self._new_call()
            await self._send(ClientFrame(open=self._target))
            if self._has_hung_up:
                await self._hang_up()

    async def _count_frame(self) -> None:
        resumption = self._target.resumption
        resumption.frames_received += 1
        if resumption.frames_received % _FRAMES_PER_COUNT == 0:
            await self._send(ClientFrame(frames_received=resumption.frames_received))
