"""Keeps very short commands in step, so that they go on sharing their calls.

Otherwise the first to end is reported alone and its slot is refilled alone, and soon every
task pays for three calls and three commits, which cost several times what its process does.
"""

import asyncio
import time

WINDOW_SECONDS = 0.06


class Cohort:
    """Commands that started within one window. No result is held beyond the window's end."""

    __slots__ = ("_closes_at", "_running", "_together")

    def __init__(self) -> None:
        self._closes_at = time.monotonic() + WINDOW_SECONDS
        self._running = 1
        self._together: asyncio.Event | None = None

    def admit(self) -> bool:
        if not self._running or time.monotonic() >= self._closes_at:
            return False
        self._running += 1
        return True

    async def finish(self) -> None:
        self._running -= 1
        if not self._together:
            if not self._running or (left_seconds := self._closes_at - time.monotonic()) <= 0:
                return
            self._together = asyncio.Event()
            asyncio.get_running_loop().call_later(left_seconds, self._together.set)
        if not self._running:
            self._together.set()
        await self._together.wait()


class Cohorts:
    def __init__(self) -> None:
        self._newest: Cohort | None = None

    def join(self) -> Cohort:
        if not (self._newest and self._newest.admit()):
            self._newest = Cohort()
        return self._newest
