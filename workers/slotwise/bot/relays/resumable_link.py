"""The bot's calls for a relay that goes on after a break."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import grpc

from slotwise.bot.relays.link import JoinCall, Link
from slotwise.common.relays import FRAMES_KEPT
from slotwise.common.waiting import wait_for
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame

_LOOK_AGAIN_SECONDS = 2.0


class ResumableLink(Link):
    """The link keeps each frame until the client has counted it, to send it again on a new call.

    A client that was killed looks like one that was suspended or cut off, so unless it says that
    it hangs up, it is awaited until the attempt has closed.
    """

    def __init__(self, call: JoinCall, is_attempt_closed: Callable[[], bool]) -> None:
        super().__init__(call)
        self._has_input_ended = True
        self._is_attempt_closed = is_attempt_closed
        self._kept: deque[BotFrame] = deque()
        self._counted = 0
        self._changed = asyncio.Condition()
        self._is_over = asyncio.Event()
        self._carrying = self._start_carrying(call, 0)

    def resume(self, call: JoinCall, frames_received: int) -> None:
        self._carrying.cancel()
        self._carrying = self._start_carrying(call, frames_received)

    async def send(self, frame: BotFrame) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._kept) < FRAMES_KEPT)
            self._kept.append(frame)
            self._changed.notify_all()

    async def listen(self) -> None:
        while not (self._is_over.is_set() or (self._carrying.done() and self._is_attempt_closed())):
            await wait_for(self._is_over, _LOOK_AGAIN_SECONDS)

    def break_off(self) -> None:
        self._is_over.set()
        self._carrying.cancel()

    def _start_carrying(self, call: JoinCall, frames_received: int) -> asyncio.Task[None]:
        carrying = asyncio.create_task(self._carry(call, frames_received))
        carrying.add_done_callback(lambda _: call.cancel())
        return carrying

    async def _carry(self, call: JoinCall, frames_received: int) -> None:
        await self._forget(frames_received)
        sending = asyncio.create_task(self._send_kept(call))
        try:
            with suppress(grpc.RpcError):
                while isinstance(frame := await call.read(), ClientFrame):
                    if frame.hang_up:
                        self._is_over.set()
                        return
                    await self._forget(frame.frames_received)
        finally:
            sending.cancel()

    async def _forget(self, frames_received: int) -> None:
        async with self._changed:
            while self._kept and self._counted < frames_received:
                self._kept.popleft()
                self._counted += 1
            self._changed.notify_all()

    async def _send_kept(self, call: JoinCall) -> None:
        sent = self._counted
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                async with self._changed:
                    while (index := max(0, sent - self._counted)) >= len(self._kept):
                        await self._changed.wait()
                    frame, sent = self._kept[index], self._counted + index + 1
                await call.write(frame)
