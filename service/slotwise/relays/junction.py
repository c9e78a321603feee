"""Where the two calls of one relay meet."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Generic, TypeVar

from slotwise.common.relays import MAX_FRAME_BYTES
from slotwise.server.errors import invalid
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame

Frame = TypeVar("Frame", ClientFrame, BotFrame)
Reply = TypeVar("Reply", ClientFrame, BotFrame)

_FRAMES_HELD = 2


class Direction(Generic[Frame]):
    """The frames that go one way. It holds so few that a slow reader stops the writer."""

    def __init__(self) -> None:
        self._frames: asyncio.Queue[Frame | Exception | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_FRAMES_HELD)

    async def put(self, frame: Frame) -> None:
        await self._room.acquire()
        self._frames.put_nowait(frame)

    def close(self, error: Exception | None = None) -> None:
        self._frames.put_nowait(error)

    async def take(self) -> Frame | None:
        """The next frame, or None after the last. Raises the error that it was closed with."""
        frame = await self._frames.get()
        if isinstance(frame, Exception):
            raise frame
        self._room.release()
        return frame


class Junction:
    def __init__(self) -> None:
        self.to_bot: Direction[ClientFrame] = Direction()
        self.to_client: Direction[BotFrame] = Direction()


async def exchange(
    incoming: AsyncIterator[Frame], onward: Direction[Frame], back: Direction[Reply]
) -> AsyncGenerator[Reply]:
    """Serves one call: passes its frames on, and gives those of the other until that is over."""

    async def pass_on() -> None:
        try:
            async for frame in incoming:
                if frame.ByteSize() > MAX_FRAME_BYTES:
                    raise invalid("frame", f"the limit is {MAX_FRAME_BYTES >> 20} MiB")
                await onward.put(frame)
        except Exception as error:
            back.close(error)

    passing = asyncio.create_task(pass_on())
    try:
        while (reply := await back.take()) is not None:
            yield reply
    finally:
        passing.cancel()
        onward.close()
